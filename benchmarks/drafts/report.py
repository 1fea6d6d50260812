"""Runs the benchmarks of alignment, language models and confidence, and gives their table."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.drafts.alignment import alignment
from benchmarks.drafts.doubts import FIRST, planted_transcripts, word_confidence
from benchmarks.drafts.language_model import language_model


def drafts(folder: Path, speech: Path) -> dict[str, dict[str, float]]:
    return {
        "alignment": alignment(folder, speech),
        "language_model": language_model(folder, speech),
        "planted": planted_transcripts(folder, speech),
        "confidence": word_confidence(speech),
    }


def draft_rows(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "Result"
    if results := parts.get("drafts"):
        x, lm, planted, confidence = (results[key] for key in ("alignment", "language_model", "planted", "confidence"))
        share = x["placed_inside"] / x["spoken_lines"]
        yield "Spoken lines placed inside their clip", f"{x['placed_inside']} of {x['spoken_lines']}, {share:.1%}"
        yield "Unspoken lines placed", f"{x['unspoken_placed']} of {x['unspoken_lines']}"
        yield "Lines placed of another recording's text", str(x["wrong_text_lines"])
        yield "Aligning one hour and three, times real time", f"{x['speed_1h']:,.0f} and {x['speed_3h']:,.0f}"
        yield "Aligning three hours, peak memory", f"{x['peak_memory_bytes'] / 2**20:,.0f} MiB"
        yield "WER with the language model, and greedy", f"{lm['lm_wer']:.2%} and {lm['greedy_wer']:.2%}"
        yield (
            "Its search on clips and on 30 minutes, times real time",
            f"{lm['speed_clips']:,.0f} and {lm['speed_long']:,.0f}",
        )
        yield (
            f"Planted transcripts among the first {FIRST} of {planted['clips']}",
            f"{planted['found']} of {planted['planted']}",
        )
        yield "Words' confidence, area under the ROC curve", f"{confidence['area']:.3f}"
        yield (
            "Words' mean confidence, and the share that is right",
            f"{confidence['mean']:.2f} and {confidence['right']:.2f}",
        )
    if seeds := parts.get("self_training", {}).values():
        for title, key in {"CER of `ctc_small`": "first_cer", "After one round of self-training": "second_cer"}.items():
            rates = [100 * each[key] for each in seeds]
            yield title, f"{statistics.mean(rates):.1f}% ({', '.join(f'{rate:.1f}' for rate in rates)})"
