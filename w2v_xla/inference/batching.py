"""Sorts windows by length within a bounded look-ahead, and pads them to the shapes that suit a device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.data.cores import own_cores
from w2v_xla.inference.windows import Window, window_samples

_BATCHES_IN_A_POOL = 8
_MOST_THREADS = 12  # About a tenth of decoding holds Python's lock, so more would only wait for it.
_GPU_WINDOWS, _XLA_WINDOWS = (16, 8, 4, 2, 1), 4  # whole windows in a batch
# The largest tensor is the first convolution's result, or attention's scores. Copies of it are held, some in fp32.
_BYTES_PER_LARGEST_VALUE = 16


@dataclass(frozen=True)
class Batching:
    """Says how windows are batched. The default is a window at a time, without padding."""

    batch_samples: int = 0  # with the padding
    lengths: tuple[int, ...] = ()  # to which windows are padded
    rows: tuple[int, ...] = ()  # to which a batch that is not full is padded
    threads: int = 1  # that decode audio
    pin_memory: bool = False


class PaddedBatch(NamedTuple):
    windows: list[Window]
    waveforms: Tensor  # [B, S]
    lengths: Tensor  # [B], with 0 for a row of padding


class Pool(NamedTuple):
    windows: list[Window]  # in the order of the input
    batches: list[PaddedBatch]  # of those that have a frame


def choose_batching(backend: Backend, config: Config) -> Batching:
    """Returns the batching for a backend that holds its model already."""
    window, rate, threads = window_samples(config), config.data.sample_rate, min(_MOST_THREADS, own_cores())
    if backend.compiler.static_shapes:
        return Batching(_XLA_WINDOWS * window, (4 * rate, 8 * rate, 16 * rate, window), (1,), threads)
    if free_bytes := backend.free_memory():
        return gpu_batching(config, free_bytes, threads, backend.pin_memory)
    return Batching()  # On a CPU, batches gain only a tenth on short clips, and would hold back the output.


def gpu_batching(config: Config, free_bytes: int, threads: int, pin_memory: bool) -> Batching:
    """Fills up to half of the free memory. The shapes are on a grid, as cuDNN makes a plan for each new one."""
    window, step, first = window_samples(config), 2 * config.data.sample_rate, config.model.conv_layers[0]
    scores = config.model.encoder_attention_heads * config.model.frames(window) ** 2  # With a bias they are stored.
    window_bytes = max(window // first.stride * first.channels, scores) * _BYTES_PER_LARGEST_VALUE
    windows = next((count for count in _GPU_WINDOWS if count * window_bytes <= free_bytes / 2), 1)
    return Batching(windows * window, (*range(step, window, step), window), (1, 4, 16, 64), threads, pin_memory)


def pools(windows: Iterable[Window], batching: Batching, config: Config) -> Iterator[Pool]:
    """Yields runs of consecutive windows, each a few batches' worth."""
    pool, samples = [], 0
    for window in windows:
        pool.append(window)
        samples += max(len(window.waveform), config.data.sample_rate)  # Empty files must fill it too.
        if samples >= _BATCHES_IN_A_POOL * batching.batch_samples:
            yield Pool(pool, list(_batches(pool, batching, config)))
            pool, samples = [], 0
    if pool:
        yield Pool(pool, list(_batches(pool, batching, config)))


def _batches(windows: list[Window], batching: Batching, config: Config) -> Iterator[PaddedBatch]:
    left = [window for window in windows if config.model.frames(len(window.waveform))]
    left.sort(key=lambda window: -len(window.waveform))
    while left:
        longest = len(left[0].waveform)
        length = next((each for each in batching.lengths if each >= longest), longest)
        full = max(1, batching.batch_samples // length)
        taken, left = left[:full], left[full:]
        rows = next((each for each in batching.rows if len(taken) <= each < full), full)
        yield _padded(taken, rows, length, batching.pin_memory)


def _padded(windows: list[Window], rows: int, length: int, pin_memory: bool) -> PaddedBatch:
    waveforms = torch.empty(rows, length, dtype=torch.float32, device="cpu", pin_memory=pin_memory)
    samples = waveforms.numpy()
    for row, window in zip(samples, windows):
        row[: len(window.waveform)], row[len(window.waveform) :] = window.waveform, 0
    samples[len(windows) :] = 0
    lengths = [len(window.waveform) for window in windows] + [0] * (rows - len(windows))
    return PaddedBatch(windows, waveforms, torch.tensor(lengths, dtype=torch.int32, device="cpu"))
