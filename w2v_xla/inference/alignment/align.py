"""Aligns a text: spells it, hears the recording, places the letters, and keeps the passages that are sure."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from w2v_xla.config import Config
from w2v_xla.errors import W2vError, first_few
from w2v_xla.inference.alignment.hearing import Hearing
from w2v_xla.inference.alignment.markup import remove_markup
from w2v_xla.inference.alignment.search import place
from w2v_xla.inference.alignment.spelling import Passage, Sounds, Spelling, split_lines
from w2v_xla.inference.alignment.verdicts import Verdicts
from w2v_xla.inference.confidence import log_confidences
from w2v_xla.inference.transcripts import LONGEST_SECONDS, MARGIN_SECONDS, Transcript, Utterance, Word, divided
from w2v_xla.inference.viterbi import OUTSIDE, outputs_of
from w2v_xla.objectives.ctc.text import Alphabet, spelt

_LONGEST_LINE_SECONDS = 20  # It trains with every preset.
_LEAST_SHARE = 0.2  # of the text or else of the speech, for the two to belong together


class WrongText(W2vError):
    pass


class LeftOut(NamedTuple):
    line: int
    text: str
    cause: str


@dataclass(frozen=True)
class Alignment(Transcript):
    left_out: tuple[LeftOut, ...] = ()
    unwritable: tuple[str, ...] = ()  # the utterances' characters that are spoken, and that the model lacks
    unspoken: tuple[str, ...] = ()  # the speaker labels, numbers and parentheticals that were removed from the text


def spell(text: str, alphabet: Alphabet, name: str) -> Spelling:
    """Refuses a text that cannot be aligned, before the model has to hear anything."""
    spelling = Spelling(split_lines(text), Sounds(alphabet))
    if not len(spelling.labels):
        raise WrongText(f"{name}: it has no words to align.")
    if (unwritable := spelling.unwritable(spelling.passages)).total() > len(spelling.labels) - len(spelling.wildcards):
        unknown = spelt(symbol for symbol, _ in unwritable.most_common())
        raise WrongText(f"{name}: the model cannot write most of it: {unknown}. Use a model that knows this script.")
    return spelling


def align(emissions: Iterable[np.ndarray], spelling: Spelling, config: Config, name: str) -> Alignment:
    """Takes a recording's consecutive pieces of log-probabilities [frames, symbols]. Messages call the text `name`."""
    hearing = Hearing(emissions, spelling.sounds, config)
    if not len(hearing.letters):
        raise WrongText(f"{name}: the model hears no speech in its recording.")
    verdicts = Verdicts(spelling, hearing, place(spelling, hearing))
    lines, unspoken = remove_markup(verdicts)
    if lines != spelling.lines:
        if not len((spelling := Spelling(lines, spelling.sounds)).labels):
            raise WrongText(f"{name}: it has no spoken words to align, only {first_few(unspoken)}.")
        verdicts = Verdicts(spelling, hearing, place(spelling, hearing))
    placed = [passage for passage, cause in zip(spelling.passages, verdicts.causes) if not cause]
    of_text = sum(len(passage.labels) for passage in placed) / len(spelling.labels)
    of_speech = sum(len(hearing.letters_between(*verdicts.span(x.labels))) for x in placed) / len(hearing.letters)
    if max(of_text, of_speech) < _LEAST_SHARE:
        raise WrongText(
            f"{name}: only {of_text:.0%} of it is found in the recording, as {of_speech:.0%} of its speech. "
            "Is it the text of another recording? If not, align with a model that knows this language better."
        )
    utterances = [part for run in _runs(placed, verdicts) for part in _clips(run, verdicts, config)]
    left_out = (LeftOut(x.line, x.text.strip(), cause) for x, cause in zip(spelling.passages, verdicts.causes) if cause)
    return Alignment(
        "\n".join(each.text for each in utterances),
        tuple(word for each in utterances for word in each.words),
        tuple(utterances),
        tuple(left_out),
        tuple(spelling.unwritable(placed)),
        tuple(unspoken),
    )


def _runs(placed: list[Passage], verdicts: Verdicts) -> Iterator[list[Passage]]:
    """Groups the passages of a line that follow each other, in the text and in the recording."""
    run = placed[:1]
    for passage in placed[1:]:
        last = run[-1]
        follows = (passage.line, passage.labels.start) == (last.line, last.labels.stop)
        if follows and not verdicts.has_other_speech(verdicts.span(last.labels)[1], verdicts.span(passage.labels)[0]):
            run.append(passage)
        else:
            yield run
            run = [passage]
    yield run


def _clips(run: list[Passage], verdicts: Verdicts, config: Config) -> list[Utterance]:
    rate, words = verdicts.hearing.frames_a_second, [word for each in run for word in _words(each, verdicts, config)]
    before, after = verdicts.room_around(range(run[0].labels.start, run[-1].labels.stop))
    start, end = max(before / rate, words[0].start - MARGIN_SECONDS), min(after / rate, words[-1].end + MARGIN_SECONDS)
    text = "".join(each.text for each in run).strip()
    whole = Utterance(text, round(start, 6), round(end, 6), tuple(words), run[0].speaker)
    return [whole] if end - start <= _LONGEST_LINE_SECONDS else divided(whole, LONGEST_SECONDS)


def _words(passage: Passage, verdicts: Verdicts, config: Config) -> Iterator[Word]:
    """A word with a wildcard has no confidence, as the model cannot vouch for it."""
    hearing, (first, stop), own = verdicts.hearing, verdicts.span(passage.labels), passage.labels
    labels = verdicts.spelling.labels[own.start : own.stop]
    emissions, columns = hearing.log_probabilities(np.arange(first, stop), labels)
    path = verdicts.path[first:stop]
    outputs = outputs_of(np.where(path == OUTSIDE, OUTSIDE, path - 2 * own.start), columns)
    spans = [verdicts.span(range(start, end)) for _, start, end in passage.words]
    scores = log_confidences(emissions, outputs, [(start - first, end - first) for start, end in spans], config)
    for (word, *_), span, score in zip(passage.words, spans, scores):
        start, end = (frame * config.head_hop / config.data.sample_rate for frame in span)
        yield Word(word, start, end, round(math.exp(score), 4))
