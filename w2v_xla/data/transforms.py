"""Transforms a crop between its file and the collater. A waveform is [samples], in float32."""

from collections.abc import Callable

import numpy as np
import soxr

from w2v_xla.config import Config, ModelConfig

STEP_OF_16_BITS = 2.0**-15

Augmentation = Callable[[np.ndarray, np.random.Generator, Config], np.ndarray]

# Applied in this order, in training only. Each must draw from the generator that it is given, and from no other.
AUGMENTATIONS: list[Augmentation] = []


def augment(waveform: np.ndarray, room: int, row_rng: np.random.Generator, config: Config) -> np.ndarray:
    """Returns a changed waveform of at most `room` samples, the length of its bucket."""
    if not (AUGMENTATIONS or config.data.speed_perturbation):
        return waveform
    rng = row_rng.spawn(1)[0]  # So that the row's masks and negatives stay as they are.
    if most := config.data.speed_perturbation:
        slowest = len(waveform) / room if config.needs_transcripts else 0  # A cut would take words away.
        waveform = soxr.resample(waveform, max(slowest, rng.uniform(1 - most, 1 + most)), 1)
    for augmentation in AUGMENTATIONS:
        waveform = augmentation(waveform, rng, config)
    return waveform[:room].astype(np.float32, copy=False)


def for_model(waveform: np.ndarray, config: Config) -> np.ndarray:
    return dither_digital_silence(normalize(waveform) if config.data.normalize else waveform, config.model)


def normalize(waveform: np.ndarray) -> np.ndarray:
    """Scales a waveform to zero mean and unit variance, with fairseq's epsilon."""
    if len(waveform) == 0:
        return waveform
    centred = waveform - np.float32(waveform.mean(dtype=np.float64))
    return centred / np.float32(np.sqrt(np.square(centred, dtype=np.float64).mean() + 1e-5))


def dither_digital_silence(waveform: np.ndarray, model: ModelConfig) -> np.ndarray:
    """Adds one 16-bit step of noise to runs of zeros, for the models that need it.

    With a LayerNorm after each convolution and no bias, a frame of zeros stays zero through every layer, and each
    norm multiplies its gradient by 1 / sqrt(epsilon), about 300.
    """
    if model.extractor_mode != "layer_norm" or model.conv_bias:
        return waveform
    size = max(1, model.receptive_field // 2)
    blocks = np.abs(np.pad(waveform, (0, -len(waveform) % size))).reshape(-1, size)
    silent = blocks.max(axis=1) < STEP_OF_16_BITS / 4
    if not silent[: len(waveform) // size].any():
        return waveform
    noise = np.random.default_rng(0).standard_normal(len(waveform), dtype=np.float32)
    return waveform + STEP_OF_16_BITS * noise * np.repeat(silent, size)[: len(waveform)]
