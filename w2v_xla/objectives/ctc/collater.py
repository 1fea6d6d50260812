"""Adds the labels to what the encoder takes."""

from collections.abc import Sequence

import numpy as np
import torch

from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.config import Config
from w2v_xla.data.collater import Collater, Row
from w2v_xla.objectives.ctc.model import BLANK, CtcBatch
from w2v_xla.objectives.ctc.text import Alphabet


class CtcCollater(Collater):
    def __init__(self, config: Config, training: bool = True):
        super().__init__(config, training)
        self.alphabet = Alphabet(config.ctc)

    def __call__(self, rows: Sequence[Row], samples: int) -> CtcBatch:
        # One more label than there are frames cannot be aligned, so cutting a longer text to that changes nothing.
        labels = np.full((len(rows), self.model.frames(samples) + 1), BLANK, dtype=np.int32)
        no_loss = [BLANK + 1] * labels.shape[1]  # For a window of a long clip, whose words are not known.
        texts = [
            no_loss if row.text is None and len(row.waveform) else self.alphabet.labels(row.text, row.language)
            for row in rows
        ]
        texts = [text[: labels.shape[1]] for text in texts]
        for place, text in zip(labels, texts):
            place[: len(text)] = text
        unmasked = torch.full((len(rows), 1), EMPTY_SLOT, dtype=torch.int32)
        return CtcBatch(
            **self.audio(rows, samples),
            masked_frames=self.masked_frames(rows, samples) if self.training else unmasked,
            channel_mask=self.channel_mask(rows) if self.training else None,
            kept_layers=self.kept_layers(rows),
            labels=torch.from_numpy(labels),
            label_lengths=torch.tensor(list(map(len, texts)), dtype=torch.int32),
        )
