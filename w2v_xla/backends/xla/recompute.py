"""Computing a value again on XLA, whose compiler would otherwise merge the second computation with the first."""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor


def barrier(*tensors: Tensor) -> list[Tensor]:
    """Returns copies that the compiler cannot see through. What depends on one of them waits for all of them."""
    copies = [tensor.detach().clone() for tensor in tensors]
    xm.optimization_barrier_(copies)
    return copies


class Recompute(torch.autograd.Function):
    """torch.utils.checkpoint raises on XLA. Some tensor among the arguments must require a gradient."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.function, ctx.args = function, args
        ctx.autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
        return function(*args)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        args = list(ctx.args)
        places = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        gradient, *inputs = barrier(gradient, *(args[place] for place in places))
        for place, tensor in zip(places, inputs):
            args[place] = tensor.requires_grad_()
        with torch.enable_grad(), torch.autocast("xla", *ctx.autocast):
            ctx.function(*args).backward(gradient)
        return None, *(args[place].grad if place in places else None for place in range(len(args)))
