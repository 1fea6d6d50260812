"""Traces the search's text back to the tokens that wrote it.

The library gives only the text, which does not tell `ch` from `c` and `h`, or where spaces were passed over.
"""

import functools
from typing import Any

import numpy as np

from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import SPACE


def trace(text: str, scores: np.ndarray, tokens: list[str], of_symbols: bool) -> list[tuple[int, str]]:
    """Returns each token's first frame and the token, on the text's likeliest path through [frames, tokens]."""
    text, end = f"{SPACE}{text}{SPACE}", SPACE * of_symbols
    columns, longest = {token + end: column for column, token in enumerate(tokens) if token}, max(map(len, tokens))

    @functools.cache
    def steps(place: int) -> dict[int, int]:
        """Maps the columns that may come at this place of the text to the place after them."""
        ahead = (text[place:stop] for stop in range(place + 1, place + longest + 2))
        found = {BLANK: place} | {columns[each]: place + len(each) for each in ahead if each in columns}
        return found | ({columns[SPACE + end]: place} if SPACE + end in columns and text[place - 1] == SPACE else {})

    # A state is a place and the last frame's column. It has a score, and a chain of its tokens from the last.
    states: dict[tuple[int, int], tuple[float, Any]] = {(1, BLANK): (0.0, None)}
    for frame, row in enumerate(scores):
        before, states = states, {}
        for (place, last), (score, chain) in before.items():
            for column, after in (steps(place) | {last: place}).items():
                total = score + row.item(column)
                if total > states.get((after, column), (-np.inf,))[0]:
                    states[after, column] = total, chain if column in (BLANK, last) else (frame, column, chain)
    _, chain = max((state for (place, _), state in states.items() if place >= len(text) - 1), key=lambda each: each[0])
    path = []
    while chain:
        frame, column, chain = chain
        path.append((frame, tokens[column]))
    return path[::-1]
