"""Chooses the few lengths that batches come in, and sorts clips into them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from w2v_xla.config import Config
from w2v_xla.config.limits import MAX_CLIPS_IN_AN_UPDATE
from w2v_xla.data.mixture import Mixture
from w2v_xla.errors import W2vError

_MAX_CANDIDATES = 1_024


@dataclass
class Bucket:
    samples: int
    rows: int  # in one micro-batch
    clips: np.ndarray  # indices into the mixture, a corpus after another
    draw_ends: np.ndarray  # cumulative count of the crops that a pass over its corpus takes from each clip
    corpus_draws: np.ndarray  # their sum for each corpus
    corpus_samples: np.ndarray  # that they hold, without padding
    repeats: np.ndarray  # how often a pass over the mixture goes over each corpus

    @property
    def draws(self) -> float:
        return float(self.corpus_draws @ self.repeats)

    @property
    def audio_samples(self) -> float:
        return float(self.corpus_samples @ self.repeats)

    @property
    def padding_fraction(self) -> float:
        return 1 - self.audio_samples / (self.draws * self.samples)

    def clips_of(self, corpora: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Returns the clip of each draw. `draws` count from 0 in each corpus."""
        firsts = self.corpus_draws.cumsum() - self.corpus_draws
        return self.clips[np.searchsorted(self.draw_ends, firsts[corpora] + draws, side="right")]


class Pieces(NamedTuple):
    """Describes clips that are cut into parts which each fit a row."""

    clips: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    places: np.ndarray  # of each one's clip in its corpus


class Windows(NamedTuple):
    """Gives the size of pieces that overlap, in samples."""

    length: int
    stride: int


class _Rows(NamedTuple):
    clips: np.ndarray
    lengths: np.ndarray
    draws: np.ndarray
    corpora: np.ndarray


