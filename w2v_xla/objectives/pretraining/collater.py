"""Adds the negatives to what the encoder takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.data.collater import Collater, Row
from w2v_xla.objectives.pretraining.model import PretrainingBatch


class PretrainingCollater(Collater):
    def __call__(self, rows: Sequence[Row], samples: int) -> PretrainingBatch:
        audio = self.audio(rows, samples)
        masked_frames = self.masked_frames(rows, samples, fewest=2)  # A lone masked frame would have no negative.
        return PretrainingBatch(
            **audio,
            masked_frames=masked_frames,
            negative_counts=self._negative_counts(masked_frames.numpy(), rows, samples),
            channel_mask=self.channel_mask(rows),
            codebook_negatives=self._codebook_negatives(rows, masked_frames.shape[1]),
            kept_layers=self.kept_layers(rows),
        )

    def _negative_counts(self, masked_frames: np.ndarray, rows: Sequence[Row], samples: int) -> Tensor:
        """Counts the draws [rows, slots, candidates] among a row's slots, or its frames for negatives_from_everywhere.

        With cross_sample_negatives, the candidates of all rows stand side by side.
        """
        model = self.model
        slots = masked_frames.shape[1]
        targets = [frames[frames != EMPTY_SLOT] for frames in masked_frames]
        if model.negatives_from_everywhere:
            width, pools = model.frames(samples), [model.frames(len(row.waveform)) for row in rows]
        else:
            width, pools = slots, [len(frames) for frames in targets]
            targets = [np.arange(pool) for pool in pools]
        columns = len(rows) * width if model.cross_sample_negatives else width
        counts = np.zeros((len(rows), slots, columns), dtype=np.uint8 if model.distractors < 256 else np.int32)
        filled_columns = np.flatnonzero(np.arange(width) < np.array(pools)[:, None])
        for index, (own, row) in enumerate(zip(targets, rows)):
            indices = draw_others(own, pools[index], model.num_negatives, row.rng)
            if model.cross_sample_negatives:
                anywhere = draw_others(own + sum(pools[:index]), sum(pools), model.cross_sample_negatives, row.rng)
                indices = np.concatenate([indices + index * width, filled_columns[anywhere]], axis=1)
            counts[index, : len(own)] = count_draws(indices, columns)
        return torch.from_numpy(counts)

    def _codebook_negatives(self, rows: Sequence[Row], slots: int) -> Tensor | None:
        """Draws codes [rows, slots, codebook_negatives, latent_groups]."""
        model = self.model
        if not model.codebook_negatives:
            return None
        shape = (slots, model.codebook_negatives, model.latent_groups)
        codes = [row.rng.integers(model.latent_vars, size=shape, dtype=np.int32) for row in rows]
        return torch.from_numpy(np.stack(codes))


def draw_others(own: np.ndarray, pool: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws from range(pool) for each of `own` [n], never that value. Returns [n, count], or [n, 0] if none exist."""
    if pool < 2:
        return np.zeros((len(own), 0), dtype=np.int64)
    drawn = rng.integers(pool - 1, size=(len(own), count))
    return drawn + (drawn >= own[:, None])


def count_draws(indices: np.ndarray, candidates: int) -> np.ndarray:
    """Counts how often each candidate occurs in each row of indices [n, count]. Returns [n, candidates]."""
    rows = len(indices)
    flat = (indices + np.arange(rows)[:, None] * candidates).ravel()
    return np.bincount(flat, minlength=rows * candidates).reshape(rows, candidates)
