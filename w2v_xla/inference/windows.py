"""Cuts audio of any length into overlapping windows, as attention's memory grows with the square of the length."""

import collections
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import soxr
import torch
from torch import Tensor

from w2v_xla.config import Config
from w2v_xla.data import audio
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.scoring import CONTEXT_SECONDS, WINDOW_SECONDS
from w2v_xla.objectives.ctc.seams import halfway, in_shared_silence, join_windows


class UnreadableAudio(W2vError):
    pass


class Sound(Protocol):
    samples: int

    def read(self, start: int, count: int) -> np.ndarray: ...


OpenSound = Callable[[], AbstractContextManager[Sound]]


@dataclass
class Window:
    start: int  # in samples of its recording
    waveform: np.ndarray  # [samples]
    recording_samples: int
    is_last: bool = True
    fault: str | None = None  # why the recording cannot be read from here on
    outputs: np.ndarray = field(init=False)  # [frames, ...], once the model has run


def copy_waveform(waveform: np.ndarray | Tensor) -> np.ndarray:
    """Return a copy of `waveform` as an array, which the caller's later writes to its buffer do not change."""
    if isinstance(waveform, Tensor):  # NumPy has no bf16.
        return waveform.detach().to("cpu", torch.float32 if waveform.is_floating_point() else None, copy=True).numpy()
    return np.array(waveform)


class Waveform:
    """Presents a caller's array as a Sound: mono, at the model's rate."""

    def __init__(self, samples: np.ndarray, sample_rate: int | None, model_rate: int):
        if sample_rate is not None and not (isinstance(sample_rate, numbers.Real) and 1_000 <= sample_rate <= 768_000):
            raise W2vError(f"sample_rate must be a number from 1,000 to 768,000 (Hz), or None; got {sample_rate!r}.")
        channels = samples[:, None] if samples.ndim == 1 else samples
        fault: str | None = f"got {samples.dtype} of shape {list(samples.shape)}"
        if channels.ndim == 2 and 0 < channels.shape[1] <= audio.MAX_CHANNELS and samples.dtype.kind == "f":
            fault = audio.amplitude_fault(samples)
        if fault:
            raise W2vError(f"A waveform must be finite floats of shape [samples] or [samples, channels]: {fault}.")
        self.mono = audio.mix_down(channels.astype(np.float32, copy=False))
        if sample_rate not in (None, model_rate):
            self.mono = soxr.resample(self.mono, sample_rate, model_rate)
        self.samples = len(self.mono)

    def read(self, start: int, count: int) -> np.ndarray:
        return self.mono[start : start + count]


def read_windows(open_sound: OpenSound, config: Config, skipped: int = 0) -> Iterator[Window]:
    """Yields a recording's windows after the first `skipped`. There is always one, even if it has no frame."""
    model, rate, size = config.model, config.data.sample_rate, window_samples(config)
    stride = (model.frames(size) - 2 * (CONTEXT_SECONDS * rate // model.hop)) * model.hop
    stride -= stride % config.head_hop
    start = skipped * stride
    with open_sound() as sound:
        while len(waveform := sound.read(start, size)) == size and start + size < sound.samples:
            yield Window(start, waveform, sound.samples, is_last=False)
            start += stride
    # Only once the file is closed, which is when a fault of the storage may come to light.
    yield Window(start, waveform, sound.samples)


def window_samples(config: Config) -> int:
    return WINDOW_SECONDS * config.data.sample_rate


def each_recording(windows: Iterator[Window]) -> Iterator[Iterator[Window]]:
    """Groups the windows of consecutive recordings. The group of one that cannot be read raises UnreadableAudio."""

    def up_to_the_last(window: Window) -> Iterator[Window]:
        yield window
        while not window.is_last:
            yield (window := next(windows))

    def readable(window: Window) -> Window:
        if window.fault:
            raise UnreadableAudio(window.fault)
        return window

    for first in windows:
        yield map(readable, group := up_to_the_last(first))
        collections.deque(group, maxlen=0)  # What the caller has left of it.


def joined_features(windows: Iterable[Window], config: Config) -> Iterator[np.ndarray]:
    """Yields a recording's consecutive pieces [frames, layers, width]."""
    return join_windows(((window.start // config.model.hop, window.outputs) for window in windows), halfway)


def joined_emissions(windows: Iterable[Window], config: Config) -> Iterator[np.ndarray]:
    """Yields a recording's consecutive pieces [frames, symbols]."""
    return join_emissions((window.start // config.head_hop, window.outputs) for window in windows)


def join_emissions(windows: Iterable[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
    """Takes each window's first frame and its emissions, and joins them where two windows both write blanks."""
    return join_windows(windows, lambda earlier, later: in_shared_silence(earlier.argmax(1), later.argmax(1)))
