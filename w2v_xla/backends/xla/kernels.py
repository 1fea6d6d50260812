"""The forms of the model's kernels that XLA compiles best, for any device and for a TPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from w2v_xla.backends.static_ctc import StaticCtc, compute_ctc
from w2v_xla.backends.tpu_kernels import TpuForms
from w2v_xla.backends.xla.ctc import sum_paths
from w2v_xla.backends.xla.recompute import Recompute, barrier
from w2v_xla.model.kernels import NORM_EPS, Kernels, positional_conv_by_group
from w2v_xla.model.ops import compute_dtype


class XlaKernels(Kernels):
    # A grouped convolution is many times slower on XLA's CPU device, and XLA's partitioner may gather all rows for it.
    convolves_by_group = True

    def positional_conv(self, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
        if not self.convolves_by_group:
            return super().positional_conv(x, weight, bias, groups)
        return positional_conv_by_group(x, weight, bias, groups)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """F.linear would flatten [B, T], which costs a TPU a copy unless T is a multiple of its tile."""
        dtype = compute_dtype(x)
        y = torch.einsum("...i,oi->...o", x.to(dtype), weight.to(dtype))
        return y if bias is None else y + bias.to(dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """torch_xla lowers F.layer_norm to a batch norm over a reshaped copy, which fuses with nothing."""
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        scale = ((centred * centred).mean(-1, keepdim=True) + NORM_EPS).rsqrt()
        return (centred * scale * weight + bias).to(x.dtype)

    def ctc(self, logits: Tensor, valid: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
        return StaticCtc.apply(functools.partial(compute_ctc, sum_paths), logits.float(), valid, labels, label_lengths)

    def recompute(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Without an input that has a gradient, Recompute would give the function's own weights none."""
        has_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
        return Recompute.apply(function, *args) if has_gradient else function(*args)


class TpuKernels(TpuForms, XlaKernels):
    barrier = staticmethod(barrier)
    convolves_by_group = False  # The graph that the TPU's compiler has seen. Larger steps change this.
