"""Removes what a text has for its readers and the recording does not say, and rejoins hyphenated words.

Patterns only propose candidates. Each is decided by a first alignment of the text as it was written.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import regex

from w2v_xla.inference.alignment.spelling import Line, Sounds
from w2v_xla.inference.alignment.verdicts import Verdicts
from w2v_xla.inference.transcripts import Utterance

_NUMBER = r"[(\[]?\p{Sc}?\p{N}+(?:[.:,\-\u2013]\p{N}+)*[)\].:%]*"
_NAME = r"\p{L}[\p{L}\p{M}\p{N}_.'\u2019#\-]*"
_PARENTHETICAL = r"\([^()]{1,80}\)|\{[^{}]{1,80}\}"
# A verse or line number, a timestamp, or a list item's letter.
_PREFIX = regex.compile(rf"(?:{_NUMBER}(?:\s+|(?=\p{{Lu}}))|(?P<letters>\(?[a-z]\)|[IVXLC]+[.)])\s+)(?=.*\p{{L}})")
_SPEAKER_LABEL = regex.compile(
    rf"[*>\p{{Pd}} ]*(?P<name>{_NAME}(?: {_NAME}){{0,3}}?(?: #?\p{{N}}+)?) ?"
    rf"(?:{_PARENTHETICAL}|\[[^\[\]]*\]|{_NUMBER})? ?"
    r"(?:(?P<colon>:\**(?:\s+|$|(?=\p{Lu}))|\uff1a\s*)|\t|(?<=\p{Lu})\.\s|(?<= )\p{Pd}\s)"
)
_INLINE = regex.compile(rf"\s?(?:{_PARENTHETICAL})(?!\p{{L}})|\s(?P<number>{_NUMBER})(?!\S)")
_TRAILING_HYPHEN = regex.compile(r"(?P<fragment>[\p{L}\p{M}]+)[\-\u2010\xad\xac\u2e17]$")
_CONTINUATION = regex.compile(r"(?P<fragment>\p{L}[\p{L}\p{M}]*)\S*\s*")
_COMPOUND = regex.compile(r"[\p{L}\p{M}]+[\-\u2010][\p{L}\p{M}]+")
_LEADING_SYMBOLS = regex.compile(r"[^\p{L}\p{M}]*")


class Span(NamedTuple):
    start: int  # offsets into a line's text
    stop: int


class CleanText(NamedTuple):
    lines: list[Line]
    unspoken: list[str]  # what was removed


def remove_markup(verdicts: Verdicts) -> CleanText:
    """Return the lines of `verdicts.spelling` as they are spoken, each with the speaker of the last label."""
    lines, unspoken, speaker = list[Line](), list[str](), None
    speaker_labels = _find_speaker_labels(verdicts)
    for line in verdicts.spelling.lines:
        spans = list(_find_unspoken_prefix(line, verdicts))
        if label := speaker_labels.get(line.number):
            speaker, spans = label["name"], [Span(0, label.end())]
        if verdicts.spelling.sounds.alphabet.is_of_letters:
            spans += _find_unspoken_inline(line, spans[-1].stop if spans else 0, verdicts)
        edges = [0, *itertools.chain.from_iterable(spans), len(line.text)]
        unspoken += (line.text[start:stop].strip() for start, stop in spans)
        text = "".join(line.text[start:stop] for start, stop in itertools.batched(edges, 2)).strip()
        lines.append(Line(line.number, text, speaker))
    return CleanText(_join_hyphenated_words(lines, verdicts), unspoken)


def find_numeral(utterance: Utterance, sounds: Sounds) -> str | None:
    """Return the first word that starts with a digit or a symbol that is spoken, and that the model cannot write."""
    for word in utterance.words if sounds.alphabet.is_of_letters else ():
        symbols = _LEADING_SYMBOLS.findall(word.word)[0]
        if any(isinstance(sound, str) for sound in sounds.spell(symbols)):
            return word.word
    return None


def _find_speaker_labels(verdicts: Verdicts) -> dict[int, regex.Match[str]]:
    """Return the labels by line number. All occurrences of a name are decided together."""
    occurrences = defaultdict[str, list[tuple[Line, regex.Match[str]]]](list)
    for line in verdicts.spelling.lines:
        prefix = _PREFIX.match(line.text)
        if match := _SPEAKER_LABEL.match(line.text, prefix.end() if prefix else 0):
            occurrences[match["name"]].append((line, match))
    labels: dict[int, regex.Match[str]] = {}
    is_dialogue = any(len(matches) > 1 for matches in occurrences.values())
    for name, matches in occurrences.items():
        if len(matches) == 1:  # It may be the start of a heading or of a sentence.
            line, match = matches[0]
            is_turn = match["colon"] and verdicts.is_placed(verdicts.spelling.find_labels(line.number)[-1:])
            if any(map(str.islower, name.split())) or not (is_dialogue or is_turn):
                continue
        spoken_count = sum(_is_recognized(line, Span(*match.span("name")), verdicts) for line, match in matches)
        if 2 * spoken_count <= len(matches):
            labels |= {line.number: match for line, match in matches}
    return labels


def _find_unspoken_prefix(line: Line, verdicts: Verdicts) -> Iterator[Span]:
    if match := _PREFIX.match(line.text):
        span = Span(*match.span())
        if not (_is_recognized if match["letters"] else _has_speech)(line, span, verdicts):
            yield span


def _find_unspoken_inline(line: Line, start: int, verdicts: Verdicts) -> Iterator[Span]:
    """Yield the numbers and parentheticals from the offset `start` on, such as footnote marks and stage directions."""
    for match in _INLINE.finditer(line.text, start):
        span = Span(*match.span())
        is_decidable = not match["number"] or verdicts.is_placed(verdicts.spelling.find_labels(line.number, *span))
        if is_decidable and not _has_speech(line, span, verdicts):
            yield span


def _is_recognized(line: Line, span: Span, verdicts: Verdicts) -> bool:
    """Return whether greedy decoding has most of the letters of `span` where they were aligned."""
    labels = verdicts.spelling.find_labels(line.number, *span)
    return 2 * verdicts.count_recognized(labels) > len(labels)


def _has_speech(line: Line, span: Span, verdicts: Verdicts) -> bool:
    """Return whether greedy decoding has letters, right or wrong, where `span` was aligned."""
    spelling = verdicts.spelling
    labels, line_labels = spelling.find_labels(line.number, *span), spelling.find_labels(line.number)
    if not verdicts.is_placed(labels):
        return False
    first, stop = labels.start, labels.stop
    while first > line_labels.start and first - 1 in spelling.wildcards:  # One wildcard may take its neighbor's speech.
        first -= 1
    while stop < line_labels.stop and stop in spelling.wildcards:
        stop += 1
    with_neighbors = range(first, stop) if verdicts.is_placed(range(first, stop)) else labels
    return 4 * verdicts.count_greedy_letters(with_neighbors) > len(labels)


def _join_hyphenated_words(lines: list[Line], verdicts: Verdicts) -> list[Line]:
    """Move the end of each word that is hyphenated at a line break to the line on which it starts."""
    compounds = {compound.lower() for line in lines for compound in _COMPOUND.findall(line.text)}
    indices = [index for index, line in enumerate(lines) if any(map(str.isalpha, line.text))]  # not page numbers
    for index, next_index in reversed(list(itertools.pairwise(indices))):
        line, next_line = lines[index], lines[next_index]
        head, tail = _TRAILING_HYPHEN.search(line.text), _CONTINUATION.match(next_line.text)
        if not head or not tail or line.speaker != next_line.speaker or _has_pause(line, next_line, verdicts):
            continue  # The speaker may have broken off.
        is_compound = f"{head['fragment']}-{tail['fragment']}".lower() in compounds or (
            tail["fragment"].istitle() and not head["fragment"].isupper()
        )
        start = line.text if is_compound else line.text[:-1]
        lines[index] = line._replace(text=start + tail[0].strip())
        lines[next_index] = next_line._replace(text=next_line.text[tail.end() :])
    return lines


def _has_pause(line: Line, next_line: Line, verdicts: Verdicts) -> bool:
    before, after = (verdicts.spelling.find_labels(x.number) for x in (line, next_line))
    if not verdicts.is_placed(before[-1:]) or not verdicts.is_placed(after[:1]):
        return False
    return bool(verdicts.hearing.is_pause[verdicts.span(before[-1:])[1] : verdicts.span(after[:1])[0]].any())
