"""StaticCtc's loop, as a scan, which TorchTPU lowers to one `stablehlo.while`."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.backends.static_ctc import LOG_ZERO, compute_ctc
from w2v_xla.backends.torch_tpu import private


def build_ctc() -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns `compute_ctc` bound to TorchTPU's loop."""
    body = torch.fx.symbolic_trace(_advance_frame)  # The scan needs a GraphModule. This one is valid for every shape.

    def sum_paths(emissions: Tensor, skips: Tensor, initial: Tensor) -> list[Tensor]:
        carries = [initial, initial.new_zeros(initial.shape[:2])]
        final, scale, arrivals = private.run_scan(body, carries, emissions, skips)
        return [arrivals, final, scale]

    return functools.partial(compute_ctc, sum_paths)


def _advance_frame(arrivals: Tensor, scale: Tensor, emissions: Tensor, skips: Tensor) -> list[Tensor]:
    """Returns the next frame's `arrivals` [2, B, N] and `scale` [2, B], then this frame's `arrivals` to be stacked."""
    stay = arrivals + emissions
    peak = stay.amax(2)
    stay = (stay - peak.unsqueeze(2)).clamp(min=LOG_ZERO)
    padded = F.pad(stay, (2, 0), value=LOG_ZERO)
    step, skip = padded[..., 1:-1], padded[..., :-2] + skips
    largest = stay.maximum(step).maximum(skip)
    following = largest + ((stay - largest).exp() + (step - largest).exp() + (skip - largest).exp()).log()
    return [following, scale + peak, arrivals.clone()]
