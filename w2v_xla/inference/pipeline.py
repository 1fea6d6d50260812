"""Takes recordings through a model, so that decoding, the device and the caller all work at the same time."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.inference.batching import Batching, PaddedBatch, Pool, pools
from w2v_xla.inference.reading import Reader, read_in_order
from w2v_xla.inference.windows import OpenSound, Window

_RECORDINGS_AHEAD_PER_THREAD = 4


@dataclass
class Pipeline:
    prepare: Callable[[np.ndarray], np.ndarray]  # a window's samples for the model
    forward: Callable[[Tensor, Tensor], Tensor]  # waveforms [B, S] and lengths [B] -> [B, T, *frame_shape]
    frames: Callable[[int], int]  # how many of those T belong to so many samples
    frame_shape: tuple[int, ...]
    batching: Batching
    backend: Backend
    config: Config

    def run(self, sounds: Iterable[OpenSound]) -> Iterator[Window]:
        """Yields the windows of all the recordings in order, each with its outputs."""
        stop = threading.Event()
        threads = ThreadPoolExecutor(self.batching.threads + 1, "w2v-reader")  # One of them sorts and pads.
        try:
            readers = (Reader(sound, self.prepare, self.config, stop.is_set) for sound in sounds)
            windows = read_in_order(readers, threads, _RECORDINGS_AHEAD_PER_THREAD * self.batching.threads)
            yield from map(
                self._checked, self._outputs(_one_ahead(pools(windows, self.batching, self.config), threads))
            )
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)

    def _outputs(self, pools: Iterable[Pool]) -> Iterator[Window]:
        """While a device works on one pool, the caller works on the results of the one before."""
        earlier = Pool([], [])
        results: list[Tensor] = []
        for pool in pools:
            ready = iter(self._fetch(earlier, results))
            earlier, results = pool, []
            for batch in pool.batches:
                results.append(self._launch(batch))
                yield from itertools.islice(ready, len(batch.windows))  # A GPU's queue holds only a few batches.
            yield from ready
            if self.backend.device.type == "cpu":  # Its work is done, so there is nothing to wait for.
                yield from self._fetch(earlier, results)
                earlier, results = Pool([], []), []
        yield from self._fetch(earlier, results)

    def _launch(self, batch: PaddedBatch) -> Tensor:
        with self.backend.precise():
            return self.forward(self.backend.put(batch.waveforms), self.backend.put(batch.lengths))

    def _fetch(self, pool: Pool, results: list[Tensor]) -> list[Window]:
        for window in pool.windows:
            window.outputs = np.zeros((0, *self.frame_shape), np.float32)
        with self.backend.precise():  # A device that defers its work may compile it only now.
            fetched = self.backend.fetch(results)
        for batch, rows in zip(pool.batches, fetched, strict=True):
            for window, row in zip(batch.windows, rows.numpy()):
                window.outputs = row[: self.frames(len(window.waveform))]
        return pool.windows

    def _checked(self, window: Window) -> Window:
        if not np.isfinite(window.outputs).all():
            fix = "the precision fp32" if self.backend.precision == "fp16" else "an earlier checkpoint"
            raise W2vError(f"The model gives NaN or infinite features: its weights are too large. Use {fix}.")
        return window


def _one_ahead(pools: Iterator[Pool], threads: Executor) -> Iterator[Pool]:
    """Yields the same pools, and makes the next in the background meanwhile."""
    coming = threads.submit(next, pools, None)
    while (pool := coming.result()) is not None:
        coming = threads.submit(next, pools, None)
        yield pool
