"""Draws each clip's masks, and lists the frames that they leave to the student."""

from collections.abc import Sequence

import numpy as np
import torch

from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.config import Config
from w2v_xla.data.collater import Collater, Row
from w2v_xla.objectives.data2vec.model import Data2VecBatch, settings_of


class Data2VecCollater(Collater):
    def __init__(self, config: Config, training: bool = True):
        super().__init__(config, training)
        self.masks, self.masking = settings_of(config).masks, config.masking

    def __call__(self, rows: Sequence[Row], samples: int) -> Data2VecBatch:
        audio = self.audio(rows, samples)
        slots = np.full((len(rows), self.masks, self._seen(self.model.frames(samples))), EMPTY_SLOT, dtype=np.int32)
        for copies, row in zip(slots, rows):
            frames = self.model.frames(len(row.waveform))
            for copy in copies if frames else ():
                copy[: self._seen(frames)] = draw_seen(frames, self._seen(frames), self.masking.mask_length, row.rng)
        return Data2VecBatch(
            **audio,
            seen_frames=torch.from_numpy(slots),
            masked_frames=torch.zeros(len(rows), 0, dtype=torch.int32),  # No frame gets the mask embedding.
            channel_mask=self.channel_mask(rows),
            kept_layers=self.kept_layers(rows),
        )

    def _seen(self, frames: int) -> int:
        """Returns how many of a clip's frames the student sees. It never falls as they grow, so the slots suffice."""
        return max(1, min(frames - 1, round(frames * (1 - self.masking.mask_prob))))


def draw_seen(frames: int, count: int, span: int, rng: np.random.Generator) -> np.ndarray:
    """Masks random spans until `count` frames are left, and returns those in order. The last span is cut short.

    Spans may overlap, and may reach past either end, so that the ends are masked as often as the middle.
    """
    turn_of_span = rng.permutation(frames + span - 1)
    first_masked_in = np.lib.stride_tricks.sliding_window_view(turn_of_span, span).min(1)
    return np.sort(np.argsort(first_masked_in, kind="stable")[frames - count :])
