"""Translates between text and the head's outputs."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from w2v_xla.errors import first_few
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import SPACE, lower_case, normalised
from w2v_xla.objectives.ctc.settings import CtcConfig


def frames_needed(labels: Sequence[object]) -> int:
    """Counts a frame for each label, and one for the blank between two that are the same."""
    return len(labels) + sum(first == second for first, second in itertools.pairwise(labels))


def runs(outputs: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the labels that outputs [frames] write, each one's first frame, and the frame after its last."""
    outputs = np.asarray(outputs, dtype=np.int32)
    changes = np.flatnonzero(np.diff(outputs, prepend=-1, append=-1))
    written = np.flatnonzero(outputs[changes[:-1]] != BLANK)
    return outputs[changes[written]], changes[written], changes[written + 1]


def named(symbol: str) -> str:
    """Spells a symbol for a message, as letters of two scripts can look the same."""
    return f"{symbol!r} (U+{ord(symbol):04X})" if len(symbol) == 1 else repr(symbol)


def spelt(symbols: Iterable[str]) -> str:
    return first_few(list(map(named, symbols)), 10)


class Alphabet:
    def __init__(self, config: CtcConfig):
        self.config, self.symbols, self.is_of_letters = config, config.symbols, config.labels == "letters"
        self.outputs = {symbol: output for output, symbol in enumerate(self.symbols, start=1)}
        if config.lowers and config.text_rules > 2:  # A head that writes capitals is scored as its text is.
            self.outputs = {
                self.in_lower_case(symbol): output for symbol, output in self.outputs.items()
            } | self.outputs
        digraphs = sorted((symbol for symbol in self.outputs if len(symbol) > 1), key=len, reverse=True)
        self._letter = re.compile("|".join([*map(re.escape, digraphs if config.text_rules > 2 else ()), "."]))
        self._by_decomposition = {unicodedata.normalize("NFD", symbol): symbol for symbol in self.outputs}
        longest_first = sorted(self._by_decomposition, key=len, reverse=True)
        self._decomposed_symbol = re.compile("|".join([*map(re.escape, longest_first), "."]))
        self._symbols = np.array(self.symbols, dtype=object)
        self.is_letter = np.array([False, *(not symbol.isspace() for symbol in self.symbols)])  # of each output

    def in_lower_case(self, symbol: str) -> str:
        return lower_case(symbol, "tr" if "\u0130" in self.symbols else self.config.language)

    def normalised(self, text: str | None, language: str | None = None) -> str:
        return normalised(text, self.config, language)

    def split(self, text: str) -> list[str]:
        """Splits normalised text into its symbols. The alphabet's digraphs stay whole."""
        symbols = self._letter.findall(text) if self.is_of_letters else text.split()
        if self.config.alphabet is None or all(map(self.outputs.__contains__, symbols)):
            return symbols
        return [part for symbol in symbols for part in self._find_equivalent_symbols(symbol)]

    def _find_equivalent_symbols(self, symbol: str) -> list[str]:
        """Return the alphabet's symbols that write `symbol` in another Unicode form, or else `[symbol]`."""
        if symbol in self.outputs:
            return [symbol]
        decomposed = unicodedata.normalize("NFD", symbol)
        parts = self._decomposed_symbol.findall(decomposed) if self.is_of_letters else [decomposed]
        is_in_vocabulary = all(part in self._by_decomposition for part in parts)
        return [self._by_decomposition[part] for part in parts] if is_in_vocabulary else [symbol]

    def spelling(self, text: str | None, language: str | None = None) -> list[str]:
        """Returns the symbols that the head is to write for a transcript.

        The last word ends in a space too, as in fairseq. Otherwise the head must tell the end of a clip from the end
        of a word, and learns to drop spaces.
        """
        text = self.normalised(text, language)
        return self.split(text + SPACE) if text else []

    def labels(self, text: str | None, language: str | None = None) -> list[int]:
        """Returns the outputs that spell a text. An unknown symbol, which only validation can have, is left out."""
        return [self.outputs[symbol] for symbol in self.spelling(text, language) if symbol in self.outputs]

    def text(self, outputs: ArrayLike) -> str:
        """Decodes the likeliest outputs [frames] into their words, with a space between each two."""
        return SPACE.join(word for word, *_ in self.words(outputs))

    def words(self, outputs: ArrayLike) -> list[tuple[str, int, int]]:
        """Decodes the likeliest outputs [frames] into each word, its first frame, and the frame after its last.

        Where the labels are not letters, each is a word.
        """
        labels, starts, ends = runs(outputs)
        symbols, is_letter = self._symbols[labels - 1].tolist(), self.is_letter[labels]
        if self.is_of_letters:
            firsts, stops = np.flatnonzero(np.diff(is_letter, prepend=False, append=False)).reshape(-1, 2).T
        else:
            firsts, stops = np.flatnonzero(is_letter), np.flatnonzero(is_letter) + 1
        words = ("".join(symbols[first:stop]) for first, stop in zip(firsts.tolist(), stops.tolist()))
        composed = (unicodedata.normalize("NFC", word) for word in words)
        return list(zip(composed, starts[firsts].tolist(), ends[stops - 1].tolist()))
