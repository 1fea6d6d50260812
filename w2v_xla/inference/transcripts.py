"""Transcripts: words with their times, in utterances that are cut at pauses."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import regex

from w2v_xla.objectives.ctc.normaliser import UNSPACED

# CTC marks a letter in a frame or two, so the sound of a word goes on for a little beyond its letters.
MARGIN_SECONDS = 0.2
PAUSE_SECONDS, LONGEST_SECONDS = 0.8, 15
_PUNCTUATION_SECONDS = 0.3  # A comma is as good a place to cut as a pause of this length.

WORD = regex.compile(rf"(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern})\S)+")
_ENDS_IN_PUNCTUATION = regex.compile(r"\p{P}\s*$")


@dataclass(frozen=True, slots=True)
class Word:
    word: str  # or one character of a script without spaces
    start: float  # in seconds: the start of its first letter's first frame
    end: float  # and the end of its last letter's last
    confidence: float = field(compare=False)  # from 0 to 1; its last digits differ between devices


@dataclass(frozen=True)
class Utterance:
    text: str
    start: float  # in seconds, with a margin around its words
    end: float
    words: tuple[Word, ...]
    speaker: str | None = None  # from a speaker label in an aligned text

    @property
    def confidence(self) -> float:
        """Returns the mean of its words' confidence, which estimates the share of them that is right."""
        return round(statistics.fmean(word.confidence for word in self.words), 4)

    def later_by(self, seconds: float) -> "Utterance":
        words = (replace(x, start=round(x.start + seconds, 6), end=round(x.end + seconds, 6)) for x in self.words)
        return replace(self, start=round(self.start + seconds, 6), end=round(self.end + seconds, 6), words=tuple(words))


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    utterances: tuple[Utterance, ...] = ()


def in_utterances(text: str, words: Sequence[Word], seconds: float) -> Transcript:
    """Cuts the text of a recording of so many `seconds` at each pause, and where it would be too long to train on."""
    if not words:
        return Transcript(text, ())
    start, end = max(0, words[0].start - MARGIN_SECONDS), min(seconds, words[-1].end + MARGIN_SECONDS)
    whole = Utterance(text, round(start, 6), round(end, 6), tuple(words))
    pauses = [n for n in range(1, len(words)) if words[n].start - words[n - 1].end >= PAUSE_SECONDS]
    parts = (part for each in _cut(whole, pauses) for part in divided(each, LONGEST_SECONDS))
    return Transcript(text, whole.words, tuple(parts))


def divided(utterance: Utterance, seconds: float, fits: Callable[[str], bool] = lambda text: True) -> list[Utterance]:
    """Cuts an utterance at its best pauses, into parts that last at most `seconds` and whose text `fits`."""
    words, starts, text = utterance.words, _starts(utterance), utterance.text

    def is_short(first: int, stop: int) -> bool:
        lasts = words[stop - 1].end - words[first].start + 2 * MARGIN_SECONDS
        return lasts <= seconds and fits(text[starts[first] : starts[stop]].strip())

    def merit(cut: int) -> float:
        has_punctuation = bool(_ENDS_IN_PUNCTUATION.search(text[starts[cut - 1] : starts[cut]]))
        return words[cut].start - words[cut - 1].end + _PUNCTUATION_SECONDS * has_punctuation

    cuts = [0]
    while True:
        first, stop = cuts[-1], cuts[-1] + 1
        while stop < len(words) and is_short(first, stop + 1):
            stop += 1
        if stop == len(words):
            return list(_cut(utterance, cuts[1:]))
        third = (stop - first) // 3  # Neither this part nor the last is to be a scrap.
        cuts.append(max(range(min(stop, len(words) - third), first + third, -1), key=merit))


def _starts(utterance: Utterance) -> list[int]:
    """Returns where each word starts in the text, and then the text's end. The first takes what is before it."""
    starts, end = [], 0
    for word in utterance.words:
        starts.append(utterance.text.index(word.word, end))
        end = starts[-1] + len(word.word)
    return [0, *starts[1:], len(utterance.text)]


def _cut(utterance: Utterance, cuts: Sequence[int]) -> Iterator[Utterance]:
    """Yields the parts, which begin with the words of these numbers."""
    words, starts = utterance.words, _starts(utterance)
    for first, stop in itertools.pairwise([0, *cuts, len(words)]):
        start, end = utterance.start, utterance.end
        if first:
            start = max(words[first].start - MARGIN_SECONDS, (words[first - 1].end + words[first].start) / 2)
        if stop < len(words):
            end = min(words[stop - 1].end + MARGIN_SECONDS, (words[stop - 1].end + words[stop].start) / 2)
        text = utterance.text[starts[first] : starts[stop]].strip()
        yield Utterance(text, round(start, 6), round(end, 6), words[first:stop], utterance.speaker)
