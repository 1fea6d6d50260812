"""Holds what the model heard in a whole recording, in memory that does not grow with its alphabet."""

from collections.abc import Iterable

import numpy as np

from w2v_xla.config import Config
from w2v_xla.inference.alignment.spelling import Sounds
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.text import runs

_KEPT, _LEAST = 32, -30.0  # A frame keeps its likeliest sounds, and the others get this log-probability.
# A recogniser is too sure of its mistakes, so no frame counts against a text by more than this.
_MOST_COST = 6.0
_PAUSE_SECONDS = 0.3
_COST_OF_A_SECOND = 3.0  # of a pause within a passage, or a poor model's last word would stray into the next speech
# A wildcard takes all the speech beside it, up to a pause.
_WILDCARD_IN_SPEECH, _WILDCARD_IN_A_PAUSE = 0.01, -0.5


class Hearing:
    def __init__(self, emissions: Iterable[np.ndarray], sounds: Sounds, config: Config):
        """Takes consecutive pieces of log-probabilities [frames, symbols]."""
        self.wildcard, self.frames_a_second = sounds.wildcard, config.data.sample_rate / config.head_hop
        order = np.argsort(sounds.of_output, kind="stable")
        groups = np.flatnonzero(np.diff(np.sort(sounds.of_output), prepend=-1))
        numbers, values = [], []
        for piece in emissions:
            # Separate statements: mypy takes minutes to match NumPy's overloads in nested ufunc calls.
            probabilities: np.ndarray = np.exp(piece[:, order])
            probabilities = np.add.reduceat(probabilities, groups, axis=1)
            probabilities = probabilities + np.exp(_LEAST)
            by_sound = np.log(probabilities)
            likeliest = np.argsort(-by_sound, axis=1)[:, :_KEPT]
            numbers.append(likeliest.astype(np.min_scalar_type(self.wildcard)))
            values.append(np.take_along_axis(by_sound, likeliest, 1).astype(np.float16))
        self._numbers, self._values = np.concatenate(numbers), np.concatenate(values)
        self.frames, self.greedy = len(self._numbers), self._numbers[:, 0]
        self.letters, self.letter_frames, _ = runs(self.greedy)
        gaps = np.diff(self.letter_frames, prepend=0, append=self.frames)
        self.is_pause = np.repeat(gaps > _PAUSE_SECONDS * self.frames_a_second, gaps) & (self.greedy == BLANK)

    def letters_between(self, first: int, stop: int) -> np.ndarray:
        """Returns the frames, from `first` to before `stop`, at which greedy decoding starts a letter."""
        return self.letter_frames[slice(*np.searchsorted(self.letter_frames, [first, stop]))]

    def log_probabilities(self, frames: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns those [frames, sounds] of the blank and the labels' sounds alone, and each label's column there."""
        sounds, columns = np.unique(np.append(BLANK, labels), return_inverse=True)
        column_of = np.full(self.wildcard + 1, len(sounds))
        column_of[sounds] = np.arange(len(sounds))
        found = np.full((len(frames), len(sounds) + 1), _LEAST, np.float32)
        np.put_along_axis(found, column_of[self._numbers[frames]], self._values[frames], 1)
        return found[:, :-1], columns[1:]

    def scores(self, frames: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the same, as what each sound loses against its frame's likeliest."""
        found, columns = self.log_probabilities(frames, labels)
        scores = np.maximum(found - self._values[frames, :1], -_MOST_COST)
        scores[:, BLANK] -= _COST_OF_A_SECOND / self.frames_a_second * self.is_pause[frames]
        if self.wildcard in labels:
            scores[:, -1] = np.where(self.is_pause[frames], _WILDCARD_IN_A_PAUSE, _WILDCARD_IN_SPEECH)
        return scores, columns
