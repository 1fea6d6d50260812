"""Finds the clips of one table whose audio another has too."""

import functools
import os
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

import numpy as np

from w2v_xla import storage
from w2v_xla.data.decoders.address import on_channel, split_channel
from w2v_xla.data.table import SOURCE_FILE, SOURCE_OFFSET, WHOLE, ClipTable, TableBuilder

# Neighbouring segments may share a little at their ends. This is the share of the shorter that makes an overlap.
_LEAST_SHARE = 0.1
_END = 2**62
_SUFFIX_SIZE = 16


def overlapping(table: ClipTable, others: Iterable[ClipTable]) -> np.ndarray:
    """Returns the clips that share sound with one of the others', however the two spell a file's path."""
    real = functools.cache(_real_path)
    spans = defaultdict[str, list[tuple[int, int, int | None]]](list)
    names = set()
    for other in others:
        for clip in range(len(other)):
            path, channel = split_channel(other.path(clip))
            names |= {path.rpartition("/")[2], real(path).rpartition("/")[2]}
            spans[real(path)].append((*_span(other, clip), channel))
    longest = {path: max(last - first for first, last, _ in own) for path, own in spans.items()}
    for own in spans.values():
        own.sort(key=itemgetter(0))
    found = []
    for clip in _clips_named(table, names):  # Following links takes too long for millions of rows.
        (path, channel), (start, end) = split_channel(table.path(clip)), _span(table, clip)
        own, earliest = spans.get(real(path), []), start - longest.get(real(path), 0)
        near = own[bisect_left(own, earliest, key=itemgetter(0)) : bisect_left(own, end, key=itemgetter(0))]
        if any(
            min(end, last) - max(start, first) > _LEAST_SHARE * min(end - start, last - first)
            for first, last, theirs in near
            if channel == theirs or None in (channel, theirs)
        ):
            found.append(clip)
    return np.array(found, int)


def sharing_sound(table: ClipTable, others: Iterable[ClipTable], sample_rate: int) -> np.ndarray:
    """Does the same, and also follows packed clips back to their recordings, where their columns have been read."""
    if not (others := list(filter(len, others))):
        return np.zeros(0, int)
    found, sources = overlapping(table, others), [_at_sources(each, sample_rate) for each in (table, *others)]
    if all(source is each for source, each in zip(sources, (table, *others))):
        return found
    return np.union1d(found, overlapping(sources[0], sources[1:]))


def on_copies(table: ClipTable, others: Iterable[ClipTable], sample_rate: int) -> ClipTable:
    """Returns the others' clips again, on each local recording of the table that has the same bytes as theirs.

    It looks at every file, which is too slow for the start of a run.
    """
    ours, by_size = _at_sources(table, sample_rate), defaultdict[int, list[str]](list)
    for path in filter(os.path.isfile, dict.fromkeys(split_channel(ours.path(clip))[0] for clip in range(len(ours)))):
        by_size[os.path.getsize(path)].append(path)
    checksum = functools.cache(storage.checksum)

    @functools.cache
    def by_checksum(size: int) -> dict[str, list[str]]:
        files = defaultdict(list)
        for path in by_size[size]:
            files[checksum(path)].append(path)
        return files

    @functools.cache
    def copies(path: str) -> list[str]:
        if not os.path.isfile(path) or by_size[size := os.path.getsize(path)] in ([], [path]):
            return []
        return by_checksum(size).get(checksum(path), [])

    builder = TableBuilder(table.source, table.root)
    for other in (_at_sources(each, sample_rate) for each in others):
        for clip in range(len(other)):
            path, channel = split_channel(other.path(clip))
            for copy in copies(path):
                builder.add(on_channel(copy, channel), other.lengths.item(clip), offset=other.offsets.item(clip))
    return builder.build()


def _at_sources(table: ClipTable, sample_rate: int) -> ClipTable:
    if SOURCE_FILE.encode() not in table.columns.content:
        return table
    builder = TableBuilder(table.source, table.root)
    for clip in range(len(table)):
        columns = table.sourced_columns(clip, sample_rate)
        start = columns[SOURCE_OFFSET] if isinstance(columns[SOURCE_OFFSET], int | float) else 0
        builder.add(str(columns[SOURCE_FILE]), table.lengths.item(clip), offset=round(float(start) * sample_rate))
    return builder.build()


def _real_path(path: str) -> str:
    return unicodedata.normalize("NFC", path if storage.is_url(path) else os.path.realpath(path))


def _clips_named(table: ClipTable, files: set[str]) -> Iterator[int]:
    wanted = {os.fsencode(unicodedata.normalize(form, file)) for file in files for form in ("NFC", "NFD")}
    content, ends = table.names.content, table.names.ends
    if not wanted or not content:
        return
    has_channels, is_candidate = b"#channel=" in content, np.ones(len(table), bool)
    # NumPy compares the last bytes of millions of names far faster than Python compares the names.
    for distance in () if has_channels else range(1, 1 + min(_SUFFIX_SIZE, *map(len, wanted))):
        last_bytes = np.frombuffer(content, np.uint8).take(ends - distance, mode="clip")
        is_candidate &= np.isin(last_bytes, [name[-distance] for name in wanted], kind="table")
    for clip in np.flatnonzero(is_candidate).tolist():
        file = table.names[clip].rpartition(b"/")[2]
        if (file.partition(b"#channel=")[0] if has_channels else file) in wanted:
            yield clip


def _span(table: ClipTable, clip: int) -> tuple[int, int]:
    offset, length = table.offsets.item(clip), table.lengths.item(clip)
    return (0, _END) if offset == WHOLE else (offset, offset + length if length > 0 else _END)
