"""Every private name of torch_xla 2.9 that the package uses, each with the reason that no public one does the job.

All but the last three are there to run a compiled graph without tracing it again. The public way to that is
torch.compile, which puts the forward and the backward pass in graphs of their own.
"""

from collections.abc import Sequence

import torch
import torch_xla
from torch import Tensor

_XLAC = torch_xla._XLAC


def buffer_handles(tensors: Sequence[Tensor]) -> list[int]:
    """Returns each tensor's handle, which is the only way to tell which of ours a graph's parameter is."""
    return _XLAC._get_tensors_handle(tensors)


def graph_parameters(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns a graph's parameters in the order in which it takes them, which nothing public gives."""
    return _XLAC._get_tensors_xla_device_data_node(outputs)[1]


def are_pending(tensors: Sequence[Tensor]) -> list[bool]:
    """Says of each tensor whether it is the result of operations that have yet to run."""
    return _XLAC._check_tensor_need_materialization(tensors)


def set_donor(parameter: Tensor, is_donor: bool) -> None:
    """Lets a graph write a result over this input. torch_xla.sync decides that by itself, and a replay skips it."""
    _XLAC._set_buffer_donation(parameter, is_donor)


def compile_pending(outputs: Sequence[Tensor]) -> bytes:
    """Compiles a graph and returns its hash. torch_xla.sync would also run it, and gives no hash."""
    graph_hash = _XLAC._get_graph_hash(outputs)
    _XLAC._xla_warm_up_cache(outputs, [])
    return graph_hash


def run_compiled(graph_hash: bytes, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Replays the compiled graph that has this hash."""
    return _XLAC._run_cached_graph(graph_hash, parameters)


def rebind(tensor: Tensor, result: Tensor) -> None:
    """Makes `tensor`, and any later view of it, stand for the buffer of `result`. copy_ would add to the next graph."""
    torch._functionalize_replace(tensor, torch._from_functional_tensor(result))
    torch._functionalize_commit_update(tensor)
    torch._functionalize_sync(tensor)


def shard_regions(tensor: Tensor) -> list[tuple[range, ...]]:
    """Returns the part that each local device holds. The public local_shards would also copy them to the host."""
    (shards,) = _XLAC._get_local_shard_replica_and_indices([tensor])
    return [tuple(range(span.start, span.stop) for span in indices) for _, indices in shards]


def tpu_kernel(payload: str, inputs: Sequence[Tensor], like: Sequence[tuple[torch.Size, torch.dtype]]) -> list[Tensor]:
    """Calls a Pallas kernel that has been lowered. make_kernel_from_pallas would have jax open the TPU to lower it."""
    return _XLAC._xla_tpu_custom_call(inputs, payload, *zip(*like))


def set_product_precision(precision: str) -> None:
    """A TPU rounds the inputs of fp32 products to bf16 unless this is "highest". The public call warns each time."""
    _XLAC._xla_set_mat_mul_precision(precision)
