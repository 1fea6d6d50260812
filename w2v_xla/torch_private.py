"""Every private name of PyTorch that the package uses, each with the reason that no public one does the job.

Check these first on a new release of torch. A public name can replace one only if it is also in torch 2.9, the last
release that torch_xla supports. The private names of torch_xla and TorchTPU are in their backends' private.py.
"""

from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# One kernel launch for a whole list of tensors. torch 2.16 has these as torch.foreach, but torch 2.9 does not.
foreach = SimpleNamespace(
    add_=torch._foreach_add_,
    addcdiv_=torch._foreach_addcdiv_,
    copy_=torch._foreach_copy_,
    lerp_=torch._foreach_lerp_,
    mul_=torch._foreach_mul_,
    norm=torch._foreach_norm,
    sqrt=torch._foreach_sqrt,
    zero_=torch._foreach_zero_,
)

# Its public form, torch.optim.adam.adam, imports all of torch.compile and counts steps of its own.
fused_adam = torch._fused_adam_

# The public form is a parametrization, which renames a module's weights and cannot be chosen by device.
weight_norm = torch._weight_norm

# Variable-length attention. The public varlen_attn has no dropout and is not in torch 2.9.
flash_attention = torch.ops.aten._flash_attention_forward

# Every tensor in a file of torch.save is a call of this, by name.
rebuild_tensor = torch._utils._rebuild_tensor_v2


def version(tensor: Tensor) -> int:
    """Returns how often a tensor has been changed in place, which nothing public tells."""
    return tensor._version


def allow_graphs(count: int) -> None:
    """Set the recompile limits, 8 by default. torch 2.16 has them in torch.compiler.config, but torch 2.9 does not."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = count


def let_vary(tensor: Tensor, dimensions: list[int]) -> None:
    """The public dynamic=True lets widths and Python's numbers vary too, which gives slower kernels."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


def without_size_thresholds() -> dict[str, Any]:
    """Returns options that keep a newer Inductor from compiling a norm's gradient again when its rows cross a size."""
    from torch._inductor import list_options

    return {name: False for name in ["triton.mix_order_reduction"] if name in list_options()}


def compiled_graphs() -> int:
    """torch.compile keeps no public count."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiler_error() -> type[Exception]:
    """Returns the base of what torch.compile raises when it cannot compile. It has no public name."""
    return torch._dynamo.exc.TorchDynamoException


def tensor_over(memory: Any, offset: int, size: Any, stride: Any) -> Tensor:
    """`memory` is the TypedStorage that torch.load gives an unpickler. Its public attributes all warn."""
    return torch._utils._rebuild_tensor(memory, offset, size, stride)


def workers_of(loader_iterator: Any) -> list[BaseProcess]:
    """A DataLoader does not say how its workers ended, and cannot end one that is stuck."""
    return loader_iterator._workers


def shut_down_workers(loader_iterator: Any) -> None:
    """The public way is to drop the iterator, which a traceback or a waiting thread may still hold."""
    loader_iterator._shutdown_workers()
