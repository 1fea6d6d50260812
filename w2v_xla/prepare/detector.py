"""Runs Silero's voice activity detector on frames of 32 ms, and joins those into segments."""

import importlib.util
from pathlib import Path

import numpy as np

from w2v_xla.config import DataConfig
from w2v_xla.errors import W2vError

RATE, FRAME = 16_000, 512
FRAME_SECONDS = FRAME / RATE
# It takes a frame at a time, so it is fast only on many stretches side by side. Each begins early, to let it settle.
_STRETCH_FRAMES, _SETTLING_FRAMES, _SIDE_BY_SIDE = 256, 32, 128
_SPEECH_STARTS, _SPEECH_ENDS = 0.5, 0.35
# A pause up to this long is part of the speech. Less speech than the second, between longer ones, is a false alarm.
_PAUSE_FRAMES, _LEAST_SPEECH_FRAMES, _MARGIN_FRAMES = (round(seconds / FRAME_SECONDS) for seconds in (1.2, 0.4, 0.3))
_SHORTEST, _LONGEST = -(-DataConfig.min_samples // FRAME) + 1, DataConfig.max_samples // FRAME
_SMOOTHING_FRAMES = 7


def find_detector_weights() -> Path:
    """Return the path of Silero's weights, without importing its package. Raises W2vError without the vad extra."""
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None or importlib.util.find_spec("safetensors") is None:
        raise W2vError("--vad needs Silero's detector. Install it with: pip install '.[vad]'")
    return Path(package.origin).parent / "data/silero_vad_16k.safetensors"


class Detector:
    """Runs Silero's model. It sets PyTorch to one thread, so make a Detector in a worker."""

    def __init__(self) -> None:
        import torch

        from w2v_xla.prepare.silero import SileroVad

        torch.set_num_threads(1)
        self.model = SileroVad(find_detector_weights())

    def probabilities(self, waveforms: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the probability of speech [frames] for each waveform [samples] at 16 kHz."""
        import torch

        frames = [-(-len(waveform) // FRAME) for waveform in waveforms]
        stretches = [(n, first) for n, count in enumerate(frames) for first in range(0, count, _STRETCH_FRAMES)]
        found = [np.zeros(count, np.float32) for count in frames]
        for start in range(0, len(stretches), _SIDE_BY_SIDE):
            chosen = stretches[start : start + _SIDE_BY_SIDE]
            batch = np.zeros((len(chosen), (_SETTLING_FRAMES + _STRETCH_FRAMES) * FRAME), np.float32)
            for row, (n, first) in zip(batch, chosen):
                part = waveforms[n][max(0, first - _SETTLING_FRAMES) * FRAME : (first + _STRETCH_FRAMES) * FRAME]
                row[: len(part)] = part * _gain(part)
            outputs = self.model.compute_probabilities(torch.from_numpy(batch)).numpy()
            for output, (n, first) in zip(outputs, chosen):
                place = found[n][first : first + _STRETCH_FRAMES]
                place[:] = output[min(first, _SETTLING_FRAMES) :][: len(place)]
        return found


def _gain(waveform: np.ndarray) -> float:
    """Returns a gain for the detector, which misses faint speech. Floats may be at any scale."""
    peak = float(np.abs(waveform).max())
    return 1 / peak if peak > 1 else min(100, max(1, 0.25 / max(peak, 1e-9)))


def find_segments(probabilities: np.ndarray) -> list[tuple[int, int]]:
    """Returns the first and the stop frame of each segment, of a length that training takes whole, from [frames]."""
    frames = len(probabilities)
    likely = [run for run in _runs(probabilities > _SPEECH_ENDS) if probabilities[slice(*run)].max() > _SPEECH_STARTS]
    widened = []
    for first, stop in _joined(likely, _PAUSE_FRAMES):
        if np.count_nonzero(probabilities[first:stop] > _SPEECH_ENDS) >= _LEAST_SPEECH_FRAMES:
            size = min(frames, max(_SHORTEST, stop - first + 2 * _MARGIN_FRAMES))
            first = min(max(0, (first + stop - size) // 2), frames - size)
            widened.append((first, first + size))
    return [piece for first, stop in _joined(widened, -1) for piece in _cut_at_pauses(probabilities, first, stop)]


def _runs(flags: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2]))


def _joined(runs: list[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, stop in sorted(runs):
        if joined and first - joined[-1][1] <= gap:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((first, stop))
    return joined


def _cut_at_pauses(probabilities: np.ndarray, first: int, stop: int) -> list[tuple[int, int]]:
    pieces = []
    while stop - first > _LONGEST:
        earliest, latest = first + _LONGEST // 2, min(first + _LONGEST, stop - _SHORTEST)
        around = probabilities[earliest - _SMOOTHING_FRAMES // 2 : latest + _SMOOTHING_FRAMES // 2 + 1]
        cut = earliest + int(np.convolve(around, np.ones(_SMOOTHING_FRAMES), "valid").argmin())
        pieces.append((first, cut))
        first = cut
    return [*pieces, (first, stop)]
