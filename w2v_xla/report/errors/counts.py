"""Counts over scored clips: rates by group, an interval for the WER, and confusions."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jiwer
import numpy as np
import regex

Row = dict[str, Any]

_RESAMPLES, _LEAST_SPEAKERS = 2_000, 10
# Accents, the tone marks of Thai and Lao, and the tone letters and raised digits that follow a syllable.
_MARK = r"[\p{Script=Inherited}\u0e48-\u0e4b\u0ec8-\u0ecb\u02e5-\u02e9\u00b9\u00b2\u00b3\u2074-\u2079]"
_LETTER_AND_MARKS = regex.compile(rf"(.)({_MARK}*)")


class Interval(NamedTuple):
    low: float
    high: float
    drawn: str  # what was resampled


class Confusions(NamedTuple):
    """Counts pairs of what was said and what was heard, the right ones too. An empty text is nothing."""

    letters: Counter[tuple[str, str]]
    marks: Counter[tuple[str, str]]  # on letters that are right


def grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[str(row.get(key, ""))].append(row)
    return groups


def rate(rows: Sequence[Row], errors: str, units: str) -> float | None:
    total = sum(row[units] for row in rows)
    return sum(row[errors] for row in rows) / total if total else None


def wer_interval(rows: Sequence[Row]) -> Interval | None:
    """Returns the bootstrap's 95% interval. One speaker's errors go together, so it draws speakers if it has enough."""
    speakers = grouped(rows, "speaker")
    by_speaker = len(speakers) >= _LEAST_SPEAKERS and "" not in speakers
    groups = speakers.values() if by_speaker else ([row] for row in rows)
    counts = np.array([[sum(row[key] for row in own) for key in ("word_errors", "reference_words")] for own in groups])
    if len(counts) < 2 or not counts[:, 1].any():
        return None
    rng = np.random.default_rng(0)
    errors, words = np.transpose(
        [counts[rng.integers(len(counts), size=len(counts))].sum(0) for _ in range(_RESAMPLES)]
    )
    low, high = np.quantile(errors[words > 0] / words[words > 0], [0.025, 0.975]).tolist()
    return Interval(low, high, f"{len(counts):,} {'speakers' if by_speaker else 'clips'}")


def differences(reference: Sequence[str], heard: Sequence[str]) -> Iterator[tuple[range, range]]:
    """Yields the places in the two of each run that is the same, replaced, missed or added."""
    ours, theirs = (" ".join(token.encode(errors="replace").hex() for token in tokens) for tokens in (reference, heard))
    for chunk in jiwer.process_words(ours, theirs).alignments[0]:
        yield range(chunk.ref_start_idx, chunk.ref_end_idx), range(chunk.hyp_start_idx, chunk.hyp_end_idx)


def confusions(rows: Sequence[Row], of_letters: bool) -> Confusions:
    """Aligns the letters without their marks, so that a wrong tone is not a wrong letter."""

    def split(text: str) -> list[tuple[str, str]]:
        if not of_letters:
            return [(symbol, "") for symbol in text.split()]
        return _LETTER_AND_MARKS.findall(unicodedata.normalize("NFD", text))

    found, nothing = Confusions(Counter(), Counter()), ("", "")
    for row in rows:
        said, heard = split(row["reference"]), split(row["heard"])
        for ours, theirs in differences([letter for letter, _ in said], [letter for letter, _ in heard]):
            for step in range(max(len(ours), len(theirs))):
                first, second = said[ours[step]] if ours else nothing, heard[theirs[step]] if theirs else nothing
                found.letters[first[0], second[0]] += 1
                found.marks[first[1], second[1]] += first[0] == second[0] != " "
    return found
