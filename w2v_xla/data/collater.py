"""Builds one micro-batch from waveforms: padding, masks and every other random choice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_xla.batch import EMPTY_SLOT, Batch
from w2v_xla.config import Config
from w2v_xla.data.masking import SpanMasker, thin_to_fewest
from w2v_xla.data.table import NO_COLUMNS, Columns


class Row(NamedTuple):
    waveform: np.ndarray
    rng: np.random.Generator  # its own, so that what is drawn for it does not depend on the other rows
    text: str | None = None
    language: str | None = None
    columns: Columns = NO_COLUMNS  # its clip's, with the source; empty if the run leaves them in their files
    start: int = 0  # the crop's first sample in its clip


class Collater:
    """Makes what the encoder takes. An objective's collater adds what its head needs.

    The order of the draws is part of every stored run.
    """

    def __init__(self, config: Config, training: bool = True):
        self.model, self.training = config.model, training
        # In validation, a clip's masks must not depend on the others in its batch.
        self.thins = training and config.masking.require_same_masks
        self.time_masker = SpanMasker.over_time(config.masking)
        self.channel_masker = SpanMasker.over_channels(config.masking)

    def __call__(self, rows: Sequence[Row], samples: int) -> Batch:
        """Returns a micro-batch whose shapes depend on `samples` and the number of rows alone."""
        return Batch(
            **self.audio(rows, samples),
            masked_frames=self.masked_frames(rows, samples),
            channel_mask=self.channel_mask(rows),
            kept_layers=self.kept_layers(rows),
        )

    def empty(self, rows: int, samples: int) -> Batch:
        """Returns a batch of the right shapes with no clip in it, for tracing."""
        return self([Row(np.zeros(0), np.random.default_rng(0))] * rows, samples)

    def audio(self, rows: Sequence[Row], samples: int) -> dict[str, Tensor]:
        """Returns a batch's `waveforms` [B, S], `lengths` [B] and `noise_keys` [B]."""
        padded = np.zeros((len(rows), samples), dtype=np.float32)
        for place, row in zip(padded, rows):
            place[: len(row.waveform)] = row.waveform
        return {
            "waveforms": torch.from_numpy(padded),
            "lengths": torch.tensor([len(row.waveform) for row in rows], dtype=torch.int32),
            "noise_keys": torch.tensor([row.rng.integers(-(2**31), 2**31) for row in rows], dtype=torch.int32),
        }

    def masked_frames(self, rows: Sequence[Row], samples: int, fewest: int = 1) -> Tensor:
        """Returns each row's masked frames, in slots [B, M]. A row that draws under `fewest` frames gets none."""
        frames = self.model.frames
        chosen = [np.flatnonzero(self.time_masker.draw(frames(len(row.waveform)), row.rng)) for row in rows]
        if self.thins:
            chosen = thin_to_fewest(chosen, [row.rng for row in rows])
        slots = np.full((len(rows), self.time_masker.most_masked(frames(samples))), EMPTY_SLOT, dtype=np.int32)
        for place, masked in zip(slots, chosen):
            if len(masked) >= fewest:
                place[: len(masked)] = masked
        return torch.from_numpy(slots)

    def channel_mask(self, rows: Sequence[Row]) -> Tensor | None:
        """Returns each row's masked channels [B, encoder_embed_dim], or None if no channel is ever masked."""
        if not self.channel_masker.prob:
            return None
        masks = [self.channel_masker.draw(self.model.encoder_embed_dim, row.rng) for row in rows]
        return torch.from_numpy(np.stack(masks))

    def kept_layers(self, rows: Sequence[Row]) -> Tensor:
        """Draws the kept layers [1, layers]. Call it last, so that the first row's masks are like any other's."""
        return torch.from_numpy(rows[0].rng.random((1, self.model.encoder_layers)) >= self.model.encoder_layerdrop)
