"""Aligns an hour of clips to a text that lacks some lines and has others that were never spoken."""

import time
import tracemalloc
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.drafts.clips import training_clips, validation_clips
from benchmarks.transcribing import RELEASED
from w2v_xla import load_model
from w2v_xla.inference.alignment.align import WrongText, align, spell

_RATE, _ODD_SHARE = 16_000, 1 / 20


def alignment(folder: Path, speech: Path) -> dict[str, float]:
    """The aligner's settings were chosen on every fourth training clip, which this leaves out."""
    rng, training = np.random.default_rng(0), training_clips(speech)
    clips = [*(row for n, row in enumerate(training) if n % 4 > 1), *validation_clips(speech)]
    spans = _join([row["audio_filepath"] for row in clips], folder / "hour.wav", rng)
    odd = round(_ODD_SHARE * len(clips))
    missing = set(rng.choice(len(clips), odd, replace=False).tolist())
    spoken = {row["text"]: span for n, (row, span) in enumerate(zip(clips, spans)) if n not in missing}
    others = [row["text"] for row in training[1::4]]
    lines, unspoken = list(spoken), rng.choice(others, odd, replace=False).tolist()
    for line in unspoken:
        lines.insert(rng.integers(len(lines) + 1), line)

    model = load_model(RELEASED, precision="auto")
    emissions = list(model._emissions(model._file(folder / "hour.wav")))

    def aligned(text: list[str], times: int = 1):
        return align(emissions * times, spell("\n".join(text * times), model._alphabet, "text"), model.config, "text")

    found = aligned(lines)
    inside = [x for x in found.utterances if x.text in spoken and _is_inside(x.words, spoken[x.text])]
    left_out = {each.line for each in found.left_out}
    results = {"minutes": spans[-1][1] / 60, "spoken_lines": len(spoken), "placed_inside": len(inside)}
    results |= {"unspoken_lines": odd, "unspoken_placed": sum(lines.index(x) + 1 not in left_out for x in unspoken)}
    try:
        results["wrong_text_lines"] = len(aligned(others).utterances)
    except WrongText:
        results["wrong_text_lines"] = 0
    for times in (1, 3):
        began = time.perf_counter()
        results[f"clips_{times}h"] = len(aligned(lines, times).utterances)
        results[f"speed_{times}h"] = times * spans[-1][1] / (time.perf_counter() - began)
    tracemalloc.start()
    aligned(lines, 3)
    results["peak_memory_bytes"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return results


def _join(paths: list[str], joined: Path, rng: np.random.Generator) -> list[tuple[float, float]]:
    """Writes the clips with 0.1 to 1.5 s of faint noise between them, and returns the seconds of each."""
    spans = []
    with soundfile.SoundFile(joined, "w", _RATE, 1) as file:
        for path in paths:
            file.write(1e-3 * rng.standard_normal(int(rng.uniform(0.1, 1.5) * _RATE)))
            start = file.frames
            file.write(soundfile.read(path)[0])
            spans.append((start / _RATE, file.frames / _RATE))
    return spans


def _is_inside(words, span: tuple[float, float]) -> bool:
    return span[0] <= words[0].start and words[-1].end <= span[1]
