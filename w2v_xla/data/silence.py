"""Finds audio with nothing in it to learn from."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from w2v_xla.config import Config
from w2v_xla.data import audio
from w2v_xla.data.buckets import Bucket
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.transforms import STEP_OF_16_BITS

# Read speech, with its pauses, gives under 0.05.
TOO_SILENT = 0.15
_SAMPLED_SECONDS, _TIME_LIMIT_SECONDS = 192, 10
_FRAMES_A_SECOND, _BANDS, _STEADY_DECIBELS = 25, 4, 8


def silent_fraction(mixture: Mixture, buckets: list[Bucket], config: Config) -> float | None:
    """Estimates, from seconds drawn at random, the share of training audio that is silence or steady noise."""
    rate, rng = config.data.sample_rate, np.random.default_rng(0)
    shares = np.array([bucket.audio_samples for bucket in buckets], float)
    verdicts, deadline = [], time.monotonic() + _TIME_LIMIT_SECONDS
    for index in rng.choice(len(buckets), _SAMPLED_SECONDS, p=shares / shares.sum()):
        bucket = buckets[index]
        samples = bucket.corpus_samples * bucket.repeats
        corpus = rng.choice(len(samples), 1, p=samples / samples.sum())
        clip = bucket.clips_of(corpus, rng.integers(bucket.corpus_draws[corpus])).item()
        try:
            with audio.open_clip(*mixture.locate(clip), rate) as recording:
                second = recording.read(int(rng.random() * max(0, recording.samples - rate)), rate)
        except Exception:  # Training will meet these, and knows what to do.
            second = np.zeros(0)
        if len(second) > 0.9 * rate:
            verdicts.append(is_steady(second))
        elif len(second):  # Speech can be steady for less than a second, so only its level tells.
            verdicts.append(np.abs(second).max() < 32 * STEP_OF_16_BITS)
        if time.monotonic() > deadline:
            break
    return float(np.mean(verdicts)) if len(verdicts) >= 10 else None


def is_steady(second: np.ndarray) -> bool:
    """Says whether every band keeps its level. Within a second of speech, some band always swings widely."""
    frames = second[: len(second) // _FRAMES_A_SECOND * _FRAMES_A_SECOND].reshape(_FRAMES_A_SECOND, -1)
    power = np.abs(np.fft.rfft(frames.astype(float) * np.hanning(frames.shape[1]))) ** 2
    edges = power.shape[1] // 2 ** np.arange(_BANDS, 0, -1)
    # The floor keeps the rounding noise of an empty band, or of near silence, from counting.
    bands = np.add.reduceat(power, [0, *edges[1:]], axis=1) + 1e-4 * power.sum(1).mean() + 1e-12
    low, high = np.percentile(10 * np.log10(bands), [10, 90], axis=0)
    return bool((high - low).max() < _STEADY_DECIBELS)


def silence_warning(data: Mapping[str, Any]) -> str | None:
    if (fraction := data.get("silent_fraction") or 0) < TOO_SILENT:
        return None
    return (
        f"About {fraction:.0%} of the training audio is silence or steady noise. That is easy to predict, so the loss "
        "will look good even if nothing is learned about speech. Cut the recordings down to their speech, "
        "as w2v-manifest --vad does."
    )
