"""Makes new tables from the rows of others."""

import hashlib
import itertools
import os
from collections.abc import Iterable

import numpy as np

from w2v_xla import storage
from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.table import SOURCE_OFFSET, Clip, ClipTable, TableBuilder


def joined(tables: list[ClipTable]) -> ClipTable:
    """Joins the tables under a root that holds them all, where there is one."""
    folders = [folder.split("/") for folder in {folder for table in tables for folder in _folders(table)}]
    root = "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*folders)))
    root = "/" if not root or root.endswith((":", ":/")) else root
    if len(tables) == 1 and tables[0].root == root:
        return tables[0]
    builder = TableBuilder(", ".join(dict.fromkeys(table.source for table in tables)), root)
    for table in tables:
        builder.extend(table)
    return builder.build()


def _folders(table: ClipTable) -> Iterable[str]:
    for name in map(table.name, range(len(table))):
        yield name.rpartition("/")[0] or "/" if name.startswith("/") or storage.is_url(name) else table.root


def part_of(clip: Clip, first: int, stop: int, sample_rate: int) -> Clip:
    """Returns those samples of a clip. If that was packed, the part has its own place in the source."""
    if isinstance(start := clip.columns.get(SOURCE_OFFSET), int | float):
        clip = clip._replace(columns={**clip.columns, SOURCE_OFFSET: round(start + first / sample_rate, 7)})
    return clip._replace(offset=max(0, clip.offset) + first, length=stop - first)


def in_pieces(table: ClipTable, longest_seconds: int, sample_rate: int) -> ClipTable:
    """Cuts each longer clip into equal segments, unless it has a transcript."""
    counts = np.where(table.has_text, 1, -(-table.lengths // (longest_seconds * sample_rate)))
    if (counts == 1).all():
        return table
    builder = TableBuilder(table.source, table.root)
    for clip, count in enumerate(counts.tolist()):
        row = table[clip]
        for piece in range(count):
            first, stop = (edge * row.length // count for edge in (piece, piece + 1))
            builder.add(*(row if count == 1 else part_of(row, first, stop, sample_rate)))
    return builder.build()


def split_off_validation(table: ClipTable, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the clips as (train, valid), with about `fraction` of each language's in the second.

    All segments and channels of a recording stay together. A hash of its name chooses, so that new files move few old.
    """
    is_valid = in_validation(table, (split_channel(table.name(clip))[0] for clip in range(len(table))), fraction)
    return np.flatnonzero(~is_valid), np.flatnonzero(is_valid)


def in_validation(table: ClipTable, names: Iterable[str], fraction: float) -> np.ndarray:
    """Says of each clip whether it is set aside. Clips with the same name, such as their speaker's, stay together."""
    digests = (hashlib.sha256(os.fsencode(name)).digest() for name in names)
    groups = np.fromiter((int.from_bytes(digest[:7], "big") for digest in digests), np.int64)
    languages, language_of = table.language_groups()
    chosen = [_chosen(groups[language_of == language], fraction) for language in range(len(languages))]
    is_valid = np.isin(groups, np.concatenate(chosen))
    return is_valid & (not is_valid.all())


def _chosen(groups: np.ndarray, fraction: float) -> np.ndarray:
    """Chooses at least one group, and never all. One with too many clips is taken only if none is smaller."""
    hashes, clips = np.unique(groups, return_counts=True)
    wanted = max(fraction > 0, round(fraction * len(groups)))
    fits = clips <= max(wanted, int(clips.min()))
    before = clips[fits].cumsum() - clips[fits]
    return hashes[fits][before < wanted][: len(hashes) - 1]
