"""Scores a recogniser as validation does, but from its emissions: for a language model, and to doubt transcripts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from w2v_xla.config import Config
from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import Clip
from w2v_xla.inference.confidence import log_probability
from w2v_xla.inference.decoding import chosen_outputs
from w2v_xla.inference.pauses import at_pauses
from w2v_xla.inference.windows import join_emissions
from w2v_xla.lm.search import open_language_model
from w2v_xla.objectives.base import ClipScore, Prediction
from w2v_xla.objectives.ctc.model import Outputs
from w2v_xla.objectives.ctc.objective import Ctc
from w2v_xla.objectives.ctc.scoring import in_frames, score_clip
from w2v_xla.objectives.ctc.text import frames_needed, runs

_WORST = 10.0  # nats that a frame or a letter can count against a transcript
_MOST_CELLS = 20_000_000  # frames by letters; a longer clip's loss would take gigabytes
_PRIOR_LETTERS = 20  # A clip of one word is not to head the list for a single mishearing.


class Review(Ctc):
    def __init__(self, config: Config, lm: str | None):
        super().__init__(config)
        self.lm = open_language_model(lm, self.alphabet) if lm else None

    def predictions(self, outputs: Outputs) -> tuple[Tensor, ...]:
        return (outputs.logits.float().log_softmax(2),)

    def score_clip(self, clip: Clip, predictions: Sequence[Prediction]) -> ClipScore:
        config, alphabet = self.config, self.alphabet
        windows = in_frames(predictions, config)
        pieces = list(at_pauses(map(np.nan_to_num, join_emissions(windows)), alphabet, config))
        outputs = np.concatenate([chosen_outputs(piece, alphabet, self.lm) for piece in pieces])
        sums, example = score_clip(clip, predictions, outputs, alphabet, config)
        return ClipScore(sums, {**example, "doubt": round(self._doubt(clip, np.concatenate(pieces), sums), 4)})

    def _doubt(self, clip: Clip, emissions: np.ndarray, sums: Mapping[str, int]) -> float:
        """Returns how much less likely the transcript is than what greedy decoding hears, in nats a letter."""
        labels, heard = self.alphabet.labels(clip.text, clip.language), runs(emissions.argmax(1))[0]
        letters = len(self.alphabet.spelling(clip.text, clip.language))
        if frames_needed(labels) > len(emissions) or not len(emissions):
            return _WORST
        if len(emissions) * max(letters, len(heard)) > _MOST_CELLS:
            lost = _WORST * sums["character_errors"]
        else:
            floored = np.maximum(emissions, -_WORST)
            lost = log_probability(floored, heard) - log_probability(floored, labels) + _WORST * (letters - len(labels))
        return max(0.0, lost) / (max(letters, len(heard)) + _PRIOR_LETTERS)


def ranked_rows(mixture: Mixture, scores: Mapping[int, ClipScore], config: Config) -> list[dict[str, Any]]:
    """Returns a manifest's row for each clip, with what was heard and its errors. The most doubtful comes first."""
    rows, rate = [], config.data.sample_rate
    for number, (sums, example) in scores.items():
        table, place = mixture.locate(number)
        clip, (path, channel) = table[place], split_channel(table.path(place))
        row = {"audio_filepath": path, "offset": max(0, clip.offset) / rate, "duration": clip.length / rate}
        row |= {"text": clip.text, "lang": clip.language, "channel_selector": channel, **clip.columns}
        row |= {"corpus": mixture.names[mixture.corpus_ids[number]], "reference": example["reference"]}
        row |= {"heard": example["transcript"], "doubt": example["doubt"], "reference_words": sums["words"]}
        row |= {key: sums[key] for key in ("word_errors", "characters", "character_errors")}
        rows.append({key: value for key, value in row.items() if value is not None})
    return sorted(rows, key=lambda row: -row["doubt"])
