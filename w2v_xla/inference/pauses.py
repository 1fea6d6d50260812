"""Cuts a recording's emissions between words, as a search takes time that grows with the square of its length."""

from collections.abc import Iterable, Iterator

import numpy as np

from w2v_xla.config import Config
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.text import Alphabet

LONGEST_PIECE_SECONDS = 30


def at_pauses(pieces: Iterable[np.ndarray], alphabet: Alphabet, config: Config) -> Iterator[np.ndarray]:
    """Takes consecutive pieces [frames, symbols], and yields the same frames in pieces of up to 30 s."""
    longest = LONGEST_PIECE_SECONDS * config.data.sample_rate // config.head_hop
    held = np.zeros((0, 1 + len(alphabet.symbols)), np.float32)
    for piece in pieces:
        held = np.concatenate([held, piece])
        while len(held) > longest:
            cut = longest // 3 + _in_longest_pause(held[longest // 3 : longest].argmax(1), alphabet)
            yield held[:cut]
            held = held[cut:]
    yield held


def _in_longest_pause(outputs: np.ndarray, alphabet: Alphabet) -> int:
    """Returns a frame of outputs [frames] between two words, after their space, or failing that between two letters."""
    is_space = (outputs != BLANK) & ~alphabet.is_letter[outputs]
    letters = np.concatenate([[-1], np.flatnonzero(alphabet.is_letter[outputs]), [len(outputs)]])
    spaces_before = np.concatenate([[0], is_space.cumsum()])
    has_space = spaces_before[letters[1:]] > spaces_before[letters[:-1] + 1]
    gap = (np.diff(letters) + len(outputs) * has_space).argmax()
    after_space = np.flatnonzero(is_space[: letters[gap + 1]]).max(initial=-1) + 1
    return int(max((letters[gap] + 1 + letters[gap + 1]) // 2, after_space))
