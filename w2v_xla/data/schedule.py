"""Chooses each step's clips as a function of the seed and the update number, so that a resume replays nothing."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from w2v_xla.data.buckets import Bucket, Pieces
from w2v_xla.data.layout import Layout

NO_CLIP = -1
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_TRAIN, _VALID, _ORDER, _MIX = range(4)


class MicroBatch(NamedTuple):
    clips: list[int]  # one for each row, or NO_CLIP
    row_seeds: list[tuple[int, ...]]  # for a row's crop, masks, negatives and noise
    spans: list[tuple[int, int] | None] | None = None  # a row's first sample and its count, in place of a random crop


class Step(NamedTuple):
    """Holds what one process runs at once: a micro-batch for each of its devices."""

    samples: int
    micro_batches: list[MicroBatch]


class TrainingSchedule:
    """Each update takes all its rows from one bucket, where each corpus is an endless reshuffled stream of clips."""

    def __init__(self, buckets: list[Bucket], seed: int, micro_batches: int):
        self.buckets, self.seed, self.micro_batches = buckets, seed, micro_batches
        batches = np.array([bucket.draws / bucket.rows for bucket in buckets])
        self.shares = batches / batches.sum()
        self.updates_per_pass = batches.sum() / micro_batches

    def bucket_indices(self, start: int, stop: int) -> np.ndarray:
        """Returns the buckets of updates `start` to `stop` - 1, counted from 0.

        Steps of the golden ratio keep each bucket near its share over any stretch, which random draws would not.
        """
        points = (np.random.default_rng(self.seed).random() + np.arange(start, stop) * _GOLDEN_RATIO) % 1
        return np.searchsorted(self.shares.cumsum()[:-1], points, side="right")

    def steps(self, start: int, stop: int, layout: Layout) -> Iterator[Step]:
        visits = np.bincount(self.bucket_indices(0, start), minlength=len(self.buckets)).tolist()
        for update in range(start, stop):
            index = int(self.bucket_indices(update, update + 1)[0])
            bucket = self.buckets[index]
            clips = self._stream(index, visits[index]).reshape(self.micro_batches, bucket.rows).tolist()
            visits[index] += 1
            for step in range(self.micro_batches // layout.devices):
                batches = [
                    MicroBatch(clips[n], [(_TRAIN, self.seed, update, n, row) for row in range(bucket.rows)])
                    for n in layout.share(step)
                ]
                yield Step(bucket.samples, batches)

    def _stream(self, index: int, visit: int) -> np.ndarray:
        bucket, count = self.buckets[index], self.micro_batches * self.buckets[index].rows
        weights = (bucket.corpus_draws * bucket.repeats).tolist()
        before, after = (np.array(apportioned(visits * count, weights)) for visits in (visit, visit + 1))
        corpora = np.repeat(np.arange(len(weights)), after - before)
        places = np.arange(count) + (after - (after - before).cumsum())[corpora]  # in the stream of each one's corpus
        passes, places = np.divmod(places, bucket.corpus_draws[corpora])
        keys = np.random.default_rng((_ORDER, self.seed, index)).integers(2**62, size=len(weights))
        clips = bucket.clips_of(corpora, shuffled(places, bucket.corpus_draws[corpora], passes + keys[corpora]))
        if len(weights) > 1:  # Codebook statistics are taken over a micro-batch, so each should be a mixture too.
            np.random.default_rng((_MIX, self.seed, index, visit)).shuffle(clips)
        return clips


def apportioned(total: int, weights: list[float]) -> list[int]:
    """Returns whole numbers in proportion to `weights` that add up to `total`. None falls as `total` grows.

    Rounding each by itself would miss the total, and largest remainders can take a row back. Halving does neither.
    """
    if len(weights) == 1 or total == 0:
        return [total] * len(weights)
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    part, whole = (sum(left) / (sum(left) + sum(right))).as_integer_ratio()
    first = (2 * total * part + whole) // (2 * whole)
    return apportioned(first, left) + apportioned(total - first, right)


def validation_steps(pieces: Pieces, buckets: list[Bucket], layout: Layout) -> Iterator[tuple[int, Step]]:
    """Yields every piece once, with masks that depend on the piece alone, so that models can be compared.

    A step holds one corpus, which comes with it, as the device adds up all its rows.
    """
    is_part = np.bincount(pieces.clips)[pieces.clips] > 1
    for bucket in buckets:
        for corpus, members in enumerate(np.split(bucket.clips, bucket.corpus_draws.cumsum()[:-1])):
            for step in range(-(-len(members) // (bucket.rows * layout.devices))):
                shares = (members[n * bucket.rows : (n + 1) * bucket.rows] for n in layout.share(step))
                batches = [_validation_batch(pieces, is_part, chosen, bucket.rows) for chosen in shares]
                yield corpus, Step(bucket.samples, batches)


def _validation_batch(pieces: Pieces, is_part: np.ndarray, chosen: np.ndarray, size: int) -> MicroBatch:
    rows = list(zip(*(column[chosen].tolist() for column in (*pieces, is_part))))
    rows += itertools.repeat((NO_CLIP, 0, 0, NO_CLIP, False), size - len(rows))
    seeds = [(_VALID, place + 1, start) if start else (_VALID, place + 1) for _, start, _, place, _ in rows]
    spans = [(start, length) if part else None for _, start, length, _, part in rows]
    return MicroBatch([row[0] for row in rows], list(seeds), spans)


def shuffled(places: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray) -> np.ndarray:
    """Looks `places` up in the random permutations of range(size) that `keys` name, without building them.

    A Feistel network permutes the next power of four; applying it again to what falls outside stays a permutation.
    """
    sizes = np.broadcast_to(sizes, len(places)).astype(np.uint64)
    bit_lengths = np.frexp(sizes - np.uint64(1))[1]
    half_bits = np.maximum(2, (bit_lengths + 1) // 2).astype(np.uint64)
    result, scrambled_keys = places.astype(np.uint64), _scramble(keys.astype(np.uint64))
    pending = np.arange(len(places))
    while len(pending):
        bits = half_bits[pending]
        low = (np.uint64(1) << bits) - np.uint64(1)
        left, right = result[pending] >> bits, result[pending] & low
        for turn in range(6):
            left, right = right, left ^ (_scramble(scrambled_keys[pending] + (right << 3) + turn) & low)
        result[pending] = (left << bits) | right
        pending = pending[result[pending] >= sizes[pending]]
    return result.astype(np.int64)


def _scramble(words: np.ndarray) -> np.ndarray:
    """Applies the SplitMix64 finaliser."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)
