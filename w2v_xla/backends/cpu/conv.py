"""A convolution on the CPU whose value and whose weight's gradient are each a plain matrix product.

oneDNN's own forms of these two run at about two thirds of the rate of its one-tap convolutions, which stand in here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.model.ops import compute_dtype


def conv_as_products(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolves x [B, T, in] with weight [out, in, taps] to [B, T', out]."""
    x, weight = x.to(compute_dtype(x)), weight.to(compute_dtype(x))
    # Apart from the value, and before it: a recomputation ends once x is saved, and so never repeats the product.
    zeros = _Gradients.apply(x, weight, bias, stride)
    with torch.no_grad():
        value = _product(_windows(x, weight.shape[2], stride), weight.mT.flatten(1), bias)
    return value.detach().add_(zeros) if zeros.requires_grad else value


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies x [B, T, in] by weight [out, in] to [B, T, out].

    On one thread, PyTorch uses oneDNN only if there is a stride. Along a height of 1, that changes no result.
    """
    has_one_thread = not torch.compiler.is_compiling() and torch.get_num_threads() == 1
    stride = (2, 1) if has_one_thread else (1, 1)  # On more, it would cost a tenth of the speed.
    y = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight[:, :, None, None], bias, stride)
    return y.permute(0, 2, 3, 1).squeeze(1)


class _Gradients(torch.autograd.Function):
    """Gives zeros that have the convolution's gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.stride = stride
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(len(x), (x.shape[1] - weight.shape[2]) // stride + 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (outputs, _, taps), rows = weight.shape, gradient.flatten(0, 1)
        of_weight, of_bias = None, rows.sum(0) if ctx.needs_input_grad[2] else None
        if ctx.needs_input_grad[1]:
            # rows.T @ windows, as the input's gradient of a one-tap convolution whose channels are the frames.
            windows = _windows(x, taps, ctx.stride).flatten(0, 1)
            like = weight.new_empty(1, outputs, windows.shape[1])
            of_weight = (
                _input_gradient(rows.T[None].contiguous(), like, windows[..., None], 1).view(outputs, taps, -1).mT
            )
        return _input_gradient(gradient, x, weight, ctx.stride), of_weight, of_bias, None


def _input_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Returns channels_last_conv's gradient [B, T, in] for x, by x's shape alone. F.conv_transpose2d is slower."""
    images = (y[:, None].permute(0, 3, 1, 2) for y in (gradient, x))
    of_x, _, _ = torch.ops.aten.convolution_backward(
        *images, weight[:, :, None], None, (1, stride), (0, 0), (1, 1), False, (0, 0), 1, (True, False, False)
    )
    return of_x.squeeze(2).mT


def _windows(x: Tensor, taps: int, stride: int) -> Tensor:
    """Unfolds x [B, T, in] to [B, T', taps x in]."""
    return x.unfold(1, taps, stride).mT.flatten(2).contiguous()
