"""Gives the graphs that a TPU would get, on a machine without one. It changes torch_xla's global state."""

import os
import sys
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor

from w2v_xla.backends.base import Backend, split_dimension
from w2v_xla.backends.xla import private
from w2v_xla.backends.xla.backend import set_tpu_precision
from w2v_xla.backends.xla.compilers import Replay
from w2v_xla.backends.xla.graph import Graph, fallback_count
from w2v_xla.backends.xla.kernels import TpuKernels
from w2v_xla.backends.xla.sharding import device_mesh, gather_weights_in_turn
from w2v_xla.batch import Batch, concatenate
from w2v_xla.data.layout import Layout
from w2v_xla.lazy import Source
from w2v_xla.model.encoder import Model


class TracingBackend(Backend):
    """This backend's tensors have a shape and no memory. It notes how each would be split, for the compiler."""

    def __init__(self, chips: int, precision: str, larger_steps: bool = False):
        os.environ["CPU_NUM_DEVICES"] = str(chips)  # A mesh must be of devices that exist.
        # torch_xla chooses some lowerings by PJRT_DEVICE. Once the CPU's client exists, that is all it changes.
        xr.use_spmd()
        xr.global_runtime_device_count()
        os.environ["PJRT_DEVICE"] = "TPU"
        super().__init__(torch.device("xla", 0), precision, TpuKernels())
        self.kernels = self.kernels.using(convolves_by_group=larger_steps and chips > 1)
        set_tpu_precision(precision)
        self.layout, self.compiler = Layout(chips), Replay()
        self.splits: dict[int, int | None] = {}
        self.tensors: list[Tensor] = []  # Kept, so that no handle is used twice.

    def put(self, tensor: Tensor) -> Tensor:
        return self.put_state(tensor, shard=False)

    def put_state(self, source: Source, shard: bool) -> Tensor:
        split = split_dimension(source.shape, self.layout.devices) if shard else None
        return self._placeholder(list(source.shape), source.dtype, split)

    def shard(self, model: Model) -> None:
        if self.layout.devices > 1:
            gather_weights_in_turn(model, device_mesh())

    def put_batch(self, *batches: Batch) -> Batch:
        """Takes what one chip would get, and gives as much for each."""
        chips = self.layout.devices
        return concatenate(batches).map(lambda x: self._placeholder([len(x) * chips, *x.shape[1:]], x.dtype, 0))

    def _placeholder(self, shape: list[int], dtype: torch.dtype, split: int | None) -> Tensor:
        tensor = create_placeholder_tensor(shape, dtype)
        self.tensors.append(tensor)
        self.splits[private.buffer_handles([tensor])[0]] = split
        return tensor

    def program(self, graph: Graph, *arguments: Any) -> tuple[bytes, dict[str, Any]]:
        """Returns StableHLO, and what that leaves out: how tensors are split, and which results replace arguments."""
        written = private.buffer_handles(graph.writes)
        outputs = graph.pending_outputs(*arguments)
        if fallback_count():
            sys.exit("An operation of the step has no XLA lowering; w2v-train --xla-metrics-debug names it.")
        parameters = private.buffer_handles(private.graph_parameters(outputs))
        places = {handle: place for place, handle in enumerate(written)}
        return xm.get_stablehlo_bytecode(outputs), {
            "argument_splits": [self.splits.get(handle) for handle in parameters],
            "result_splits": [self.splits[handle] for handle in written] + [None] * (len(outputs) - len(written)),
            "replaced_by": [places.get(handle) for handle in parameters],
        }