def make_buckets(mixture: Mixture, config: Config, num_buckets: int) -> list[Bucket]:
    """Returns the buckets that all corpora share. A pass draws a recording once for each data.max_samples in it."""
    data, clips = config.data, usable_clips(mixture, config)
    lengths, corpora = mixture.lengths[clips], mixture.corpus_ids[clips]
    draws = np.maximum(lengths // data.max_samples, 1)
    np.minimum(lengths, data.max_samples, out=lengths)
    shares = mixture.shares(data, config.shortest_clip)
    repeats = _repeats(shares, np.bincount(corpora, lengths * draws, len(shares)))
    buckets = _sort_by_length(_Rows(clips, lengths, draws, corpora), repeats, config, num_buckets, data.fit)
    repeats = _repeats(shares, np.sum([bucket.corpus_samples for bucket in buckets], axis=0))  # After any cropping.
    return [replace(bucket, repeats=repeats) for bucket in buckets]


def _repeats(shares: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Returns the repeats that give each corpus its share of a pass, which is as long as one over them all."""
    return shares * samples.sum() / np.maximum(samples, 1)


def cover_whole_clips(
    mixture: Mixture, config: Config, num_buckets: int, windows: Windows | None = None
) -> tuple[Pieces, list[Bucket]]:
    """Returns validation's pieces and buckets. A clip too long for a row comes in equal parts, or in `windows`.

    The buckets are padded, and their `clips` index the pieces.
    """
    clips = usable_clips(mixture, config)
    lengths = mixture.lengths[clips]
    longest = max(min(config.data.max_samples, _device_samples(config)), config.model.shortest_clip)
    counts = -(-lengths // longest)
    if windows:
        counts = np.where(counts > 1, 1 - (windows.length - lengths) // windows.stride, 1)
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    whole, parts = np.repeat(lengths, counts), np.repeat(counts, counts)
    starts, ends = places * whole // parts, (places + 1) * whole // parts
    if windows:
        starts = places * windows.stride
        ends = np.where(places == parts - 1, whole, starts + windows.length)
    clips, indices = np.repeat(clips, counts), np.arange(len(starts))
    pieces = Pieces(clips, starts, ends - starts, _places_in_corpus(mixture)[clips])
    rows = _Rows(indices, pieces.lengths, np.ones_like(indices), mixture.corpus_ids[clips])
    return pieces, _sort_by_length(rows, np.ones(len(mixture.names)), config, num_buckets, "pad")


def _places_in_corpus(mixture: Mixture) -> np.ndarray:
    sizes, ranks = np.bincount(mixture.corpus_ids), np.argsort(np.argsort(mixture.corpus_ids, kind="stable"))
    return ranks - (sizes.cumsum() - sizes)[mixture.corpus_ids]


def usable_clips(mixture: Mixture, config: Config) -> np.ndarray:
    """Returns the clips that are long enough, one corpus after another."""
    shortest = config.shortest_clip
    for table in mixture.tables:
        if (longest := table.lengths.max()) < shortest:
            raise W2vError(
                f"{table.source}: every clip is under the minimum of {shortest:,} samples "
                f"({shortest / config.data.sample_rate:g} s); the longest has {longest:,}. Lower data.min_samples."
            )
    clips = np.flatnonzero(mixture.lengths >= shortest)
    return clips[np.argsort(mixture.corpus_ids[clips], kind="stable")] if len(mixture.names) > 1 else clips


def _sort_by_length(rows: _Rows, repeats: np.ndarray, config: Config, num_buckets: int, fit: str) -> list[Bucket]:
    data, lengths = config.data, rows.lengths
    # Lengths less than a frame apart make the same shapes inside the model, so they form one candidate.
    cell = lengths // max(config.model.hop, -(-data.max_samples // _MAX_CANDIDATES))
    weights = np.bincount(cell, repeats[rows.corpora] * rows.draws)
    extreme = np.full(len(weights), 0 if fit == "pad" else data.max_samples)
    (np.maximum if fit == "pad" else np.minimum).at(extreme, cell, lengths)
    del cell
    candidates, weights = extreme[weights > 0], weights[weights > 0]
    if fit == "pad":
        sizes = best_ceilings(candidates, weights, num_buckets)
        membership = np.searchsorted(sizes, lengths)
    else:
        sizes = -best_ceilings(-candidates[::-1], weights[::-1], num_buckets)[::-1]
        membership = np.searchsorted(sizes, lengths, side="right") - 1

    buckets = []
    for index, samples in enumerate(sizes.tolist()):
        members = membership == index
        clips, listed, draws, corpora = (column[members] for column in rows)
        totals = (np.bincount(corpora, each, len(repeats)) for each in (draws, np.minimum(listed, samples) * draws))
        corpus_draws, corpus_samples = (total.astype(np.int64) for total in totals)
        buckets.append(
            Bucket(samples, rows_for(samples, config), clips, draws.cumsum(), corpus_draws, corpus_samples, repeats)
        )
    return buckets


def _device_samples(config: Config) -> int:
    return int((config.train.device_batch_seconds or config.train.batch_seconds) * config.data.sample_rate + 0.5)


def rows_for(samples: int, config: Config) -> int:
    seconds = config.train.device_batch_seconds or config.train.batch_seconds
    # A size that the user did not set grows to one clip, so that every clip up to data.max_samples fits.
    rows = max(_device_samples(config) // samples, int(config.recipe_notes.derives_micro_batch))
    if rows * config.train.batch_seconds / seconds > MAX_CLIPS_IN_AN_UPDATE:
        raise W2vError(
            f"An update would hold more than {MAX_CLIPS_IN_AN_UPDATE:,} clips of {samples:,} samples, the limit. "
            "Lower train.batch_seconds, or raise data.min_samples."
        )
    if rows == 0:
        raise W2vError(
            f"A micro-batch of {seconds:g} s cannot hold one clip of {samples / config.data.sample_rate:g} s. "
            "Raise train.device_batch_seconds and train.batch_seconds, or lower data.max_samples."
        )
    return rows


def best_ceilings(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` of the ascending `values` to which all can be rounded up at the least weighted cost."""
    size = len(values)
    below = np.concatenate([[0], weights.cumsum()])
    # cost[i, j]: the total of values i to j once rounded up to value j.
    cost = (below[None, 1:] - below[:-1, None]) * values[None, :].astype(float)
    cost[np.tril_indices(size, -1)] = np.inf
    best, starts = cost[0], []
    for _ in range(min(count, size) - 1):
        totals = best[:-1, None] + cost[1:]
        starts.append(totals.argmin(axis=0) + 1)
        best = totals.min(axis=0)
    chosen = [size - 1]
    for start in reversed(starts):
        chosen.append(start[chosen[-1]] - 1)
    return values[chosen[::-1]]


def padding_fraction(buckets: list[Bucket]) -> float:
    return 1 - sum(b.audio_samples for b in buckets) / sum(b.draws * b.samples for b in buckets)
