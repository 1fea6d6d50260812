"""Joins the outputs of a clip's overlapping windows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from w2v_xla.objectives.ctc.model import BLANK

# From two windows' outputs for the frames that they share to the number of those that the earlier one keeps.
Seam = Callable[[np.ndarray, np.ndarray], int]


def join_windows(windows: Iterable[tuple[int, np.ndarray]], seam: Seam) -> Iterator[np.ndarray]:
    """Takes each window's first frame and its outputs [frames, ...], and yields consecutive pieces [frames, ...]."""
    held: np.ndarray | None = None
    done = 0
    for first, outputs in windows:
        if held is not None:
            outputs, first = outputs[max(0, done - first) :], max(done, first)
            shared = held[first - done :][: len(outputs)]
            kept = seam(shared, outputs[: len(shared)])
            yield held[: first - done + kept]
            outputs, first = outputs[kept:], first + kept
        held, done = outputs, first
    if held is not None:
        yield held


def halfway(earlier: np.ndarray, later: np.ndarray) -> int:
    """Returns the seam that leaves both windows the same context."""
    return len(earlier) // 2


def in_shared_silence(earlier: np.ndarray, later: np.ndarray) -> int:
    """Returns the middle of the longest run of blanks that the likeliest outputs [frames] of both windows have.

    Two windows may place a letter a frame apart, so a seam beside one could double it or lose it.
    """
    margin = len(earlier) // 4  # Each window is least sure near its edge.
    is_blank = ((earlier == BLANK) & (later == BLANK))[margin : len(earlier) - margin]
    spoken = np.concatenate([[-1], np.flatnonzero(~is_blank), [len(is_blank)]])
    longest = np.diff(spoken).argmax()
    return margin + int(spoken[longest] + spoken[longest + 1] + 1) // 2
