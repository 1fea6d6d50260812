"""Static-shape stand-ins for boolean indexing, and other small tensor helpers."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor


def index_put(tensor: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """Computes `tensor[mask] = value`, out of place and without a shape that depends on the mask.

    `mask` is boolean and covers the leading dimensions of `tensor`; `value` broadcasts to `tensor`. It selects
    rather than multiplies, so NaN and infinity under the mask reach neither the result nor its gradient.
    """
    mask = mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
    if isinstance(value, Tensor):
        return torch.where(mask, value.to(tensor.dtype), tensor)
    return tensor.masked_fill(mask, value)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Turns lengths [B] into a mask [B, size] that is true before each length."""
    return torch.arange(size, dtype=lengths.dtype, device=lengths.device) < lengths[:, None]


def windows_within(lengths: Tensor, count: int, size: int, stride: int) -> Tensor:
    """Says which windows [B, count] of `size` samples, `stride` apart, end within each length."""
    return torch.arange(count, dtype=lengths.dtype, device=lengths.device) * stride + size <= lengths[:, None]


def one_hot(indices: Tensor, size: int) -> Tensor:
    """Turns indices [...] into booleans [..., size], which are all false for a negative index."""
    return indices[..., None] == torch.arange(size, dtype=indices.dtype, device=indices.device)


def pack(x: Tensor, selection: Tensor) -> Tensor:
    """Picks frames [B, T, C] into slots [B, M, C] by a one-hot [B, M, T]: on a TPU, a product beats a gather."""
    return selection.to(x.dtype) @ x


def sliding_windows(x: Tensor, size: int, stride: int, count: int) -> Tensor:
    """Cuts [B, T, ...] into [B, count, size, ...], zero past the end. It slices, as XLA makes a gather of unfold."""
    blocks = -(-size // stride)
    x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, (count + blocks - 1) * stride - x.shape[1])).unflatten(1, (-1, stride))
    return torch.cat([x[:, block : block + count, : size - block * stride] for block in range(blocks)], dim=2)


def along_diagonals(x: Tensor, centre: int) -> Tensor:
    """Maps x [..., T, P] to y [..., T, T], where y[i, j] = x[i, centre + j - i], or 0 outside x.

    Rows that are laid end to end and cut one shorter each start a place later, so there is no gather.
    """
    frames = x.shape[-2]
    width = frames + max(centre, x.shape[-1] - 1 - centre)
    flat = F.pad(x, (0, width + 1 - x.shape[-1])).flatten(-2)[..., : frames * width]
    return flat.unflatten(-1, (frames, width))[..., centre : centre + frames]


def sum_per_micro_batch(x: Tensor, micro_batches: int) -> Tensor:
    """Sums x [B, T, ...] over the rows and frames of each micro-batch, to [G, ...]."""
    return x.sum(1).unflatten(0, (micro_batches, -1)).sum(1)


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.detach() + (x - x.detach()) * scale


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the type that autocast gives to products on x's device."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def for_each_row(x: Tensor, rows: int) -> Tensor:
    """Repeats each micro-batch's value for its rows, from [G, ...] to [B, ...]."""
    return x[:, None].expand(-1, rows // len(x), *x.shape[1:]).flatten(0, 1)
