"""The registry of held-out clips, which every command that writes something trainable asks."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from w2v_xla.data.held_out.fingerprints import (
    UNREADABLE,
    Fingerprint,
    FingerprintBlock,
    load_fingerprints,
)
from w2v_xla.data.held_out.hashes import INDEX_HOP, QUERY_HOP
from w2v_xla.data.held_out.index import FingerprintIndex
from w2v_xla.data.overlap import on_copies, sharing_sound
from w2v_xla.data.scan import DEFAULT_RETRY, RetryPolicy
from w2v_xla.data.table import SOURCE_FILE, SOURCE_OFFSET, UNKNOWN_LENGTH, WHOLE, Clip, ClipTable, TableBuilder
from w2v_xla.errors import first_few

log = logging.getLogger(__name__)


class HeldOutClip(NamedTuple):
    clip: Clip  # with its absolute path as its name, and "valid" or "test" as its split
    fingerprint: Fingerprint


class FingerprintCache:
    """Computes fingerprints at INDEX_HOP, once for a clip however many tables list it."""

    def __init__(self, sample_rate: int, retry: RetryPolicy = DEFAULT_RETRY):
        self.sample_rate, self.retry = sample_rate, retry
        self._fingerprints = dict[tuple[str, int, int], Fingerprint]()

    def get_fingerprints(self, table: ClipTable) -> list[Fingerprint]:
        lengths = np.where(table.offsets == WHOLE, UNKNOWN_LENGTH, table.lengths).tolist()
        keys = list(zip(map(table.path, range(len(table))), table.offsets.tolist(), lengths))
        if rows := [row for row, key in enumerate(keys) if key not in self._fingerprints]:
            blocks = load_fingerprints(table.only(rows), self.sample_rate, INDEX_HOP, self.retry)
            computed = (fingerprint for block in blocks for fingerprint in block.split_clips())
            self._fingerprints.update(zip((keys[row] for row in rows), computed, strict=True))
        return [self._fingerprints[key] for key in keys]


class HeldOutRegistry:
    """Knows each clip by its path, its sound and its transcript. Audio is decoded when a sound is first compared."""

    def __init__(
        self,
        sample_rate: int,
        tables: Iterable[ClipTable] = (),
        stored_clips: Sequence[HeldOutClip] = (),
        cache: FingerprintCache | None = None,
    ):
        """Register `stored_clips` and the rows of `tables`, which are validation clips unless `split` is "test"."""
        self.sample_rate, self.tables, self.stored_clips = sample_rate, list(tables), stored_clips
        self.cache = cache or FingerprintCache(sample_rate)

    def __bool__(self) -> bool:
        return bool(self.stored_clips) or any(map(len, self.tables))

    def get_clips(self) -> list[Clip]:
        """Return every clip without decoding any. A clip that several tables list comes once for each."""
        listed = (_describe_row(table, row) for table in self.tables for row in range(len(table)))
        return [*listed, *(each.clip for each in self.stored_clips)]

    @functools.cached_property
    def fingerprinted_clips(self) -> list[HeldOutClip]:
        """Holds each distinct clip once."""
        clips = [
            HeldOutClip(_describe_row(table, row), fingerprint)
            for table in self.tables
            for row, fingerprint in enumerate(self.cache.get_fingerprints(table))
        ]
        if unreadable := sorted({x.clip.name for x in clips if x.fingerprint.digest == UNREADABLE.digest}):
            log.warning(f"These held-out files cannot be read, so no copy of them is known: {first_few(unreadable)}.")
        distinct: dict[object, HeldOutClip] = {}
        for clip, fingerprint in (*clips, *self.stored_clips):
            known = distinct.get(
                identity := (clip.name, clip.offset, fingerprint.digest), HeldOutClip(clip, fingerprint)
            ).clip
            split = "test" if "test" in (known.split, clip.split) else "valid"
            distinct[identity] = HeldOutClip((known if known.text else clip)._replace(split=split), fingerprint)
        return list(distinct.values())

    @property
    def digests(self) -> np.ndarray:
        return np.array([each.fingerprint.digest for each in self.fingerprinted_clips], np.uint64)

    @functools.cached_property
    def index(self) -> FingerprintIndex:
        return FingerprintIndex(FingerprintBlock.from_clips([each.fingerprint for each in self.fingerprinted_clips]))

    def find_by_path(self, table: ClipTable, compares_bytes: bool = False) -> np.ndarray:
        """Return the rows of `table` that overlap a held-out clip in one recording, without decoding any audio.

        If it `compares_bytes`, files with the same content are one recording. That finds a segment of a copy which is
        too short to have a fingerprint, and takes a system call for each file.
        """
        tables = [*self.tables, _build_table(each.clip for each in self.stored_clips)]
        if compares_bytes and any(each.has_segments for each in (table, *tables)):
            tables.append(on_copies(table, tables, self.sample_rate))
        return sharing_sound(table, tables, self.sample_rate)

    def match_blocks(self, blocks: Iterable[FingerprintBlock]) -> Iterator[tuple[FingerprintBlock, np.ndarray]]:
        """Yield each block, hashed at QUERY_HOP, with a mask of its clips that share sound with a held-out clip."""
        for block in blocks:
            mask = np.zeros(len(block.digests), bool)
            mask[[match.query_clip for match in self.index.find_matches(block)] if self else []] = True
            yield block, mask

    def find_by_sound(self, blocks: Iterable[FingerprintBlock]) -> np.ndarray:
        """Return the rows, counted through `blocks`, that share sound with a held-out clip."""
        return np.flatnonzero(np.concatenate([np.zeros(0, bool), *(mask for _, mask in self.match_blocks(blocks))]))

    def locate_copies(self, table: ClipTable) -> ClipTable:
        """Decode `table`, and return the segments of its recordings that have the sound of a held-out clip."""
        copies, first_row = list[Clip](), 0
        for block in load_fingerprints(table, self.sample_rate, QUERY_HOP, self.cache.retry) if self else ():
            for match in self.index.find_matches(block):
                clip = _describe_row(table, first_row + match.query_clip)._replace(columns={})
                if match.stop < np.inf:
                    start, stop = round(match.start * self.sample_rate), round(match.stop * self.sample_rate)
                    clip = clip._replace(offset=max(0, clip.offset) + start, length=stop - start)
                copies.append(clip)
            first_row += len(block.digests)
        return _build_table(copies)


def _describe_row(table: ClipTable, row: int) -> Clip:
    clip, split = table[row], "test" if table.split == "test" else "valid"
    columns = {key: clip.columns[key] for key in (SOURCE_FILE, SOURCE_OFFSET) if key in clip.columns}
    return Clip(table.path(row), clip.length, 0, clip.offset, clip.text, clip.language, None, split, columns)


def _build_table(clips: Iterable[Clip]) -> ClipTable:
    builder = TableBuilder("the held-out clips", "/")
    for clip in clips:
        builder.add(*clip)
    return builder.build()
