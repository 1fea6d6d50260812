"""Reads audio files as mono waveforms at the training rate."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soxr

from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.decoders.base import BLOCK_FRAMES, LENGTH_TOLERANCE_SECONDS, BadAudio, Decoder
from w2v_xla.data.decoders.select import open_decoder
from w2v_xla.data.decoders.sndfile import SndfileDecoder
from w2v_xla.data.decoders.source import open_source
from w2v_xla.data.table import WHOLE, ClipTable

MAX_CHANNELS = 64
MIN_RATE, MAX_RATE = 1_000, 768_000
# Some programs write floats at the scale of 32-bit integers. Not far above it, the model's squares overflow.
MAX_AMPLITUDE = 2.0**32

# The resampler's filter needs this much audio on each side of a crop to settle.
_MAX_OVERRUN_SECONDS = 0.25  # by which a transcribed segment may extend past its recording: less than a word
_MARGIN_SECONDS = 0.05
_PHASE_CHECK_SECONDS = 3


class AudioInfo(NamedTuple):
    samples: int  # at the training rate
    rate: int
    channels: int
    cancels: bool = False  # its channels are in opposite phase


class EndsEarly(BadAudio):
    pass


class Recording:
    """Reads an open file, or a segment of one, as mono at `sample_rate`."""

    def __init__(self, decoder: Decoder, sample_rate: int, channel: int | None = None):
        if channel is not None and channel >= decoder.channels:
            raise BadAudio(f"it has {decoder.channels} channel(s), and number {channel + 1} is asked for")
        if decoder.channels > MAX_CHANNELS:
            raise BadAudio(f"it has {decoder.channels} channels, and the limit is {MAX_CHANNELS}")
        if not MIN_RATE <= decoder.rate <= MAX_RATE:
            raise BadAudio(f"its rate of {decoder.rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
        if decoder.frames == 0:
            raise BadAudio("it has a header but no samples")
        self.decoder, self.sample_rate, self.channel = decoder, sample_rate, channel
        self.samples = decoder.frames * sample_rate // decoder.rate
        self.offset = WHOLE  # or the first sample of the segment that this is

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns up to `count` samples from `start`, as float32."""
        rate = self.decoder.rate
        if self.offset != WHOLE:
            start, count = self.offset + start, max(0, min(count, self.samples - start))
        if rate == self.sample_rate:
            return mix_down(self._frames(start, count))
        # Start on an instant that both rates sample, so that a crop equals that part of the whole file.
        period = self.sample_rate // int(np.gcd(rate, self.sample_rate))
        margin = int(_MARGIN_SECONDS * self.sample_rate)
        first = max(0, start - margin) // period * period
        frames = self._frames(
            first * rate // self.sample_rate, (start - first + count + margin) * rate // self.sample_rate
        )
        return soxr.resample(mix_down(frames), rate, self.sample_rate)[start - first : start - first + count]

    def describe(self, whole: bool) -> AudioInfo:
        """Checks the file, and decodes all of it if `whole` or if it holds floats, which may be out of range."""
        decoder = self.decoder
        cancels = decoder.channels > 1 and _cancel(self._frames(0, _PHASE_CHECK_SECONDS * decoder.rate))
        if whole or (isinstance(decoder, SndfileDecoder) and decoder.file.subtype in ("FLOAT", "DOUBLE")):
            for start in range(0, decoder.frames, BLOCK_FRAMES):
                self._frames(start, BLOCK_FRAMES)
        return AudioInfo(self.samples, decoder.rate, decoder.channels, cancels)

    def _frames(self, start: int, count: int) -> np.ndarray:
        decoder = self.decoder
        frames = decoder.read(start, count)
        if min(count, decoder.frames - start) - len(frames) > LENGTH_TOLERANCE_SECONDS * decoder.rate:
            raise EndsEarly("it is truncated: it ends before its header says")
        if fault := amplitude_fault(frames):
            raise BadAudio(fault)
        return frames if self.channel is None else frames[:, [self.channel]]


def length_within(table: ClipTable, row: int, recording_samples: int, sample_rate: int) -> int:
    """Returns the samples that a clip has of its recording. A segment without a length runs to the end."""
    clip = table[row]
    if clip.offset == WHOLE:
        return recording_samples
    if (rest := recording_samples - clip.offset) <= 0:
        raise BadAudio(f"its recording ends before that, after {recording_samples:,} samples")
    if clip.text and not table.is_legacy and clip.length - rest > min(rest, _MAX_OVERRUN_SECONDS * sample_rate):
        overrun = (clip.length - rest) / sample_rate
        raise BadAudio(f"its recording ends {overrun:.2f} s before it does, so its text has words that its audio lacks")
    return min(rest, clip.length) if clip.length > 0 else rest


def amplitude_fault(samples: np.ndarray) -> str | None:
    peak = float(np.maximum(samples.max(initial=0), -samples.min(initial=0)))
    if not np.isfinite(peak):
        return "it holds NaN or infinite samples"
    return f"its samples reach {peak:.0e}, where full scale is 1; scale it down" if peak > MAX_AMPLITUDE else None


def mix_down(frames: np.ndarray) -> np.ndarray:
    """Returns [samples] from [samples, channels]: the mean, or one channel where the mean would cancel."""
    if frames.shape[1] == 1:
        return frames[:, 0]
    if _cancel(frames):
        powers = np.square(frames).sum(axis=0)
        return np.ascontiguousarray(frames[:, np.argmax(powers >= powers.max() / 2)])
    return frames.mean(axis=1)


def _cancel(frames: np.ndarray) -> bool:
    """Says whether the channels' sum has under a quarter of the power that unrelated channels would give it."""
    total = np.einsum("sc->s", frames)  # Not through BLAS, whose threads do not suit forked workers.
    return bool(np.einsum("s,s", total, total) < np.einsum("sc,sc", frames, frames) / 4)


@contextlib.contextmanager
def open_recording(path: str, sample_rate: int, listed_samples: int = 0) -> Iterator[Recording]:
    """Opens a file. A fault of the file raises BadAudio, and one of the storage StorageFault.

    A header that agrees with `listed_samples` is not checked against the file's end, so a read may raise EndsEarly.
    """
    path, channel = split_channel(path)
    with open_source(path) as source, contextlib.closing(open_decoder(source, listed_samples / sample_rate)) as decoder:
        yield Recording(decoder, sample_rate, channel)


@contextlib.contextmanager
def open_clip(table: ClipTable, clip: int, sample_rate: int, trust_header: bool = True) -> Iterator[Recording]:
    row = table[clip]
    end = max(0, row.offset) + row.length if trust_header else 0
    with open_recording(table.path(clip), sample_rate, end) as recording:
        recording.offset, recording.samples = row.offset, length_within(table, clip, recording.samples, sample_rate)
        yield recording


def inspect(path: str, sample_rate: int, whole: bool = False) -> AudioInfo:
    with open_recording(path, sample_rate) as recording:
        return recording.describe(whole)


def count_is_stale(listed: int, actual: int, sample_rate: int) -> bool:
    return abs(listed - actual) > int(LENGTH_TOLERANCE_SECONDS * sample_rate)
