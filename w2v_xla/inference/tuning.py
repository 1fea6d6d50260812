"""Tunes a language model's weights on validation clips, whose emissions are computed once."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jiwer
import numpy as np
from tqdm import tqdm

from w2v_xla.config import Config
from w2v_xla.config.files import parse_data_arguments
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.sources import open_mixture
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError
from w2v_xla.inference.decoding import chosen_outputs
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.pauses import at_pauses
from w2v_xla.inference.windows import UnreadableAudio, joined_emissions
from w2v_xla.lm.folder import UNTUNED, Weights
from w2v_xla.lm.ngrams import Ngrams
from w2v_xla.lm.search import LanguageModel
from w2v_xla.lm.sources import named_splits
from w2v_xla.lm.spelling import Spelling
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.ctc.text import Alphabet

log = logging.getLogger(__name__)

MOST_SECONDS = 3_600
_GRID = (
    (0.05, 0.1, 0.2, 0.35, 0.5, 0.8, 1.2, 2.0),
    (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5),
    (-8.0, -4.0, -2.0, -1.0, 0.0),
)
# A larger alpha makes each word dearer, which a larger beta makes up for, so those two also move together.
_MOVES = ((1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1))


class Tuning(NamedTuple):
    weights: Weights  # the best of those that were tried
    rate: str  # "wer" or "cer"
    greedy: float
    tuned: float
    clips: int
    units: int  # the references' words or characters


def open_tuning_clips(data: str | list[str], config: Config) -> Mixture:
    """Opens the validation clips that have a transcript. A corpus without splits is taken whole."""
    sources = parse_data_arguments(data)
    mixture = open_mixture(sources, "valid", config)
    for source, table in zip(sources, mixture.tables):
        if table.split != "valid" and (named := named_splits(source)) and "valid" not in named:
            raise W2vError(f"{source} is named as a {min(named)} split. Give --data validation clips, or their corpus.")
    objective = objective_of(config)
    mixture = mixture.without_named(objective.unscorable_clips(mixture))
    objective.check_validation(mixture)
    return mixture


def tune(model: PretrainedModel, mixture: Mixture, ngrams: Ngrams, spelling: Spelling, alphabet: Alphabet) -> Tuning:
    """Finds the weights with the fewest errors by `ctc.best_by`, or by the CER for a script without spaces."""
    is_unspaced = spelling.of_symbols and alphabet.is_of_letters  # A whole sentence would count as one word.
    clips, by_cer = _emissions(model, mixture, alphabet), alphabet.config.best_by == "cer" or is_unspaced
    references = [alphabet.normalised(clip.text, clip.language) for clip, _ in clips]
    if not (units := sum(len(each if by_cer and alphabet.is_of_letters else each.split()) for each in references)):
        raise W2vError(f"No clip of {', '.join(mixture.sources)} has both audio that can be read and words to tune on.")

    def rates(weights: Weights | None) -> tuple[float, float]:
        searcher = weights and LanguageModel(ngrams, spelling, alphabet, weights)
        heard = [alphabet.normalised(text_of(pieces, searcher, alphabet), clip.language) for clip, pieces in clips]
        wer = jiwer.wer(references, heard)
        cer = jiwer.cer(references, heard) if alphabet.is_of_letters else wer
        return (cer, wer) if by_cer else (wer, cer)

    weights, (tuned, _) = descend(rates)
    return Tuning(weights, "cer" if by_cer else "wer", rates(None)[0], tuned, len(clips), units)


def text_of(pieces: list[np.ndarray], searcher: LanguageModel | None, alphabet: Alphabet) -> str:
    """Returns the text of a recording's pieces [frames, symbols], which were cut at pauses."""
    outputs = np.concatenate([chosen_outputs(piece, alphabet, searcher) for piece in pieces])
    return alphabet.text(outputs)


def descend(rates: Callable[[Weights], tuple[float, float]]) -> tuple[Weights, tuple[float, float]]:
    """Walks over the grid from the untuned weights, to the best of those up to two steps away, until none is better."""
    best = UNTUNED
    tried = {best: rates(best)}
    with tqdm(desc="Tuning", unit=" weights", disable=None, leave=False) as progress:
        while True:
            here = [values.index(value) for values, value in zip(_GRID, best)]
            for places in (np.add(here, np.multiply(move, steps)) for steps in (1, -1, 2, -2) for move in _MOVES):
                near = Weights(*(values[np.clip(place, 0, len(values) - 1)] for values, place in zip(_GRID, places)))
                if near not in tried:
                    tried[near] = rates(near)
                    progress.update()
            # As for the best checkpoint, error rates of 100% or more are a tie.
            if best == (best := min(tried, key=lambda weights: (min(tried[weights][0], 1), tried[weights][1]))):
                return best, tried[best]


def _emissions(model: PretrainedModel, mixture: Mixture, alphabet: Alphabet) -> list[tuple[Clip, list[np.ndarray]]]:
    config, usable = model.config, np.flatnonzero(mixture.lengths)
    stride = math.ceil(mixture.lengths.sum() / config.data.sample_rate / MOST_SECONDS)
    if len(chosen := usable[:: max(1, stride)].tolist()) < len(usable):
        log.info(f"An hour is enough to tune on, so it takes {len(chosen):,} of the {len(usable):,} clips.")
    recordings, clips = model._run(model._clip(*mixture.locate(clip)) for clip in chosen), []
    for clip, windows in zip(tqdm(chosen, unit=" clips", disable=None, leave=False), recordings, strict=True):
        try:
            clips.append((mixture.row(clip), list(at_pauses(joined_emissions(windows, config), alphabet, config))))
        except UnreadableAudio as error:
            log.warning(f"Left out {error}")
    return clips
