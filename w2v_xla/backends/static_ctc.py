"""The CTC loss at static shapes, for both TPU runtimes: no gather, no scatter and no read by the host.

A row's N = 2 L + 1 states are its L labels with a blank before, between and after them. The forward and the backward
recursion run together in one loop of the runtime's, so the graph has the same size for any number of frames.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.model.ops import length_mask, one_hot

# The logarithm of 0. It is finite, so that a difference of two is no NaN.
LOG_ZERO = -1e30

# The loop, in log space. It takes emissions [T, 2, B, N], the states that a skip may enter [2, B, N] and the initial
# states [2, B, N]. It returns the weight of the paths that arrive at each state before each frame [T, 2, B, N], the
# same after the last frame [2, B, N], and the scale [2, B] subtracted from that, without which long clips lose digits.
type SumPaths = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]


class StaticCtc(torch.autograd.Function):
    """Takes `compute_ctc` bound to a runtime's loop, then the arguments of Kernels.ctc with `logits` in fp32."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, *targets: Tensor) -> Tensor:
        losses, gradient = compute(logits.detach(), *targets)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.saved_tensors[0] * grad_losses[:, None, None], None, None, None


def compute_ctc(
    sum_paths: SumPaths, logits: Tensor, valid: Tensor, labels: Tensor, label_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss [B] and its gradient with respect to `logits` [B, T, V]."""
    logits = torch.where(valid[..., None], logits, 0.0)
    states = F.pad(torch.stack([torch.zeros_like(labels), labels], 2).flatten(1), (0, 1))  # [B, N]
    count, last = states.shape[1], 2 * label_lengths
    choice = one_hot(states, logits.shape[2]).float()  # [B, N, V]
    # The logits are chosen before they are normalised: a TPU's product rounds to bf16, which they already are.
    normaliser = logits.logsumexp(2).T[..., None]
    emissions = torch.einsum("btv,bnv->tbn", logits, choice) - normaliser
    emissions = torch.where(valid.T[..., None], emissions, _to_log_mask(states == 0))  # Padding is a certain blank.
    emissions = torch.where(length_mask(last + 1, count), emissions, LOG_ZERO)

    # A path may pass over the blank between two labels that differ.
    skips = (states != 0) & (states != F.pad(states, (2, 0))[:, :count])
    indices = torch.arange(count, dtype=last.dtype, device=last.device).expand_as(states)
    ends = (indices == last[:, None]) | (indices == last[:, None] - 1)
    arrivals, final, scale = sum_paths(
        torch.stack([emissions, emissions.flip(0, 2)], 1),
        torch.stack([_to_log_mask(skips), F.pad(_to_log_mask(skips), (0, 2), value=LOG_ZERO)[:, 2:].flip(1)]),
        torch.stack([_to_log_mask(indices < 2), _to_log_mask(ends).flip(1)]),
    )
    likelihood = torch.where(one_hot(last, count), final[0], 0.0).sum(1) + scale[0]
    impossible = likelihood < LOG_ZERO / 2

    visits = (arrivals[:, 0] + emissions + arrivals[:, 1].flip(0, 2)).softmax(2)
    targets = torch.einsum("tbn,bnv->btv", visits, choice)
    # Dividing takes the product's rounding out of a share near 1, where it would be larger than the gradient.
    gradient = logits.softmax(2) - targets / targets.sum(2, keepdim=True)
    gradient = torch.where((valid & ~impossible[:, None])[..., None], gradient, 0.0)
    return torch.where(impossible, 0.0, -likelihood), gradient


def _to_log_mask(possible: Tensor) -> Tensor:
    return (~possible).float() * LOG_ZERO
