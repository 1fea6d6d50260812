"""Takes held-out sound out of the splits that w2v-manifest writes, and stores fingerprints beside the manifests."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from w2v_xla import storage
from w2v_xla.data.held_out.fingerprints import (
    FingerprintBlock,
    fingerprint_table,
    get_stored_path,
    is_worth_storing,
    read_blocks,
    thin_out_hashes,
    write_blocks,
)
from w2v_xla.data.held_out.hashes import INDEX_HOP, QUERY_HOP
from w2v_xla.data.held_out.registry import FingerprintCache, HeldOutRegistry
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.kinds import manifest_of
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.table import ClipTable
from w2v_xla.prepare.report import say

_REASONS = {"train": "held-out clips", "valid": "test clips"}


def exclude_by_path(tables: dict[str, ClipTable], held_out: Sequence[ClipTable], sample_rate: int) -> int:
    """Take `held_out` out of the training split and its test clips out of validation, and return their number.

    It opens no audio, so it comes before the speech is searched for.
    """
    count = 0
    for split in (split for split in _REASONS if split in tables):
        registry = HeldOutRegistry(sample_rate, _select_tables(held_out, split))
        count += _drop_rows(tables, split, registry.find_by_path(tables[split]))
    return count


def _select_tables(held_out: Sequence[ClipTable], split: str) -> list[ClipTable]:
    return [table for table in held_out if split == "train" or table.split == "test"]


def _drop_rows(tables: dict[str, ClipTable], split: str, rows: np.ndarray) -> int:
    if len(rows):
        table = tables[split]
        count, first = f"{len(rows):,} {split} clips", table.describe(rows[0])
        say(f"{count} share sound with {_REASONS[split]}, and are taken out of {split}. The first is {first}.")
        tables[split] = table.only(np.setdiff1d(np.arange(len(table)), rows))
        if not len(tables[split]):
            del tables[split]
    return len(rows)


class SoundFilter:
    """Decodes every clip once. The training clips' fingerprints wait in a temporary file, and not in memory."""

    def __init__(self, sample_rate: int, retry: RetryPolicy):
        self.sample_rate, self.retry, self._cache = sample_rate, retry, FingerprintCache(sample_rate, retry)
        self._directory = tempfile.TemporaryDirectory(prefix="w2v-")
        self._path, self._kept_lengths = storage.join(self._directory.name, "train.npy"), np.zeros(0, int)

    def close(self) -> None:
        self._directory.cleanup()

    def exclude_copies(self, tables: dict[str, ClipTable], held_out: Sequence[ClipTable]) -> int:
        """Do what `exclude_by_path` does, by sound. The validation and test clips of `tables` are held out too."""
        count = 0
        for split in filter(tables.__contains__, ("valid", "train")):
            own = [replace(tables[name], split=name) for name in ("valid", "test") if name in tables]
            registry = HeldOutRegistry(self.sample_rate, _select_tables([*held_out, *own], split), cache=self._cache)
            if registry:
                count += _drop_rows(tables, split, registry.find_by_path(tables[split], compares_bytes=True))
            if registry and split in tables:
                find_rows = self._find_training_rows if split == "train" else self._find_validation_rows
                count += _drop_rows(tables, split, find_rows(tables[split], registry))
        return count

    def _find_validation_rows(self, table: ClipTable, registry: HeldOutRegistry) -> np.ndarray:
        fingerprints = list(map(thin_out_hashes, self._cache.get_fingerprints(table)))
        return registry.find_by_sound([FingerprintBlock.from_clips(fingerprints)])

    def _find_training_rows(self, table: ClipTable, registry: HeldOutRegistry) -> np.ndarray:
        masks = []

        def select_unmatched() -> Iterator[FingerprintBlock]:
            for block, mask in registry.match_blocks(fingerprint_table(table, self.sample_rate, QUERY_HOP, self.retry)):
                masks.append(mask)
                yield block.select_clips(~mask)

        with open(self._path, "wb") as file:
            write_blocks(file, select_unmatched())
        self._kept_lengths = table.lengths[~(is_matched := np.concatenate(masks))]
        return np.flatnonzero(is_matched)

    def store_fingerprints(self, paths: Mapping[str, str]) -> None:
        """Store those of the long manifests among `paths`, by split, so that a run decodes none of their audio."""
        reading, digests = Reading(self.sample_rate, transcripts=False), list[int]()
        tables = {split: manifest_of(path).read(path, reading) for split, path in paths.items()}
        stored_splits = [split for split, table in tables.items() if is_worth_storing(table, self.sample_rate)]
        for split in tables.keys() - {"train"} if stored_splits else ():
            block = FingerprintBlock.from_clips(self._cache.get_fingerprints(tables[split]))
            digests += block.digests.tolist()
            if split in stored_splits:
                with storage.writing(get_stored_path(tables[split], INDEX_HOP)) as file:
                    write_blocks(file, [block])
        if "train" in stored_splits:
            # Packing cuts long clips, and the rows are then no longer those that were compared.
            is_kept = np.array_equal((train := tables["train"]).lengths, self._kept_lengths)
            blocks = (
                read_blocks(self._path)
                if is_kept
                else fingerprint_table(train, self.sample_rate, QUERY_HOP, self.retry)
            )
            with storage.writing(get_stored_path(train, QUERY_HOP)) as file:
                write_blocks(file, blocks, digests)
