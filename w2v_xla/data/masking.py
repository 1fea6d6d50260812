"""Draws masked spans for one clip at a time, with the distributions of fairseq's compute_mask_indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from w2v_xla.config import MaskingConfig


@dataclass(frozen=True)
class SpanMasker:
    prob: float
    length: int
    selection: str
    other: float  # the shortest span for "uniform", the standard deviation for "normal"
    no_overlap: bool
    min_space: int
    min_spans: int

    @classmethod
    def over_time(cls, c: MaskingConfig) -> "SpanMasker":
        return cls(c.mask_prob, c.mask_length, c.mask_selection, c.mask_other, c.no_mask_overlap, c.mask_min_space, 2)

    @classmethod
    def over_channels(cls, c: MaskingConfig) -> "SpanMasker":
        spans = (c.mask_channel_prob, c.mask_channel_length, c.mask_channel_selection, c.mask_channel_other)
        return cls(*spans, c.no_mask_channel_overlap, c.mask_channel_min_space, 0)

    def most_masked(self, size: int) -> int:
        """Returns a bound on what `draw` masks. Random span lengths have none short of everything."""
        spans = max(self.min_spans, math.ceil(self.prob * size / self.length))
        return min(size, spans * self.length) if self.selection == "static" else size

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Returns a boolean mask [size]."""
        mask = np.zeros(size, dtype=bool)
        spans = max(self.min_spans, int(self.prob * size / self.length + rng.random()))
        if self.prob == 0 or spans == 0 or size == 0:
            return mask
        lengths = self._span_lengths(spans, rng)
        if not lengths.any():
            lengths[0] = min(self.length, size - 1)
        placed = self._place_apart(lengths, size, rng) if self.no_overlap else self._place_freely(lengths, size, rng)
        for start, length in placed:
            mask[start : start + length] = True
        return mask

    def _span_lengths(self, spans: int, rng: np.random.Generator) -> np.ndarray:
        if self.selection == "uniform":
            return rng.integers(int(self.other), 2 * self.length + 1, spans)
        if self.selection == "normal":
            return np.maximum(1, rng.normal(self.length, self.other, spans).round()).astype(int)
        if self.selection == "poisson":
            return rng.poisson(self.length, spans)
        return np.full(spans, self.length)

    def _place_freely(self, lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        room = size - int(lengths.min())
        if room <= len(lengths):
            room = min(size, len(lengths) + 1)
        starts = rng.choice(room, min(room, len(lengths)), replace=False)
        return list(zip(starts.tolist(), lengths.tolist()))

    def _place_apart(self, lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Places the longest span first, each in a gap chosen by its width, with min_space free on both sides."""
        gaps, placed = [(0, size)], []
        for length in sorted(lengths[lengths > 0].tolist(), reverse=True):
            widths = np.array([stop - start if stop - start >= length else 0 for start, stop in gaps])
            if not widths.any():
                continue
            first, stop = gaps.pop(rng.choice(len(gaps), p=widths / widths.sum()))
            start = int(rng.integers(first, stop - length + 1))
            placed.append((start, length))
            gaps += [(first, start - self.min_space), (start + length + self.min_space, stop)]
        return placed


def thin_to_fewest(rows: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]) -> list[np.ndarray]:
    """Unmasks random frames until each row has as many as the row with the fewest. Empty rows do not count."""
    fewest = min((len(frames) for frames in rows if len(frames)), default=0)
    return [np.sort(rng.permutation(frames)[:fewest]) for frames, rng in zip(rows, rngs)]
