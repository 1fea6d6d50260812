"""Says of each passage why it is left out, if it is."""

import functools

import numpy as np

from w2v_xla.inference.alignment.decoys import share_of_a_decoys_cost
from w2v_xla.inference.alignment.hearing import Hearing
from w2v_xla.inference.alignment.search import Placement
from w2v_xla.inference.alignment.spelling import Passage, Spelling
from w2v_xla.inference.viterbi import OUTSIDE

_STRAY_LETTERS = 2  # A recogniser writes so many for a breath.
_SURE_LETTERS = 10  # A passage that earns less than the bonus of so many could fit other speech by chance.
_CLOSE_FIT, _MOST_SHARE = 0.8, 0.7  # of its letters' bonus, and of a decoy's cost
_WILDCARD_SECONDS, _CHARACTER_SECONDS = 1.0, 0.7


class Verdicts:
    def __init__(self, spelling: Spelling, hearing: Hearing, placement: Placement):
        self.spelling, self.hearing, self.path, self._scores = spelling, hearing, *placement
        frames = np.flatnonzero(self.path % 2 == 0)
        labels, firsts, counts = np.unique(self.path[frames] // 2, return_index=True, return_counts=True)
        self._first, self._stop = np.full((2, len(spelling.labels)), OUTSIDE)
        self._first[labels], self._stop[labels] = frames[firsts], frames[firsts + counts - 1] + 1
        self._placed, self._sounding = frames, np.union1d(frames, hearing.letter_frames)

    @functools.cached_property
    def causes(self) -> list[str | None]:
        return list(map(self._cause, self.spelling.passages))

    def is_placed(self, labels: range) -> bool:
        """Return whether `labels` is not empty, and all of them have frames."""
        return bool(labels) and bool((self._first[labels.start : labels.stop] != OUTSIDE).all())

    def count_greedy_letters(self, labels: range) -> int:
        """Return how many letters of the greedy output start and end in the frames of `labels`, which are placed."""
        (first, stop), greedy = self.span(labels), self.hearing.greedy
        starts = self.hearing.letters_between(first, stop)
        if len(starts) and stop < len(greedy) and (greedy[starts[-1] : stop] == greedy[stop]).all():
            return len(starts) - 1
        return len(starts)

    def count_recognized(self, labels: range) -> int:
        """Return how many of `labels` are the greedy output in one of their frames."""
        frames = (self.hearing.greedy[self._first[label] : self._stop[label]] for label in labels)
        return sum(self.spelling.labels[label] in outputs for label, outputs in zip(labels, frames))

    def span(self, labels: range) -> tuple[int, int]:
        """Returns the first and the stop frame of labels that are placed."""
        return self._first.item(labels[0]), self._stop.item(labels[-1])

    def has_other_speech(self, first: int, stop: int) -> bool:
        return self.path[self.hearing.letters_between(first, stop)].tolist().count(OUTSIDE) > _STRAY_LETTERS

    def room_around(self, labels: range) -> tuple[float, float]:
        """Returns the frames halfway to the letters on either side, or else the recording's ends."""
        first, stop = self.span(labels)
        before, after = _beside(self._sounding, first, stop)
        start = 0 if before is None else (before + first) / 2
        return start, self.hearing.frames if after is None else (stop + after) / 2

    def _cause(self, passage: Passage) -> str | None:
        labels = passage.labels
        wildcards = [label for label in labels if label in self.spelling.wildcards]
        if len(wildcards) == len(labels):
            return "it has nothing that the model can write"
        is_placed = self._first[labels.start : labels.stop] != OUTSIDE
        if not is_placed.all():
            return "only a part of it is found" if is_placed.any() else "it is not found"
        first, stop = self.span(labels)
        if self.has_other_speech(first, stop) or any(map(self._is_overlong, wildcards)):
            return "more is said there than it has"
        gain = len(labels) - len(wildcards) + self._scores[first:stop].sum()
        if gain < _SURE_LETTERS and (wildcards or not self._has_its_own_place(first, stop)):
            return "it is too short or too unlike the speech to be sure of"
        # Where noise makes the model unsure, any text costs less than it does elsewhere.
        is_close = gain > _CLOSE_FIT * (len(labels) - len(wildcards))
        if not is_close and share_of_a_decoys_cost(passage, first, stop, self.spelling, self.hearing) > _MOST_SHARE:
            return "a wrong text would fit there as well"
        return None

    def _is_overlong(self, wildcard: int) -> bool:
        seconds = (self._stop[wildcard] - self._first[wildcard]) / self.hearing.frames_a_second
        return seconds > _WILDCARD_SECONDS + _CHARACTER_SECONDS * len(self.spelling.wildcards[wildcard])

    def _has_its_own_place(self, first: int, stop: int) -> bool:
        """Says whether it is next to placed text on one side, and on the other next to that or to a pause."""
        before, after = _beside(self._placed, first, stop)
        has_other = self.has_other_speech(before or 0, first), self.has_other_speech(stop, after or len(self.path))
        pauses = self.hearing.is_pause[max(0, first - 2) : first].any(), self.hearing.is_pause[stop : stop + 2].any()
        return not all(has_other) and all(pause or not other for other, pause in zip(has_other, pauses))


def _beside(frames: np.ndarray, first: int, stop: int) -> tuple[int | None, int | None]:
    """Returns the end of the last of these sorted frames before a span, and the first after it."""
    before, after = np.searchsorted(frames, [first, stop])
    return frames.item(before - 1) + 1 if before else None, frames.item(after) if after < len(frames) else None
