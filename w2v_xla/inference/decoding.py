"""From a recogniser's emissions to its words, with their times and confidence, greedily or with a language model."""

import math
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from w2v_xla.config import Config
from w2v_xla.inference.confidence import log_confidences
from w2v_xla.inference.pauses import at_pauses
from w2v_xla.inference.transcripts import WORD, Transcript, Word, in_utterances
from w2v_xla.inference.viterbi import outputs_of, whole_path
from w2v_xla.lm.search import LanguageModel
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import UNSPACED
from w2v_xla.objectives.ctc.text import Alphabet, frames_needed, runs


def decode(emissions: Iterable[np.ndarray], alphabet: Alphabet, config: Config, lm: LanguageModel | None) -> Transcript:
    """Decodes a recording's consecutive pieces of log-probabilities [frames, symbols], and holds few of them."""
    pieces = at_pauses(emissions, alphabet, config)
    outputs, scores = map(np.concatenate, zip(*(_heard(piece, alphabet, config, lm) for piece in pieces)))
    text, hop, rate = alphabet.text(outputs), config.head_hop, config.data.sample_rate
    words = [
        Word(word, first * hop / rate, stop * hop / rate, round(math.exp(scores[first:stop].sum()), 4))
        for word, first, stop in _words(outputs, alphabet)
    ]
    return in_utterances(text, words, len(outputs) * hop / rate)


def _heard(
    piece: np.ndarray, alphabet: Alphabet, config: Config, lm: LanguageModel | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns outputs and log-confidences [frames]. The latter go by frame, as a piece may end inside a word."""
    outputs, scores = chosen_outputs(piece, alphabet, lm).astype(np.int32), np.zeros(len(piece), np.float32)
    spans = [(first, stop) for _, first, stop in _words(outputs, alphabet)]
    scores[[first for first, _ in spans]] = log_confidences(piece, outputs, spans, config)
    return outputs, scores


def chosen_outputs(piece: np.ndarray, alphabet: Alphabet, lm: LanguageModel | None) -> np.ndarray:
    """Returns an output for each frame of log-probabilities [frames, symbols]."""
    greedy = piece.argmax(1)
    if lm is None or not len(piece):
        return greedy
    labels, written = lm.search(piece), runs(greedy)[0]
    ends_in_a_space = len(written) and not alphabet.is_letter[written[-1]]
    if labels and ends_in_a_space and alphabet.is_letter[labels[-1]] and frames_needed(labels) < len(piece):
        labels = [*labels, written[-1]]  # Or its last word would run into the next piece's first.
    wanted = np.array(labels, int)
    if np.array_equal(wanted, written):
        return greedy
    return outputs_of(whole_path(piece - piece[:, [BLANK]], wanted), wanted)


def _words(outputs: np.ndarray, alphabet: Alphabet) -> Iterator[tuple[str, int, int]]:
    """Yields each word with its first and stop frame. In a script without spaces, each character is one."""
    for word, first, stop in alphabet.words(outputs):
        if not (alphabet.is_of_letters and UNSPACED.search(word)):
            yield word, first, stop
            continue
        labels, starts, stops = runs(outputs[first:stop])
        symbols = [alphabet.symbols[label - 1] for label in labels]
        run_of = np.repeat(np.arange(len(symbols)), list(map(len, symbols)))
        spans: list[tuple[str, int, int]] = []
        for match in WORD.finditer("".join(symbols)):
            text, start = match[0], first + starts.item(run_of[match.start()])
            if spans and start < spans[-1][2]:  # One symbol writes both characters.
                text, start = spans[-1][0] + text, spans.pop()[1]
            spans.append((text, start, first + stops.item(run_of[match.end() - 1])))
        yield from ((unicodedata.normalize("NFC", text), start, end) for text, start, end in spans)
