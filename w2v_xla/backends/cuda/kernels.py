"""The forms of the model's kernels for a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.backends.fused_kernels import FusedKernels
from w2v_xla.model.noise import Noise
from w2v_xla.torch_private import flash_attention

_HEAD_WIDTHS = range(8, 129, 8)  # that flash attention takes on every GPU


class CudaKernels(FusedKernels):
    def first_conv(self, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The bias is one more tap, whose sample is 1. That saves three passes over the model's largest tensor."""
        if bias is not None:
            windows = F.pad(windows, (0, 1), value=1.0)
            weight = torch.cat([weight, bias.expand(len(weight), 1, -1)], 1)
        spare = -weight.shape[1] % 8  # Tensor cores take eights.
        return super().first_conv(F.pad(windows, (0, spare)), F.pad(weight, (0, 0, 0, spare)), None)


class FlashKernels(CudaKernels):
    """Adds flash attention, which needs 16 bits and a GPU from Ampere on."""

    def self_attention(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        heads: int,
        valid: Tensor,
        dropout: float,
        noise: Noise | None,
    ) -> Tensor:
        """Q, K and V come from one product. Flash attention takes lengths, and no mask."""
        rows, frames, width = x.shape
        if width // heads not in _HEAD_WIDTHS:
            return super().self_attention(x, weights, biases, heads, valid, dropout, noise)
        qkv = F.linear(x, torch.cat(list(weights)), torch.cat(list(biases))).view(rows * frames, 3, heads, -1)
        # A row's padding is a sequence of its own, so that the kernel writes every output and every gradient.
        starts = torch.arange(rows, dtype=torch.int32, device=x.device) * frames
        ends = torch.stack([starts + valid.sum(1, dtype=torch.int32), starts + frames], 1)
        borders, dropout = F.pad(ends.flatten(), (1, 0)), 0.0 if noise is None else float(dropout)
        output = flash_attention(*qkv.unbind(1), borders, borders, frames, frames, dropout, False, False)[0]
        return output.unflatten(0, (rows, frames))
