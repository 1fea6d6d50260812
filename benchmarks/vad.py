"""How well and how fast `w2v-manifest --vad` finds real speech between silence, noise and music."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.processes import ROOT, set_up_xla_python
from w2v_xla.data.manifests.fairseq import read_manifest

RATE = 16_000
_RECORDINGS = 4
_OF_SILERO = """
import json, sys, soundfile, torch
from silero_vad import get_speech_timestamps, load_silero_vad
model = load_silero_vad()
for path in sys.argv[1:]:
    for found in get_speech_timestamps(torch.from_numpy(soundfile.read(path, dtype="float32")[0]), model):
        start, end = found["start"] / 16_000, found["end"] / 16_000
        print(json.dumps({"audio_filepath": path, "offset": start, "duration": end - start}))
"""


def music(rng: np.random.Generator, samples: int) -> np.ndarray:
    """A tune with overtones and vibrato, over chords and a drum."""
    beat, result = int(rng.uniform(0.25, 0.6) * RATE), np.zeros(samples + 4 * RATE)
    scale = 110 * 2 ** (np.array([0, 2, 4, 7, 9, 12, 14, 16, 19, 21, 24]) / 12)
    for count, start in enumerate(range(0, samples, beat)):
        for pitch, beats in [
            (2 * rng.choice(scale), 1),
            *((rng.choice(scale), 4) for _ in range(3 * (count % 4 == 0))),
        ]:
            times = np.arange(beats * beat) / RATE
            phase = 2 * np.pi * pitch * times + 0.5 * np.sin(2 * np.pi * 5.5 * times)
            tone = sum(np.sin(overtone * phase) / overtone**1.5 for overtone in range(1, 7))
            result[start : start + len(times)] += tone * np.minimum(1, times * 100) * np.exp(-2 * times / times[-1])
        result[start : start + 1600] += rng.standard_normal(1600) * np.exp(-np.arange(1600) / 250)
    return result[:samples] / result.std()


def noise(rng: np.random.Generator, samples: int) -> np.ndarray:
    """From white to brown, swelling and fading."""
    spectrum = np.fft.rfft(rng.standard_normal(samples)) / (20 + np.arange(samples // 2 + 1)) ** rng.uniform(0, 1)
    result = np.fft.irfft(spectrum, samples) * (1.5 + np.sin(np.arange(samples) / RATE * rng.uniform(0.2, 3)))
    return result / result.std()


def splice(clips: list[str], path: Path, seed: int) -> np.ndarray:
    """Writes the clips with 5 to 35 s of something else around each. Returns which samples are theirs."""
    rng = np.random.default_rng(seed)

    def parts() -> Iterator[tuple[np.ndarray, bool]]:
        for index, clip in enumerate([*clips, None]):
            samples, kind = int(rng.uniform(5, 35) * RATE), (noise, music, None)[index % 3]
            yield rng.uniform(0.02, 0.1) * kind(rng, samples) if kind else 1e-4 * rng.standard_normal(samples), False
            if clip:
                yield soundfile.read(clip)[0], True

    waveforms, flags = zip(*parts())
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(waveforms).clip(-1, 1), RATE)
    return np.repeat(flags, list(map(len, waveforms)))


def kept_shares(lines: list[str], is_speech: dict[str, np.ndarray]) -> dict[str, float]:
    kept = {path: np.zeros_like(flags) for path, flags in is_speech.items()}
    for row in map(json.loads, lines):
        kept[row["audio_filepath"]][round(row["offset"] * RATE) : round((row["offset"] + row["duration"]) * RATE)] = (
            True
        )
    found, truth = np.concatenate(list(kept.values())), np.concatenate(list(is_speech.values()))
    return {"speech_kept": float(found[truth].mean()), "rest_kept": float(found[~truth].mean())}


def find_speech(folder: Path, manifests: Path) -> dict[str, Any]:
    """Each is a whole command on one core, from its start."""
    corpus = read_manifest(str(manifests / "train.tsv"))
    clips, paths = list(map(corpus.path, range(len(corpus)))), [folder / f"audio/{n}.flac" for n in range(_RECORDINGS)]
    is_speech = {str(path): splice(clips[n::_RECORDINGS], path, n) for n, path in enumerate(paths)}
    ours = ["-m", "w2v_xla.cli.manifest", folder / "audio", "--out", folder, "--vad", "--valid-fraction", "0"]
    results, core = {}, {min(os.sched_getaffinity(0))}
    # silero-vad needs torch.jit.load, which the default environment's torch no longer has.
    commands = {"w2v_xla": [sys.executable, *ours], "silero-vad": [set_up_xla_python(), "-c", _OF_SILERO, *paths]}
    for name, command in commands.items():
        start = time.perf_counter()
        output = subprocess.check_output(command, cwd=ROOT, text=True, preexec_fn=lambda: os.sched_setaffinity(0, core))
        speed = sum(map(len, is_speech.values())) / RATE / (time.perf_counter() - start)
        lines = ((folder / "train.jsonl").read_text() if name == "w2v_xla" else output).splitlines()
        results[name] = kept_shares(lines, is_speech) | {"audio_seconds_per_second": speed}
    return results
