"""Compares each row of a manifest, or of all a corpus's splits, with its file, for --check."""

import contextlib
import posixpath

import numpy as np

from w2v_xla import storage
from w2v_xla.data.held_out.discovery import read_neighbouring_splits
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.fairseq import FAIRSEQ
from w2v_xla.data.manifests.find import find_manifests
from w2v_xla.data.manifests.select import refuse_parquet
from w2v_xla.data.manifests.splits import Splits
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.table import LEFT_OUT, UNKNOWN_LENGTH, ClipTable
from w2v_xla.errors import W2vError
from w2v_xla.prepare import output
from w2v_xla.prepare.held_out import SoundFilter, exclude_by_path
from w2v_xla.prepare.report import report, say, with_true_lengths


def check(source: str, out: str | None, reading: Reading, retry: RetryPolicy, force: bool) -> bool:
    """Returns whether the source is sound. With `out`, it writes a corrected copy."""
    found = find_manifests(source)
    refuse_parquet(source, manifests := list(found.manifests.values()))
    splits = Splits(found, reading)
    tables, is_fairseqs = splits.tables(), all(manifest.kind == FAIRSEQ for manifest in manifests)
    stems = {split: split for split in tables}
    if storage.is_file(source) and not splits.is_divided:
        stems = {"train": posixpath.splitext(posixpath.basename(manifests[0].path).removesuffix(".gz"))[0]}
    if out and not force:
        output.refuse_to_write_over(out, output.earlier_files(out, stems.values()))
    held_out = [*splits.held_out(), *read_neighbouring_splits([source], reading, [source])]
    faults = exclude_by_path(tables, held_out, reading.sample_rate)
    for split, table in tables.items():
        say(*[f"The {split} split"] * splits.is_divided, *table.notes)
        tables[split], found_here = _corrected(table, is_fairseqs, reading.sample_rate, retry)
        faults += found_here
    with contextlib.closing(SoundFilter(reading.sample_rate, retry)) as sound_filter:
        faults += sound_filter.exclude_copies(tables, held_out)
        if out:
            suffix = output.suffix_for(list(tables.values()))
            files = {stems[split] + suffix: table for split, table in tables.items()}
            earlier = output.earlier_files(out, stems.values())
            for manifest in manifests if not is_fairseqs else ():
                if any(storage.is_same_place(manifest.path, path) for path in earlier):
                    raise W2vError(f"{manifest.path} holds more than its corrected copy would. Choose another --out.")
            output.write_splits(out, files, stems.values(), reading.sample_rate)
            sound_filter.store_fingerprints({split: storage.join(out, stems[split] + suffix) for split in tables})
    return not faults


def _corrected(table: ClipTable, needs_counts: bool, sample_rate: int, retry: RetryPolicy) -> tuple[ClipTable, int]:
    """Names the faults, and returns the table without them and their number."""
    uncounted = np.flatnonzero(table.lengths == UNKNOWN_LENGTH) if needs_counts else np.zeros(0, int)
    table, scan = with_true_lengths(table, sample_rate, retry)
    say(*(f"Wrong count: {line}." for line in scan.wrong_counts(table)))
    if len(uncounted):
        say(f"{len(uncounted):,} rows have no count in samples, the first on line {table.lines[uncounted[0]]}.")
    first_rows = table.first_rows()
    if repeated := len(table) - len(first_rows):
        say(f"{repeated:,} rows repeat an earlier row.")
    report(table, scan, sample_rate)
    faults = len(scan.stale) + len(scan.left_out) + len(table.skipped) + len(uncounted) + repeated
    return table.only(first_rows[table.lengths[first_rows] != LEFT_OUT]), faults
