"""Finds the best CTC path of a text through frames, where the path may leave the text and enter it further on."""

import numpy as np

from w2v_xla.objectives.ctc.model import BLANK

OUTSIDE = -1


def best_path(scores: np.ndarray, labels: np.ndarray, enter: np.ndarray, leave: np.ndarray) -> np.ndarray:
    """Returns each frame's state: 2n for label n, 2n + 1 for the blank after it, or OUTSIDE.

    A frame in the text earns its `scores` [frames, symbols], and one outside earns nothing. The path earns `enter`
    [labels] for each label at which it comes in, and `leave` [labels] for each after which it goes out.
    """
    frames, count = len(scores), len(labels)
    # Row t holds the best totals after t frames, and column n + 1 those of label n. Outside is after that label.
    letter, blank = (np.full((frames + 1, count + 1), -np.inf, np.float32) for _ in range(2))
    outside = np.zeros((frames + 1, count + 1), np.float32)
    letter[1:, 1:] = scores[:, labels]
    repeats = np.where(np.diff(labels, prepend=-1), 0, -np.inf).astype(np.float32)
    enter, leave = enter.astype(np.float32), leave.astype(np.float32)
    for t, silence in enumerate(scores[:, BLANK].tolist()):
        best = np.maximum(letter[t, 1:], blank[t, :-1])
        np.maximum(best, letter[t, :-1] + repeats, out=best)
        np.maximum(best, outside[t, :-1] + enter, out=best)
        before_blank = np.maximum(blank[t], letter[t])
        np.add(before_blank, silence, out=blank[t + 1])
        now = letter[t + 1, 1:]
        now += best
        exit_scores = now + leave
        exit_scores = np.maximum.accumulate(exit_scores)
        np.maximum(outside[t, 1:], exit_scores, out=outside[t + 1, 1:])

    path, t, n = np.full(frames, OUTSIDE), frames, count
    while (total := outside[t, n]) > 0:
        n = int((outside[t, : n + 1] == total).argmax())
        t, is_blank = int((outside[: t + 1, n] == total).argmax()), False
        while True:
            t -= 1
            path[t] = 2 * (n - 1) + is_blank
            if is_blank:
                is_blank = blank.item(t, n) >= letter.item(t, n)
                continue
            stay, after_blank = letter.item(t, n), blank.item(t, n - 1)
            after_letter = letter.item(t, n - 1) + repeats.item(n - 1)
            if outside[t, n - 1] + enter[n - 1] > max(stay, after_blank, after_letter):
                n -= 1
                break
            if max(after_blank, after_letter) > stay:
                n, is_blank = n - 1, after_blank >= after_letter
    return path


def whole_path(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the states of the best path through all the labels, with no frame outside but at the two ends."""
    enter, leave = np.full((2, len(labels)), -np.inf)
    enter[:1], leave[-1:] = 0, 1 - float(scores.min(1, initial=0).sum())  # More than any path can lose.
    return best_path(scores, labels, enter, leave)


def outputs_of(path: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the output of each of a path's frames."""
    return np.where(path % 2, BLANK, np.append(labels, BLANK)[path // 2])
