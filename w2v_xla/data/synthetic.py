"""Generates the built-in corpus: synthetic, speech-like audio for trying the trainer without data.

Each clip is a string of words from a small made-up vocabulary, so that a masked sound follows from its context.
Its transcript has a letter for each sound.
"""

import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from w2v_xla.storage import cache_folder

CLIPS = {"train": 160, "valid": 24}
PHONES, WORDS = 24, 16


def synthetic_folder(sample_rate: int) -> Path:
    """Returns a folder with train/ and valid/, which are generated on first use."""
    folder = cache_folder() / f"synthetic-2-{sample_rate}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        rng = np.random.default_rng(0)
        for split, clips in CLIPS.items():
            (partial / split).mkdir()
            lines = []
            for clip in range(clips):
                waveform, text = spoken_words(rng, int(rng.uniform(2.2, 6) * sample_rate), sample_rate)
                lines.append(f"{clip:03} {text}\n")
                soundfile.write(partial / split / f"{clip:03}.flac", waveform, sample_rate)
            (partial / split / f"{split}.trans.txt").write_text("".join(lines))
        try:
            partial.rename(folder)
        except OSError:  # Another process of this run got there first.
            shutil.rmtree(partial)
    return folder


def synthetic_speech(rng: np.random.Generator, samples: int, sample_rate: int = 16_000) -> np.ndarray:
    return spoken_words(rng, samples, sample_rate)[0]


def spoken_words(rng: np.random.Generator, samples: int, sample_rate: int = 16_000) -> tuple[np.ndarray, str]:
    """Returns a waveform [samples] and its transcript. The last word may be cut short in both."""
    language = np.random.default_rng(1)
    formants = language.uniform([250, 900, 2300], [900, 2300, 3800], size=(PHONES, 3))
    is_voiced = language.random(PHONES) < 0.75
    words = language.integers(PHONES, size=(WORDS, 4))

    pitch = rng.uniform(100, 220)
    sounds, text, total = [], "", 0
    while total < samples:
        for phone in words[rng.integers(WORDS)]:
            length = int(rng.uniform(0.1, 0.2) * sample_rate)
            source = rng.standard_normal(length)
            if is_voiced[phone]:
                period = max(2, int(sample_rate / (pitch * rng.uniform(0.95, 1.05))))
                source = 0.02 * source + (np.arange(length) % period == 0)
            hertz = np.fft.rfftfreq(length, 1 / sample_rate)[:, None]
            resonance = (1 / (1 + ((hertz - formants[phone]) / 90) ** 2)).sum(axis=1)
            sound = np.fft.irfft(np.fft.rfft(source) * resonance, length) * np.hanning(length) ** 0.25
            sounds.append(0.3 * sound / np.abs(sound).max())
            text += string.ascii_lowercase[phone] if total < samples else ""
            total += length
        text += " "
    return np.concatenate(sounds)[:samples].astype(np.float32), text.strip()
