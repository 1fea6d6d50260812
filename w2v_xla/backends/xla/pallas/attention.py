"""The kernels' side in PyTorch: their layout, their gradient, and a copy of them on each device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla.distributed.spmd as xs
from torch import Tensor

from w2v_xla.backends.xla import private
from w2v_xla.backends.xla.sharding import partition
from w2v_xla.model.kernels import padding_bias
from w2v_xla.model.noise import Noise, attention_words

# Takes the name of a function in kernels.py, its head's width, its dropout and its tensors.
Launch = Callable[..., list[Tensor]]


def pallas_attention(
    launch: Launch, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None
) -> Tensor:
    """Computes Kernels.attention in bf16. Heads are padded with zeros, so that one or two fill tiles of 128 lanes."""
    _, frames, heads, width = q.shape
    padded = 64 if width <= 64 and heads % 2 == 0 else -(-width // 128) * 128
    q, k, v = (F.pad(x, (0, padded - width)).flatten(2) for x in (q * width**-0.5, k, v))
    constants = [padding_bias(valid, torch.float32)[:, 0]]
    if words := attention_words(noise if dropout else None, heads, frames):
        constants += [words[0].transpose(1, 2)[..., None].expand(-1, -1, -1, padded).flatten(2), words[1]]
    y = _Attention.apply(launch, padded, dropout if words else 0.0, q, k, v, *constants)
    return y.unflatten(2, (heads, padded))[..., :width]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, width: int, dropout: float, *inputs: Tensor) -> Tensor:
        output, log_total = launch("forward", width, dropout, *inputs)
        ctx.launch, ctx.settings = launch, (width, dropout)
        ctx.save_for_backward(output, log_total, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs = ctx.launch("backward", *ctx.settings, gradient, *ctx.saved_tensors)
        return None, None, None, *of_inputs, *[None] * (len(ctx.needs_input_grad) - 6)


class OnTpu:
    """Launches a kernel on a TPU. XLA cannot split one among the devices, so each is handed its own rows."""

    def __init__(self, mesh: xs.Mesh | None):
        self.mesh = mesh if mesh and mesh.size() > 1 else None

    def __call__(self, name: str, width: int, dropout: float, *tensors: Tensor) -> list[Tensor]:
        from w2v_xla.backends.xla.pallas.lowering import lowered

        rows, whole = partition(3, 0), tensors[0].shape
        if self.mesh:  # Of copies, as this marks its argument.
            tensors = tuple(xs.enable_manual_sharding(x.clone(), rows, mesh=self.mesh).global_tensor for x in tensors)
        payload, dtypes = lowered(name, width, dropout, *((tuple(x.shape), x.dtype) for x in tensors))
        results = private.tpu_kernel(payload, tensors, [(tensors[0].shape, dtype) for dtype in dtypes])
        if self.mesh:
            results = [xs.disable_manual_sharding(y, rows, whole, mesh=self.mesh).global_tensor for y in results]
        return results
