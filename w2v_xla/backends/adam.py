"""The arithmetic of one step of fairseq's Adam, in two forms. Neither reads a value from the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from w2v_xla import torch_private
from w2v_xla.config.training import OptimizerConfig
from w2v_xla.torch_private import foreach


class Rates(NamedTuple):
    """Holds an update's scalars, on the device."""

    applied: Tensor  # 1, or 0 for an update that must change nothing
    scale: Tensor  # of the gradients
    lr: Tensor
    step_size: Tensor  # lr, with the bias correction


def in_passes(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    rates: Rates,
    config: OptimizerConfig,
) -> None:
    """Takes a step of Adam in simple passes, for a compiler to fuse. The gradients are its scratch space."""
    (applied, scale, lr, step_size), (beta1, beta2), count = rates, config.betas, len(gradients)
    for gradient in gradients:
        gradient.nan_to_num_(0.0, 0.0, 0.0)
    foreach.mul_(gradients, scale)
    foreach.lerp_(first_moments, gradients, [applied * (1 - beta1)] * count)
    foreach.mul_(gradients, gradients)
    foreach.lerp_(second_moments, gradients, [applied * (1 - beta2)] * count)

    denominators = foreach.sqrt(second_moments)
    foreach.add_(denominators, config.eps)
    foreach.mul_(denominators, 1 / (applied * step_size))
    foreach.mul_(weights, 1 - applied * lr * config.weight_decay)
    foreach.addcdiv_(weights, first_moments, denominators, value=-1)


def fused(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    rates: Rates,
    config: OptimizerConfig,
) -> None:
    """Takes a step with PyTorch's CPU or GPU kernel. That walks memory in order, so all tensors must be contiguous."""
    if config.weight_decay:
        foreach.mul_(weights, 1 - rates.applied * rates.lr * config.weight_decay)
    # At so late a step its own bias correction does nothing, which leaves fairseq's in the step size.
    steps = [torch.full_like(rates.lr, 1e30)] * len(weights)
    torch_private.fused_adam(
        *(weights, gradients, first_moments, second_moments, [], steps),
        lr=rates.step_size,
        beta1=config.betas[0],
        beta2=config.betas[1],
        weight_decay=0.0,
        eps=config.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=1 / rates.scale,
        found_inf=1 - rates.applied,
    )
