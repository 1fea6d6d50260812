"""Spells a text in the sounds that a recogniser can tell apart, and keeps each line as it was written."""

import bisect
import functools
import itertools
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import regex

from w2v_xla.inference.transcripts import WORD
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import SPACE, TAG
from w2v_xla.objectives.ctc.text import Alphabet

# A line of more letters than this is placed by its sentences, and such a sentence by parts of a third as many.
_MOST_LETTERS = 300
_SILENT = regex.compile(r"(?:(?![%&@#§])[\p{P}\p{Z}\p{C}\p{Sk}\s|])+")
_MODIFIER = regex.compile(r"[\p{M}\p{Lm}]")
_ENDS_A_SENTENCE = regex.compile(r"\p{Sentence_Terminal}[\p{P}\s]*$")
_SYMBOL, _WHITESPACE = regex.compile(r"\S+"), regex.compile(r"\s+")


class Line(NamedTuple):
    number: int
    text: str
    speaker: str | None = None


def split_lines(text: str) -> list[Line]:
    """Return the lines that are not blank. Each run of whitespace becomes a tab if it has one, and else a space."""
    lines = (_WHITESPACE.sub(lambda run: "\t" if "\t" in run[0] else SPACE, x.strip()) for x in text.splitlines())
    return [Line(number, line) for number, line in enumerate(lines, start=1) if line]


class Passage(NamedTuple):
    """Holds a line, or a part of a long one. It is placed whole or not at all."""

    line: int
    text: str  # with the spaces that part it from the line's next passage
    words: list[tuple[str, int, int]]  # each with its first and stop label
    labels: range
    speaker: str | None


class Sounds:
    """Groups a head's outputs by sound. Case is not heard, and spaces and punctuation count as the blank."""

    def __init__(self, alphabet: Alphabet):
        self.alphabet, self.numbers = alphabet, dict[str, int]()
        self.of_output = [BLANK]
        for symbol in alphabet.symbols:
            is_silent = _SILENT.fullmatch(symbol) if alphabet.is_of_letters else symbol.isspace()
            self.of_output += [
                BLANK if is_silent else self.numbers.setdefault(self._key(symbol), len(self.numbers) + 1)
            ]
        self.wildcard = len(self.numbers) + 1  # for what is spoken, and what the head cannot write
        self._symbol = regex.compile(r"\L<digraphs>|.", digraphs=[key for key in self.numbers if len(key) > 1] or ["."])
        self.spell = functools.cache(self._spell)

    def _key(self, text: str) -> str:
        return self.alphabet.in_lower_case(text) if self.alphabet.is_of_letters else text

    def _spell(self, word: str) -> list[int | str]:
        """Returns a word's sounds, with the characters themselves where the head has none for them."""
        word = self._key(self.alphabet.normalised(word))
        if not self.alphabet.is_of_letters:
            return [self.numbers.get(word, word)]
        symbols = self._symbol.findall(word)
        plain = (
            x for each in symbols for x in ([each] if each in self.numbers else unicodedata.normalize("NFD", each))
        )
        sounds = (self.numbers.get(each, each) for each in plain)
        return [each for each in sounds if isinstance(each, int) or not (_SILENT.match(each) or _MODIFIER.match(each))]


class Spelling:
    def __init__(self, lines: list[Line], sounds: Sounds):
        self.lines, self.passages = lines, list[Passage]()
        self._words = dict[int, list[tuple[int, str, int, int]]]()  # By line: offset, text, first and stop label.
        self.wildcards = dict[int, list[str]]()  # By its place among the labels, what each stands for.
        self.sounds, self._labels = sounds, list[int]()
        for number, line, speaker in lines:
            if line:
                self.passages += self._passages(number, line.replace("\t", SPACE), speaker)
        self.labels = np.array(self._labels, int)

    def find_labels(self, line_number: int, start: int = 0, stop: int = sys.maxsize) -> range:
        """Return the indices of the labels of a line's characters from offset `start` to before `stop`."""
        words = self._words[line_number]

        def find_label(offset: int) -> int:
            word_start, word, first, last = words[max(0, bisect.bisect(words, (offset,)) - 1)]
            sounds = self.sounds.spell(word[: max(0, offset - word_start)])
            groups = itertools.groupby(sounds, lambda sound: isinstance(sound, str))
            return min(last, first + sum(1 if is_wildcard else len(list(group)) for is_wildcard, group in groups))

        return range(find_label(start), find_label(stop)) if words else range(0)

    def unwritable(self, passages: Iterable[Passage]) -> Counter[str]:
        """Counts the characters that are spoken, and that the head cannot write."""
        return Counter(each for x in passages for label in x.labels for each in self.wildcards.get(label, ()))

    def _passages(self, number: int, line: str, speaker: str | None) -> Iterator[Passage]:
        alphabet, first = self.sounds.alphabet, len(self._labels)
        spoken = TAG.sub(lambda tag: tag[0] if alphabet.normalised(tag[0]) else SPACE * len(tag[0]), line)
        starts, words = [], []
        for match in (WORD if alphabet.is_of_letters else _SYMBOL).finditer(spoken):
            if (span := self._add(match[0]))[0] < span[1]:
                starts.append(match.start())
                words.append((match[0], *span))
        self._words[number] = [(start, *word) for start, word in zip(starts, words)]
        if len(self._labels) - first <= _MOST_LETTERS:
            yield Passage(number, line, words, range(first, len(self._labels)), speaker)
            return
        starts = [0, *starts[1:], len(line)]
        ends = [n for n in range(1, len(words)) if _ENDS_A_SENTENCE.search(line[starts[n - 1] : starts[n]])]
        for start, stop in itertools.pairwise([0, *ends, len(words)]):
            letters = words[stop - 1][2] - words[start][1]
            parts = min(stop - start, 3 * letters // _MOST_LETTERS if letters > _MOST_LETTERS else 1)
            for a, b in itertools.pairwise(start + n * (stop - start) // parts for n in range(parts + 1)):
                labels = range(words[a][1], words[b - 1][2])
                yield Passage(number, line[starts[a] : starts[b]], words[a:b], labels, speaker)

    def _add(self, word: str) -> tuple[int, int]:
        first = len(self._labels)
        for is_unwritable, group in itertools.groupby(self.sounds.spell(word), lambda each: isinstance(each, str)):
            if is_unwritable:
                self.wildcards[len(self._labels)] = list(map(str, group))
                self._labels.append(self.sounds.wildcard)
            else:
                self._labels += map(int, group)
        return first, len(self._labels)
