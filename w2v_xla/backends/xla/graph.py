"""Runs a Python function as one XLA graph, and stops tracing it once its graph is known.

torch_xla traces every operation again on every step, only to find the compiled graph by its hash. For Base that takes
longer than a TPU needs to run it. This uses the calls behind torch_xla's own torch.compile bridge in place of
torch_xla.sync, but keeps the forward pass, the backward pass and the accumulation in one graph.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as xla_metrics
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

from w2v_xla.backends.xla import private
from w2v_xla.batch import Batch

# A replay that has to wait keeps the GIL, and the other processes would hear no heartbeat from this one. It waits when
# 32 runs are queued, and on the CPU also for the run before it, if it writes over that one's result.
_RUNS_BETWEEN_WAITS = {"TPU": 24, "CPU": 1}
_runs = itertools.count(1)


def traced(function: Callable[..., Any], *arguments: Any) -> Any:
    # Autograd has no thread for XLA if the process ran a backward pass before it imported torch_xla.
    with torch.autograd.set_multithreading_enabled(False):
        return function(*arguments)


def fallback_count() -> int:
    return sum(xla_metrics.counter_value(name) for name in xla_metrics.counter_names() if name.startswith("aten::"))


def device_reads() -> int:
    metric = xla_metrics.metric_data("TransferFromDeviceTime")
    return metric[0] if metric else 0


@dataclass
class _Trace:
    graph_hash: bytes
    # For each parameter of the graph: its place among the call's tensors, or a constant.
    parameters: list[int | Tensor]
    buffers: list[int]  # the same, with the handle of each constant's buffer in its place
    confirmed: bool = False


class Graph:
    def __init__(self, function: Callable[..., Any], reads: Sequence[Tensor], writes: Sequence[Tensor]):
        self.function, self.reads, self.writes = function, list(reads), list(writes)
        self.traces: dict[tuple[torch.Size, ...], _Trace] = {}
        self.gives_tuple = False
        self.runs_between_waits = _RUNS_BETWEEN_WAITS.get(xr.device_type(), 1)

    def __call__(self, *arguments: Any) -> Tensor | tuple[Tensor, ...] | None:
        given = [x for each in arguments for x in (each.tensors().values() if isinstance(each, Batch) else [each])]
        inputs, shapes = [*self.writes, *self.reads, *given], tuple(x.shape for x in given)
        trace = self.traces.get(shapes)
        if trace is None or not trace.confirmed:
            self.traces[shapes], parameters = self._trace(arguments, inputs, trace)
            trace = self.traces[shapes]
        else:
            parameters = [inputs[source] if isinstance(source, int) else source for source in trace.parameters]
        if next(_runs) % self.runs_between_waits == 0:
            xm.wait_device_ops()  # This lets go of the GIL.
        results = private.run_compiled(trace.graph_hash, parameters)
        for tensor, result in zip(self.writes, results):
            private.rebind(tensor, result)
        if self.gives_tuple:
            return tuple(results[len(self.writes) :])
        return results[-1] if len(results) > len(self.writes) else None

    def pending_outputs(self, *arguments: Any) -> list[Tensor]:
        """Traces the function without running it: the new values of `writes`, then its result."""
        result = traced(self.function, *arguments)
        self.gives_tuple = isinstance(result, tuple)
        outputs = self.writes if result is None else [*self.writes, *(result if self.gives_tuple else [result])]
        # The compiler would leave out one that no operation has made, and the others would take its place.
        return [x if is_made else x + torch.zeros_like(x) for x, is_made in zip(outputs, private.are_pending(outputs))]

    def trace_ahead(self, *arguments: Any) -> list[Tensor]:
        """Returns the outputs to compile, with their donors marked, and leaves `writes` as they were."""
        xm.wait_device_ops()
        written, before = set(private.buffer_handles(self.writes)), [x.detach().clone() for x in self.writes]
        try:
            outputs = [x.detach().clone() for x in self.pending_outputs(*arguments)]
        finally:
            for tensor, value in zip(self.writes, before):
                private.rebind(tensor, value)
        xm.wait_device_ops()
        parameters = private.graph_parameters(outputs)
        for parameter, handle in zip(parameters, private.buffer_handles(parameters)):
            private.set_donor(parameter, handle in written)
        return outputs

    def _trace(self, arguments: Any, inputs: list[Tensor], previous: _Trace | None) -> tuple[_Trace, list[Tensor]]:
        """Traces a call, and compiles its graph if that is new.

        A function that reads a value from the device, or whose graph or constants vary from call to call, must
        not be replayed. So a trace is confirmed only if it read nothing and equals the one before it.
        """
        xm.wait_device_ops()  # A buffer has no handle until it has been computed.
        places = {handle: place for place, handle in enumerate(private.buffer_handles(inputs))}
        reads_before = device_reads()
        outputs = self.pending_outputs(*arguments)
        xm.wait_device_ops()
        parameters = private.graph_parameters(outputs)
        handles = private.buffer_handles(parameters)
        for parameter, handle in zip(parameters, handles):
            private.set_donor(parameter, places.get(handle, len(inputs)) < len(self.writes))
        with alias_with_buffer_donor_config():  # So that no state exists twice.
            graph_hash = private.compile_pending(outputs)
        trace = _Trace(
            graph_hash,
            [places.get(handle, parameter) for parameter, handle in zip(parameters, handles)],
            [places.get(handle, handle) for handle in handles],
        )
        if previous is not None and device_reads() == reads_before:
            trace.confirmed = (previous.graph_hash, previous.buffers) == (graph_hash, trace.buffers)
        return trace, parameters
