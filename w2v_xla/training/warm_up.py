"""Steps on empty batches before the first update, for a backend that compiles layers or sizes its steps by trial."""

import logging
import time
from collections.abc import Callable, Sequence

from w2v_xla.data.buckets import Bucket
from w2v_xla.training.lockstep import StopRequested
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import StepSizes

log = logging.getLogger(__name__)

_MEMORY_TO_USE = 0.75  # Of what is free. The rest is for the holes that buckets of different shapes leave.
_MOST_VALUES = 2**31 - 1  # In one tensor. Beyond, CUDA's kernels need slower indices, and some refuse.


def warm_up(
    learner: Learner, buckets: Sequence[Bucket], sizes: StepSizes, done: int, stop_requested: Callable[[], bool]
) -> None:
    """Runs each bucket once, so that a run too large for the memory fails now. Every process must call this."""
    backend, train, start = learner.backend, learner.config.train, time.monotonic()
    compiles_layers = backend.compiler.name and not backend.compiler.static_shapes  # LayerDrop could skip that.
    if not (compiles_layers or backend.free_memory()) or done >= train.max_updates:
        return
    phases = sorted({learner.objective.is_frozen(update) for update in (done, train.max_updates - 1)})
    for bucket in sorted(buckets, key=lambda bucket: -bucket.rows * bucket.samples):
        shape = bucket.rows, bucket.samples
        learner.freeze(phases[0])
        if not train.batches_per_step and sizes.total > 1 and backend.free_memory():
            sizes.limit(bucket.samples, min(backend.peers.gather(batches_that_fit(learner, *shape))))
        for frozen in phases:
            learner.freeze(frozen)
            empty_step(learner, *shape, sizes.of(bucket.samples))
        if backend.peers.any(stop_requested())[0]:
            raise StopRequested
    backend.wait()
    counts = " or ".join(map(str, sorted({sizes.of(bucket.samples) for bucket in buckets})))
    log.info(f"Warmed up in {time.monotonic() - start:.0f} s. A step takes {counts} micro-batch(es).")


def batches_that_fit(learner: Learner, rows: int, samples: int) -> int:
    """Measures the memory that one micro-batch needs. The result is 0 if only just one fits."""
    backend = learner.backend
    needed = backend.memory_needed(lambda: empty_step(learner, rows, samples, 1))
    # Gradients are copied to be summed over the processes.
    gradients = backend.peers.local(learner.gradients.values()) if backend.layout.processes > 1 else []
    copies = sum(each.nbytes for each in gradients)
    first = learner.config.model.conv_layers[0]  # Its result is the largest tensor.
    indexable = _MOST_VALUES // (rows * (samples // first.stride) * first.channels)
    return min(indexable, int(_MEMORY_TO_USE * (backend.free_memory() - copies)) // needed)


def empty_step(learner: Learner, rows: int, samples: int, micro_batches: int) -> None:
    """Runs every layer, and leaves no gradient behind."""
    batch = learner.objective.collater().empty(rows, samples)
    batch.kept_layers.fill_(True)
    learner.accumulate(learner.backend.put_batch(*[batch] * micro_batches), learner.schedule(0))
    learner.clear()
