"""Gives each letter of a text its frames, where the recording says it, in time that grows with the two lengths."""

import itertools
from typing import NamedTuple

import numpy as np

from w2v_xla.inference.alignment.anchors import find_anchors
from w2v_xla.inference.alignment.decoys import cost_of_a_wrong_letter
from w2v_xla.inference.alignment.hearing import Hearing
from w2v_xla.inference.alignment.spelling import Spelling
from w2v_xla.inference.viterbi import OUTSIDE, best_path, outputs_of

# A placed letter earns this share of what a wrong text's letters lose, so only a text that fits better is placed.
_BONUS = 0.8
_LAST_BONUS = 0.99  # Later letters earn a little less, so that a refrain's first time is not passed over.
_BREAK_LETTERS = 5  # Leaving or entering a passage in its middle costs the bonus of so many.
_LETTERS_BETWEEN_ANCHORS = 300
# Between two anchors that are far apart, only this much is searched beside each.
_REACH_SECONDS, _REACH_LABELS = 70, 1_100
_BEYOND_SECONDS, _BEYOND_LABELS = 10, 100


class Placement(NamedTuple):
    path: np.ndarray  # [frames] states, as `best_path` gives them
    scores: np.ndarray  # [frames] what each loses on that path, in bonuses of a letter


def place(spelling: Spelling, hearing: Hearing) -> Placement:
    """Searches from where it stands to beyond the next anchor, and keeps the path up to that anchor's frame.

    So an anchor only says where to look, and a false one forces nothing.
    """
    labels, bonus = spelling.labels, _BONUS * cost_of_a_wrong_letter(spelling, hearing)
    breaks = np.full(len(labels) + 1, _BREAK_LETTERS * bonus)  # before each label
    breaks[[len(labels), *(passage.labels.start for passage in spelling.passages)]] = 0
    anchors = find_anchors(hearing.letters, labels, _LETTERS_BETWEEN_ANCHORS)
    points = [*((hearing.letter_frames.item(i), j) for i, j in anchors), *[(hearing.frames, len(labels))] * 2]
    placed = Placement(np.full(hearing.frames, OUTSIDE), np.zeros(hearing.frames))
    reach, beyond = (round(seconds * hearing.frames_a_second) for seconds in (_REACH_SECONDS, _BEYOND_SECONDS))
    first_frame, first, is_inside = 0, 0, False
    for (anchor_frame, anchor), (_, next_anchor) in itertools.pairwise(points):
        frames = _near(first_frame, anchor_frame, reach, min(anchor_frame + beyond, hearing.frames))
        searched = _near(first, anchor, _REACH_LABELS, min(max(first, next_anchor) + _BEYOND_LABELS, len(labels)))
        scores, columns = hearing.scores(frames, labels[searched])
        fading = np.linspace(1, _LAST_BONUS, len(searched))
        earned = bonus * np.append(0, fading * (labels[searched] != hearing.wildcard)).cumsum()
        enter, leave = -earned[:-1] - breaks[searched], earned[1:] - breaks[searched + 1]
        if is_inside:  # Not to go on from the last letter that was kept would break the passage.
            enter[0], scores[0, columns[0]] = 0, _BREAK_LETTERS * bonus
        path = best_path(scores, columns, enter, leave)
        scores[0] = scores[0].clip(max=0)
        kept = np.flatnonzero((path != OUTSIDE) & (frames < anchor_frame))
        placed.path[frames[kept]] = 2 * searched[path[kept] // 2] + path[kept] % 2
        placed.scores[frames[kept]] = scores[kept, outputs_of(path[kept], columns)] / bonus
        first_frame, is_inside = anchor_frame, placed.path[anchor_frame - 1] != OUTSIDE
        if len(letters := frames[kept[path[kept] % 2 == 0]]):
            first = placed.path.item(letters[-1]) // 2 + (not is_inside)
            first_frame = letters.item(-1) if is_inside else anchor_frame
            placed.path[first_frame + 1 : anchor_frame], placed.scores[first_frame + 1 : anchor_frame] = OUTSIDE, 0
    return placed


def _near(first: int, anchor: int, reach: int, stop: int) -> np.ndarray:
    """Returns the numbers from `first` to before `stop` that are within reach of it or of the anchor."""
    around = np.arange(max(first, anchor - reach), min(anchor + reach, stop))
    return np.union1d(np.arange(first, min(first + reach, stop)), around)
