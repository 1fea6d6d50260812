"""Every private name that the TorchTPU 0.3 backend uses, each with the reason that no public one does the job."""

from collections.abc import Sequence

import torch
from torch import Tensor


def register_device() -> None:
    """Registers the device `tpu`. Importing torch does this, but only on a machine with a chip."""
    from torch_tpu import _loader

    _loader._init_device("tpu")


def count_compilations() -> int:
    """Counts the graphs compiled, which nothing public does. One from the persistent cache is not among them."""
    return torch.tpu._get_cache_stats().num_compilations  # type: ignore[attr-defined]


def run_scan(body: torch.fx.GraphModule, carries: list[Tensor], sequence: Tensor, constant: Tensor) -> Sequence[Tensor]:
    """Calls `body(*carries, sequence[t], constant)` for each t. Returns the last carries, then the stacked outputs.

    torch 2.15 has no public loop that TorchTPU lowers.
    """
    return torch.ops.higher_order.scan(body, carries, [sequence], (constant,))
