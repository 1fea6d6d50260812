"""Compiles a run's graphs before its first update, and backs off from a step that the compiler refuses."""

import bisect
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v_xla.backends.compiler import Call
from w2v_xla.data.buckets import Bucket
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.errors import RunStopped, in_one_line, is_out_of_memory
from w2v_xla.training.lockstep import StopRequested
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import StepSizes
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)

_UPDATES_TO_LOOK_AT = 1_000_000  # A bucket that is rarer than this compiles when it comes.


class _Graph(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # Made when they are needed, as they take the device's memory.
    trained_bucket: Bucket | None = None


def compile_all(
    learner: Learner,
    schedule: TrainingSchedule,
    validation: Validation | None,
    sizes: StepSizes,
    done: int,
    stop_requested: Callable[[], bool],
) -> None:
    """Compiles every graph ahead, if the backend's compiler can. Every process must call this."""
    if not learner.backend.compiler.compiles_ahead or done >= learner.config.train.max_updates:
        return
    graphs = pending = _graphs(learner, schedule, validation, sizes, done)
    while pending:
        changed: list[Bucket] = []
        for name, (refusal, lacks_memory) in _compile(learner, pending, stop_requested).items():
            bucket = graphs[name].trained_bucket
            if any(bucket is other for other in changed):
                continue
            if bucket is None or (size := sizes.of(bucket.samples)) == 1:
                if lacks_memory and "space vmem" not in refusal:  # That is a kernel's own memory.
                    raise MemoryError(refusal)
                key = "faster_attention" if learner.backend.kernels.faster_attention else "compile"
                raise RunStopped(f"The compiler refuses the graph of {name} ({refusal}). Try train.{key}=false.")
            sizes.limit(bucket.samples, size - 1)
            log.warning(
                f"A step of {size} x {bucket.rows} x {bucket.samples:,} samples does not "
                f"{'fit' if lacks_memory else 'compile'} ({refusal}). "
                f"Trying {sizes.of(bucket.samples)} micro-batch(es) at once."
            )
            changed.append(bucket)
        pending = {name: each for name, each in graphs.items() if any(each.trained_bucket is b for b in changed)}


def _graphs(
    learner: Learner, schedule: TrainingSchedule, validation: Validation | None, sizes: StepSizes, done: int
) -> dict[str, _Graph]:
    """Returns the graphs that the rest of the run will use, with the slowest to compile first."""
    backend, objective, last = learner.backend, learner.objective, learner.config.train.max_updates

    def arguments(bucket: Bucket, training: bool) -> tuple[Any, ...]:
        count = backend.layout.local_devices * (sizes.of(bucket.samples) if training else 1)
        batch = backend.put_batch(*[objective.collater(training).empty(bucket.rows, bucket.samples)] * count)
        return (batch, learner.schedule(done)) if training else (batch,)

    thaw = bisect.bisect(range(last), False, lo=done, key=lambda update: not objective.is_frozen(update))
    steps, others = {}, {}
    for frozen, start, stop in ((False, thaw, last), (True, done, thaw)):
        if start < stop:
            (accumulate, update), phase = learner.graphs(frozen), "frozen " * frozen
            others[f"the {phase}optimizer"] = _Graph(update, lambda: (learner.schedule(done),))
            for index in np.unique(schedule.bucket_indices(start, min(stop, start + _UPDATES_TO_LOOK_AT))):
                bucket = schedule.buckets[index]
                graph = _Graph(accumulate, functools.partial(arguments, bucket, True), bucket)
                steps[f"{phase}training at {bucket.samples:,} samples"] = graph
    for bucket in validation.buckets if validation else ():
        graph = _Graph(learner.scorer.score, functools.partial(arguments, bucket, False))
        others[f"validation at {bucket.samples:,} samples"] = graph
    return steps | others


def _compile(
    learner: Learner, graphs: dict[str, _Graph], stop_requested: Callable[[], bool]
) -> dict[str, tuple[str, bool]]:
    """Returns each graph that any process's compiler has refused, with its message and whether memory was the cause."""
    backend, start, refusals = learner.backend, time.monotonic(), {}
    log.info(f"Compiling {len(graphs)} graph(s).")
    calls = (_prepare_call(learner, name, graph) for name, graph in graphs.items())
    for count, (name, error) in enumerate(backend.compiler.compile_ahead(calls), 1):
        if error:
            refusals[name] = in_one_line(error), is_out_of_memory(error)
        log.info(
            f"{count:>4} of {len(graphs)} after {time.monotonic() - start:,.0f} s: {name}{', refused' * bool(error)}"
        )
        if backend.peers.any(stop_requested())[0]:
            raise StopRequested
    if backend.compiler.runs_to_compile:
        _fill_accumulators(learner, 0.0)
    return dict(sorted(item for own in backend.peers.gather(refusals) for item in own.items()))


def _prepare_call(learner: Learner, name: str, graph: _Graph) -> Call:
    """If the compiler will execute the call, makes it leave the weights alone and raise any error of the device."""
    backend = learner.backend
    if not backend.compiler.runs_to_compile:
        return Call(name, graph.function, graph.arguments())

    def run_and_read(*arguments: Any) -> None:
        """TorchTPU stores a failure in the tensors that depend on it, and reliably raises it only if one is read."""
        results = graph.function(*arguments)
        results = [results] if isinstance(results, torch.Tensor) else results or []
        for tensor in (*results, *_get_accumulators(learner)):
            backend.fetch([tensor])

    _fill_accumulators(learner, torch.nan)  # The optimizer skips an update whose gradients are not finite.
    return Call(name, run_and_read, graph.arguments())


def _get_accumulators(learner: Learner) -> list[torch.Tensor]:
    return [learner.totals, *learner.backend.peers.local(learner.gradients.values())]


def _fill_accumulators(learner: Learner, value: float) -> None:
    """Unlike `zero_`, TorchTPU's `fill_` does not read the tensor, so it also removes a failed step's error."""
    for tensor in _get_accumulators(learner):
        tensor.fill_(value)
    learner.backend.wait()  # Otherwise these operations would become part of the next step's graphs.
