"""Computes audio hashes that survive a change of gain, sample rate or codec (Haitsma and Kalker, 2002).

Runs and manifests store these hashes, so `compute_hashes` must keep its results.
"""

from collections.abc import Iterable

import numpy as np
import soxr

HASH_RATE = 4_000  # the sample rate at which hashes are computed
# Held-out audio has a hash every INDEX_HOP samples. Audio that is compared with it needs one every QUERY_HOP only.
INDEX_HOP, QUERY_HOP = 32, 128
NO_HASH = 0  # of a frame of silence or of a steady tone, which would match every other such frame
_WINDOW_SIZE, _LAG = 512, 256
FRAME_SIZE = _WINDOW_SIZE + _LAG
_WINDOW = np.hanning(_WINDOW_SIZE).astype(np.float32)
_BAND_EDGES = (np.geomspace(250, 1_850, 34) * _WINDOW_SIZE / HASH_RATE).round().astype(int)
_MIN_SPECTRAL_CHANGE = 0.1
_MIN_MAGNITUDE = 2e-8  # of a band. The resampler's rounding noise is below it, and 16-bit dither above.
_MIN_PERIOD, _MAX_PERIOD, _MAX_REPEAT_DISTANCE = 16, 128, 3  # in hops of INDEX_HOP, and in bits
_FRAMES_PER_BLOCK = 512  # Their spectra fit in a core's cache.


def compute_hashes(blocks: Iterable[np.ndarray], sample_rate: int, hop: int) -> np.ndarray:
    """Return a uint32 for every `hop` samples at HASH_RATE of the waveform that the float32 `blocks` make up."""
    resampler = soxr.ResampleStream(sample_rate, HASH_RATE, 1, quality="MQ")
    hashes, pending = [np.zeros(0, np.uint32)], np.zeros(0, np.float32)

    def consume(samples: np.ndarray) -> None:
        nonlocal pending
        pending = np.concatenate([pending, samples])
        while len(pending) >= FRAME_SIZE:
            hashes.append(_hash_frames(pending[: FRAME_SIZE + (_FRAMES_PER_BLOCK - 1) * hop], hop))
            pending = pending[len(hashes[-1]) * hop :]

    for block in blocks:
        consume(resampler.resample_chunk(block))
    consume(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    return np.concatenate(hashes)


def drop_repeated_hashes(hashes: np.ndarray) -> np.ndarray:
    """Set each of `hashes`, at INDEX_HOP, that recurs within a second to NO_HASH. Regular beeps identify no clip."""
    is_repeated = np.zeros(len(hashes), bool)
    for lag in range(_MIN_PERIOD, min(len(hashes), _MAX_PERIOD)):
        is_similar = np.bitwise_count(hashes[lag:] ^ hashes[:-lag]) <= _MAX_REPEAT_DISTANCE
        is_repeated[lag:] |= is_similar
        is_repeated[:-lag] |= is_similar
    return np.where(is_repeated, np.uint32(NO_HASH), hashes)


def _hash_frames(samples: np.ndarray, hop: int) -> np.ndarray:
    """Each bit says whether the energy ratio of two neighbouring bands has risen over _LAG samples."""
    windows = np.lib.stride_tricks.sliding_window_view(samples, _WINDOW_SIZE)[::hop]
    # With the default norm, NumPy computes in float64, which takes several times as long.
    magnitudes = np.abs(np.fft.rfft(windows * _WINDOW, norm="forward")[:, : _BAND_EDGES[-1]])
    bands = np.add.reduceat(magnitudes, _BAND_EDGES[:-1], axis=1)
    bands[bands < _MIN_MAGNITUDE] = 0
    before, after = bands[: -_LAG // hop], bands[_LAG // hop :]
    has_risen = after[:, 1:] * before[:, :-1] > before[:, 1:] * after[:, :-1]
    hashes = np.packbits(has_risen, axis=1).view("<u4")[:, 0]
    is_changing = np.abs(after - before).sum(axis=1) > _MIN_SPECTRAL_CHANGE * np.maximum(before, after).sum(axis=1)
    return np.where(is_changing, hashes, np.uint32(NO_HASH))
