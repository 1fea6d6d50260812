"""Our updates, from batches that are ready in pinned memory, as a run's workers leave them."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gpu import timing
from benchmarks.gpu_form import make_static
from benchmarks.w2v_xla_side import rows_of
from w2v_xla import load_config
from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.data.buckets import rows_for
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import even_share
from w2v_xla.training.warm_up import batches_that_fit, empty_step

_PRESETS = {"pretraining": "tpu_base", "fine_tuning": "ctc_100h"}
_PLAIN = {"flash attention": "self_attention", "the bias as a tap": "first_conv", "skipping layers": "layer_drop"}
BUCKETS = 8


class Updates:
    def __init__(self, task: str, size: timing.Size):
        config = load_config(_PRESETS[task], size.overrides)
        self.backend = open_backend(size.device, config.train)
        self.learner = Learner(config, self.backend, State(initial_weights(config)))
        self.shape = rows, samples = rows_for(size.samples, config), size.samples
        count = rows * self.backend.layout.accumulation_steps(config.train)
        clips = rows_of(timing.clips(samples, count), config)
        collater = self.learner.objective.collater()
        batches = [collater(clips[first : first + rows], samples) for first in range(0, count, rows)]
        self.batches = [batch.pin_memory() for batch in batches] if self.backend.pin_memory else batches
        self.audio_seconds = count * samples / config.data.sample_rate
        for change in (contextlib.nullcontext(), self._plain("self_attention")):  # Each compiles a layer.
            with change:
                empty_step(self.learner, *self.shape, 1)

    def measure(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Gives the rate as a run has it, and then with each part of the GPU's form turned off in turn."""
        yield "w2v_xla", self._rate() | {"profile": timing.busiest_kernels(lambda: self._update(self._per_step()))}
        yield "without larger steps", self._rate(per_step=1)
        changes = {name: self._plain(kernel) for name, kernel in _PLAIN.items()}
        changes["torch.compile"] = mock.patch.object(self.backend.compiler, "has_failed", True, create=True)
        for name, change in changes.items():
            with change:
                yield f"without {name}", self._rate()

    def _per_step(self) -> int:
        fit = batches_that_fit(self.learner, *self.shape) if self.backend.free_memory() else 2
        return even_share(len(self.batches), fit)

    def _update(self, per_step: int) -> None:
        schedule = self.learner.schedule(1)
        for first in range(0, len(self.batches), per_step):
            self.learner.accumulate(self.backend.put_batch(*self.batches[first : first + per_step]), schedule)
        self.learner.update(schedule)

    def _rate(self, per_step: int | None = None) -> dict[str, Any]:
        count = per_step or self._per_step()
        return timing.rate(lambda: self._update(count), self.audio_seconds) | {"clips_in_a_step": count * self.shape[0]}

    def _plain(self, kernel: str) -> contextlib.AbstractContextManager:
        return mock.patch.object(type(self.backend.kernels), kernel, getattr(Kernels, kernel))


def compile_buckets(size: timing.Size, is_static: bool, progress: Path) -> None:
    """Writes the seconds until each bucket's first step has ended. The other way is a static graph for each bucket."""
    config = load_config(_PRESETS["pretraining"], size.overrides)
    backend = open_backend(size.device, config.train)
    if is_static:
        make_static(backend)
    learner, start = Learner(config, backend, State(initial_weights(config))), time.monotonic()
    for done, samples in enumerate(np.linspace(size.samples, size.samples / 4, BUCKETS, dtype=int).tolist(), 1):
        empty_step(learner, rows_for(samples, config), samples, 1)
        backend.wait()
        progress.write_text(json.dumps({"buckets": done, "seconds": time.monotonic() - start}))
