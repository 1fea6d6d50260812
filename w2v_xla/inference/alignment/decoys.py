"""Measures how well a wrong text would fit, which is far better where a model is unsure than where it is sure."""

from collections.abc import Iterable

import numpy as np

from w2v_xla.inference.alignment.hearing import Hearing
from w2v_xla.inference.alignment.spelling import Passage, Spelling
from w2v_xla.inference.viterbi import OUTSIDE, outputs_of, whole_path

_TRIALS, _LETTERS, _SECONDS = 25, 50, 8
_LEAST_WORDS = 8  # Fewer would still fit in reverse order, so they are read backwards.


def cost_of_a_wrong_letter(spelling: Spelling, hearing: Hearing) -> float:
    """Returns the median over stretches of the whole recording."""
    letters, costs = _decoy(spelling, spelling.passages), []
    letters = letters[letters != hearing.wildcard]
    span = min(hearing.frames, round(_SECONDS * hearing.frames_a_second))
    count = max(1, min(_LETTERS, len(letters), span // 3))
    for share in np.linspace(0, 1, _TRIALS):
        middle = hearing.letter_frames[round(share * (len(hearing.letter_frames) - 1))]
        frames = np.arange(span) + np.clip(middle - span // 2, 0, hearing.frames - span)
        costs.append(_cost(letters[round(share * (len(letters) - count)) :][:count], frames, hearing) / count)
    return max(0.01, float(np.median(costs)))


def share_of_a_decoys_cost(passage: Passage, first: int, stop: int, spelling: Spelling, hearing: Hearing) -> float:
    """Returns what a passage loses in these frames, over what its decoy does."""
    frames, own = np.arange(first, stop), spelling.labels[passage.labels.start : passage.labels.stop]
    return _cost(own, frames, hearing) / max(0.01, _cost(_decoy(spelling, [passage]), frames, hearing))


def _decoy(spelling: Spelling, passages: Iterable[Passage]) -> np.ndarray:
    """Returns the labels of the passages' words in reverse order: a text of the same language, which is not spoken."""
    words = [spelling.labels[first:stop] for passage in passages for _, first, stop in passage.words]
    return np.concatenate(words[::-1]) if len(words) >= _LEAST_WORDS else np.concatenate(words)[::-1]


def _cost(labels: np.ndarray, frames: np.ndarray, hearing: Hearing) -> float:
    scores, columns = hearing.scores(frames, labels)
    inside = np.flatnonzero((path := whole_path(scores, columns)) != OUTSIDE)
    return -float(scores[inside, outputs_of(path[inside], columns)].sum()) if len(inside) else np.inf
