"""What both tools' updates on a GPU share: their audio, their size and their clock."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.transcribing import Workload
from w2v_xla.data.synthetic import synthetic_speech

_UPDATES = 3


class Size(NamedTuple):
    """The defaults are the benchmark's. A test gives smaller ones, for the CPU."""

    device: str = "cuda"
    samples: int = 250_000
    overrides: tuple[str, ...] = ()  # of our presets
    architecture: tuple[tuple[str, Any], ...] = ()  # of transformers' Base
    peer_clips: tuple[int, ...] = (16, 48)  # in a step. It is compiled for the first.
    transcribing: Workload = Workload({})


def clips(samples: int, count: int) -> np.ndarray:
    """[count, samples]. A few are made, and repeated."""
    return np.resize([synthetic_speech(np.random.default_rng(row), samples) for row in range(4)], (count, samples))


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def rate(update: Callable[[], None], audio_seconds: float) -> dict[str, Any]:
    """The median of a few updates, after one more. As in a run, the host waits for none but the last."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    marks = []
    for _ in range(1 + _UPDATES):
        update()
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.monotonic())
    wait()
    seconds = [a.elapsed_time(b) / 1e3 if on_gpu else b - a for a, b in itertools.pairwise(marks)]
    return {
        "audio_seconds_per_second": audio_seconds / statistics.median(seconds),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "each_update_seconds": seconds,
    }


def busiest_kernels(update: Callable[[], None], count: int = 40) -> dict[str, float]:
    """Milliseconds in one update."""
    if not torch.cuda.is_available():
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        update()
        wait()
    times = {
        event.key: event.device_time_total / 1e3
        for event in profile.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    }
    return {"all kernels": sum(times.values())} | dict(sorted(times.items(), key=lambda item: -item[1])[:count])
