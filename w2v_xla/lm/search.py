"""Finds the best text for a recogniser's emissions, by a beam search with an n-gram model and an open vocabulary."""

import itertools
import logging

import numpy as np

from w2v_xla import storage
from w2v_xla.errors import W2vError
from w2v_xla.lm.folder import UNTUNED, Weights, read_folder
from w2v_xla.lm.ngrams import Ngrams, decoder, library, open_ngrams
from w2v_xla.lm.spelling import WORD_START, Spelling
from w2v_xla.lm.tracing import trace
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.text import Alphabet

log = logging.getLogger(__name__)

BEAM = 64
_LEAST_LOG_PROBABILITY = -5.0  # of a symbol that is tried in a frame


class LanguageModel:
    """Searches with these weights. Without any it decodes greedily."""

    def __init__(self, ngrams: Ngrams, spelling: Spelling, alphabet: Alphabet, weights: Weights | None):
        self.weights, self._spelling, self._is_of_letters = weights, spelling, alphabet.is_of_letters
        # Outputs that write the same token, as `A` and `a` may, share a column of the search.
        self._outputs: dict[str, list[int]] = {}
        for output, token in enumerate(spelling.tokens):
            self._outputs.setdefault(token, []).append(output)
        self._tokens = labels = list(self._outputs)
        hides_tokens = SPACE in labels if spelling.of_symbols else max(map(len, labels)) > 1
        self._has_one_spelling = len(labels) == len(spelling.tokens) and not hides_tokens
        if spelling.of_symbols:
            labels = ["", *(WORD_START + token.strip(SPACE) for token in labels[1:])]
        self._decoder = weights and decoder(ngrams, labels, spelling.words, *weights)

    def search(self, emissions: np.ndarray) -> list[int]:
        """Maps one piece's log-probabilities [frames, symbols] to the labels of its best text, which fit its frames.

        The time grows with the square of the length, so cut long audio at its pauses.
        """
        tokens, best = self._spelling.tokens, emissions.argmax(1).tolist()
        letters = [frame for frame, output in enumerate(best) if tokens[output].strip(SPACE)]
        if letters and self._decoder:
            scores = self._scores(emissions, letters[-1])
            text = self._decoder.decode(scores, beam_width=BEAM, token_min_logp=_LEAST_LOG_PROBABILITY)
            labels = self._labels(text, scores, emissions)
        else:
            labels = [output for output, _ in itertools.groupby(best) if output != BLANK]
        runs = [(is_space, list(run)) for is_space, run in itertools.groupby(labels, lambda at: tokens[at] == SPACE)]
        between = range(1, len(runs) - 1) if self._is_of_letters else ()
        return [at for n, (is_space, run) in enumerate(runs) for at in (run[: n in between] if is_space else run)]

    def _scores(self, emissions: np.ndarray, last_letter: int) -> np.ndarray:
        """Returns log-probabilities [frames, tokens]."""
        scores = emissions[:, [outputs[0] for outputs in self._outputs.values()]]
        for column, outputs in enumerate(self._outputs.values()):
            if len(outputs) > 1:
                column_scores: np.ndarray = np.logaddexp.reduce(emissions[:, outputs], axis=1)
                scores[:, column] = column_scores
        if SPACE in self._outputs:
            # After a last space the library would score one more word, an unknown one, and then the sentence's end.
            tail, space = scores[last_letter + 1 :], self._tokens.index(SPACE)
            blank_scores: np.ndarray = np.logaddexp(tail[:, BLANK], tail[:, space])
            tail[:, BLANK], tail[:, space] = blank_scores, -np.inf
        return scores

    def _labels(self, text: str, scores: np.ndarray, emissions: np.ndarray) -> list[int]:
        of_symbols = self._spelling.of_symbols
        if self._has_one_spelling:
            return [self._outputs[token][0] for token in (text.split() if of_symbols else text)]
        is_tried = scores >= scores.max(1, keepdims=True) + _LEAST_LOG_PROBABILITY - 1e-3
        path = trace(text, np.where(is_tried, scores, -np.inf), self._tokens, of_symbols)
        return [max(self._outputs[token], key=emissions[frame].item) for frame, token in path]


def open_language_model(path: str, alphabet: Alphabet) -> LanguageModel:
    """Opens a folder that w2v-lm wrote, with its weights, or an ARPA or KenLM file, with cautious ones."""
    library()
    weights: Weights | None = UNTUNED
    file, of_symbols = path, None
    if storage.is_folder(path):
        file, weights, of_symbols = read_folder(path, alphabet)
    elif not storage.is_file(path):
        raise W2vError(f"There is no {path}. Give a folder that w2v-lm wrote, or an ARPA or KenLM file.")
    with open_ngrams(file) as ngrams:
        model = LanguageModel(ngrams, Spelling(ngrams, alphabet, of_symbols), alphabet, weights)
    if weights is None:
        log.warning(f"{path} did not beat greedy decoding when it was tuned, so it is not used: decoding is greedy.")
    elif file == path:
        log.info(f"The weights of {path} are not tuned. w2v-lm tunes them, given it as TEXT and --data.")
    return model
