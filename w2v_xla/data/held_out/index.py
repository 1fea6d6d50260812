"""Finds the parts of clips that have the same sound as an indexed clip."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from w2v_xla.data.held_out.fingerprints import UNREADABLE, FingerprintBlock
from w2v_xla.data.held_out.hashes import FRAME_SIZE, HASH_RATE, INDEX_HOP, NO_HASH, QUERY_HOP, drop_repeated_hashes
from w2v_xla.data.sequential import group_rows

_STRIDE = QUERY_HOP // INDEX_HOP
_MIN_KEY_BITS, _MAX_CANDIDATES_PER_KEY, _CANDIDATES_PER_CHUNK = 20, 256, 16_384
# A candidate alignment is screened on a few frames, and then verified on up to two seconds around it.
_RADIUS = 32
_SCREENING_OFFSETS, _VERIFICATION_OFFSETS = np.array([-6, -3, 3, 6]), np.arange(-_RADIUS, _RADIUS + 1)
_MAX_SCREENING_ERROR_RATE = 0.35
# The highest bit error rate of a match, by the number of frames compared. Unrelated audio has about 0.5, but a word
# that one speaker repeats has 0.13 on 6 frames and 0.2 on 14, and a repeated sentence 0.33 on 60.
_FRAME_COUNTS, _MAX_ERROR_RATES = (4, 12, 24, 40), (0.04, 0.10, 0.20, 0.30)
# A match of fewer frames must cover most of one of the two clips.
_MIN_PARTIAL_FRAMES, _MIN_COVERAGE = 24, 0.7
# A codec discards the noise of pauses, whose bits are then random. So a window also matches on its best frames alone:
# each scores the number of wrong bits by which it stays below _GOOD_FRAME_ERRORS. A repeated sentence scores up to 36.
_GOOD_FRAME_ERRORS, _MIN_SCORE = 7, 58


class Match(NamedTuple):
    query_clip: int
    indexed_clip: int
    start: float  # of the shared sound, in seconds from the start of the query clip
    stop: float


class _PaddedHashes:
    """The hashes of a block's clips, with enough NO_HASH around each that no window reaches another clip."""

    def __init__(self, block: FingerprintBlock, padding: int, drops_repeats: bool = False):
        counts = block.hash_counts
        self.starts = (counts + padding).cumsum() - counts
        self.hashes = np.insert(
            block.hashes, np.append(counts.cumsum() - counts, counts.sum()).repeat(padding), NO_HASH
        )
        if drops_repeats:
            self.hashes = drop_repeated_hashes(self.hashes)
        self.positions = np.flatnonzero(self.hashes)
        self.frame_counts = np.diff(self.positions.searchsorted(self.starts), append=len(self.positions))

    def get_clips(self, positions: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(positions, "right") - 1


class FingerprintIndex:
    """Indexes hashes at INDEX_HOP by their high bits and by their low bits, so that a few wrong bits miss only one."""

    def __init__(self, block: FingerprintBlock):
        self._indexed = indexed = _PaddedHashes(block, _RADIUS * _STRIDE, drops_repeats=True)
        self._key_bits = max(_MIN_KEY_BITS, len(indexed.positions).bit_length() - 2)
        self._tables = [
            (
                indexed.positions.astype(np.uint32)[keys.argsort()],
                np.bincount(keys + 1, minlength=2**self._key_bits + 1).cumsum(dtype=np.int32),
            )
            for keys in self._get_keys(indexed.hashes[indexed.positions])
        ]
        self._clips_by_digest = defaultdict[int, list[int]](list)
        for clip, digest in enumerate(block.digests.tolist()):
            self._clips_by_digest[digest] += [clip] * (digest != UNREADABLE.digest)

    def find_matches(self, block: FingerprintBlock) -> list[Match]:
        """Return a match for each pair of a clip of `block`, hashed at QUERY_HOP, and an indexed clip."""
        query, spans = _PaddedHashes(block, _RADIUS), dict[tuple[int, int], tuple[float, float]]()
        for candidates in self._find_candidates(query):
            for query_clip, indexed_clip, start, stop in self._verify_candidates(query, *candidates):
                known_start, known_stop = spans.get((query_clip, indexed_clip), (start, stop))
                spans[query_clip, indexed_clip] = min(start, known_start), max(stop, known_stop)
        for query_clip, digest in enumerate(block.digests.tolist()):
            spans |= {(query_clip, clip): (0, np.inf) for clip in self._clips_by_digest.get(digest, ())}
        return [Match(*clips, *span) for clips, span in sorted(spans.items())]

    def _get_keys(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return hashes >> (32 - self._key_bits), hashes & (2**self._key_bits - 1)

    def _find_candidates(self, query: _PaddedHashes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of (query positions, indexed positions) whose hashes have a key in common."""
        for keys, (positions, key_starts) in zip(self._get_keys(query.hashes[query.positions]), self._tables):
            firsts = key_starts[keys]
            counts = np.minimum(key_starts[keys + 1] - firsts, _MAX_CANDIDATES_PER_KEY)
            for chunk in (slice(rows.start, rows.stop) for rows in group_rows(counts, _CANDIDATES_PER_CHUNK)):
                count = counts[chunk]
                entries = (firsts[chunk] - count.cumsum() + count).repeat(count) + np.arange(count.sum())
                yield query.positions[chunk].repeat(count), positions[entries]

    def _compare_frames(
        self, query: _PaddedHashes, query_positions: np.ndarray, indexed_positions: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which frames [offsets, candidates] both sides have a hash for, and their numbers of wrong bits."""
        actual = query.hashes[offsets[:, None] + query_positions]
        expected = self._indexed.hashes[offsets[:, None] * _STRIDE + indexed_positions]
        is_compared = (actual != NO_HASH) & (expected != NO_HASH)
        return is_compared, np.bitwise_count(actual ^ expected) * is_compared

    def _verify_candidates(
        self, query: _PaddedHashes, query_positions: np.ndarray, indexed_positions: np.ndarray
    ) -> Iterator[Match]:
        is_compared, errors = self._compare_frames(query, query_positions, indexed_positions, _SCREENING_OFFSETS)
        is_plausible = errors.sum(axis=0) <= _MAX_SCREENING_ERROR_RATE * 32 * is_compared.sum(axis=0)
        query_positions, indexed_positions = query_positions[is_plausible], indexed_positions[is_plausible]
        is_compared, errors = self._compare_frames(query, query_positions, indexed_positions, _VERIFICATION_OFFSETS)
        query_clips, indexed_clips = query.get_clips(query_positions), self._indexed.get_clips(indexed_positions)
        frames = is_compared.sum(axis=0)
        shorter = np.minimum(query.frame_counts[query_clips], self._indexed.frame_counts[indexed_clips] / _STRIDE)
        is_match = errors.sum(axis=0) <= np.interp(frames, _FRAME_COUNTS, _MAX_ERROR_RATES, left=-1) * 32 * frames
        is_match &= frames >= np.minimum(_MIN_PARTIAL_FRAMES, _MIN_COVERAGE * shorter)
        is_match |= ((_GOOD_FRAME_ERRORS - errors.clip(max=_GOOD_FRAME_ERRORS)) * is_compared).sum(axis=0) >= _MIN_SCORE
        centres, is_compared = (query_positions - query.starts[query_clips])[is_match], is_compared[:, is_match]
        starts = (centres - _RADIUS + is_compared.argmax(axis=0)) * QUERY_HOP / HASH_RATE
        stops = ((centres + _RADIUS - is_compared[::-1].argmax(axis=0)) * QUERY_HOP + FRAME_SIZE) / HASH_RATE
        return map(Match, *(x.tolist() for x in (query_clips[is_match], indexed_clips[is_match], starts, stops)))
