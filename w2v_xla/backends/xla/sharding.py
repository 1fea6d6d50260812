"""train.shard_weights under SPMD: tells the compiler to gather a layer's weights for its turn, and no sooner.

Left to itself, it may split the layers' arithmetic and exchange activations, or gather all weights at the start and
keep them for the backward pass.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn

from w2v_xla.backends.base import split_dimension
from w2v_xla.backends.xla.recompute import barrier
from w2v_xla.model.encoder import Model

_AXIS = "data"


def device_mesh() -> xs.Mesh:
    devices = xr.global_runtime_device_count()
    return xs.Mesh(np.arange(devices), (devices,), (_AXIS,))


def partition(dimensions: int, split: int | None) -> tuple[str | None, ...]:
    return tuple(_AXIS if dim == split else None for dim in range(dimensions))


def gather_weights_in_turn(model: Model, mesh: xs.Mesh) -> None:
    for layer in model.all_layers():
        _gather_around(layer, layer.modules(), mesh)
    in_layers = {module for layer in model.all_layers() for module in layer.modules()}
    _gather_around(model, (module for module in model.modules() if module not in in_layers), mesh)


def _gather_around(unit: nn.Module, modules: Iterable[nn.Module], mesh: xs.Mesh) -> None:
    """While `unit` runs, each of these modules has whole weights, as attributes that hide its parameters."""
    places = [(module, name) for module in modules for name, _ in module.named_parameters(recurse=False)]

    def before(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x = arguments[0] if isinstance(arguments[0], Tensor) else None  # The whole model takes a batch.
        x, *weights = _Gather.apply(mesh, x, *(module.get_parameter(name) for module, name in places))
        for (module, name), weight in zip(places, weights):
            vars(module)[name] = weight
        return arguments if x is None else (x, *arguments[1:])

    def after(*_: Any) -> None:
        for module, name in places:
            vars(module).pop(name, None)

    unit.register_forward_pre_hook(before)
    unit.register_forward_hook(after, always_call=True)


class _Gather(torch.autograd.Function):
    """The layer's input `x` passes through, to fix when the weights are gathered and their gradients are split."""

    @staticmethod
    def forward(ctx: Any, mesh: xs.Mesh, x: Tensor | None, *shards: Tensor) -> tuple[Tensor | None, ...]:
        ctx.mesh = mesh
        x, weights = _together(mesh, x, [_split(mesh, shard) for shard in shards])
        weights = [_placed(mesh, _split(mesh, weight), None) for weight in weights]
        ctx.mark_non_differentiable(*(w for w, needed in zip(weights, ctx.needs_input_grad[2:]) if not needed))
        return x, *weights

    @staticmethod
    def backward(ctx: Any, of_x: Tensor | None, *of_weights: Tensor) -> tuple[Tensor | None, ...]:
        # Whole first, or the split would spread back to the activations. A sum that is then cut is a reduce-scatter.
        summed = [_split(ctx.mesh, _placed(ctx.mesh, gradient, None)) for gradient in of_weights]
        of_x, of_shards = _together(ctx.mesh, of_x, summed)
        return None, of_x, *of_shards


def _together(mesh: xs.Mesh, x: Tensor | None, others: Sequence[Tensor]) -> tuple[Tensor | None, Sequence[Tensor]]:
    if x is None:
        return x, others
    x, *others = barrier(_placed(mesh, x, 0), *others)
    return x, others


def _split(mesh: xs.Mesh, tensor: Tensor) -> Tensor:
    return _placed(mesh, tensor, split_dimension(tensor.shape, mesh.size()))


def _placed(mesh: xs.Mesh, tensor: Tensor, split: int | None) -> Tensor:
    """Returns a copy that the compiler must split along this dimension, or with None have whole on every device."""
    copy = tensor.detach().clone()
    xs.annotate_custom_sharding(copy, mesh, partition(copy.dim(), split))
    return copy
