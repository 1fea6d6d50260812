"""Opens every file of a table, and prints what it holds."""

from collections import Counter
from dataclasses import replace

import numpy as np

from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.manifests.fairseq import can_be_listed
from w2v_xla.data.scan import RetryPolicy, Scan, scan_files
from w2v_xla.data.sources import left_out_lines, remarks
from w2v_xla.data.table import LEFT_OUT, WHOLE, ClipTable
from w2v_xla.errors import W2vError, first_few, printable


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def with_true_lengths(
    table: ClipTable, sample_rate: int, retry: RetryPolicy, packing: bool = False
) -> tuple[ClipTable, Scan]:
    """Scans every file. What cannot be used gets LEFT_OUT, and a segment that is all its file becomes that."""
    scan = scan_files(table, np.arange(len(table)), sample_rate, retry)
    unlistable = [] if packing else [clip for clip in range(len(table)) if not can_be_listed(table.name(clip))]
    cause = BadAudio("a manifest cannot hold a name with a tab, line break, backslash or leading space")
    scan.left_out |= dict.fromkeys(unlistable, cause)
    table = scan.applied_to(table)
    if scan.entire:
        offsets = table.offsets.copy()
        offsets[list(scan.entire)] = WHOLE
        table = replace(table, offsets=offsets).with_lengths(*np.array(list(scan.entire.items())).T)
    return table.with_lengths(np.array(unlistable, int), LEFT_OUT), scan


def report(table: ClipTable, scan: Scan, sample_rate: int, packing: bool = False) -> None:
    unit = "segments" if table.has_segments else "files"

    def tally(counts: Counter[int], suffix: str) -> str:
        return ", ".join(f"{value}{suffix} ({count:,} {unit})" for value, count in counts.most_common())

    say(*left_out_lines(table, scan), *remarks(table, scan, sample_rate, is_read_in_place=not packing))
    left_out, usable = len(scan.left_out) + len(table.passed_over) + len(table.skipped), table.lengths != LEFT_OUT
    seconds = table.lengths[usable] / sample_rate
    if not len(seconds):
        raise W2vError(f"{table.source}: none of its {len(table):,} {unit} can be read.")
    say(
        f"Usable    {len(seconds):,} {unit}, {seconds.sum() / 3600:,.2f} hours; {left_out:,} left out",
        f"Lengths   {seconds.min():.1f} to {seconds.max():.1f} s, median {np.median(seconds):.1f} s",
        f"Rates     {tally(scan.rates, ' Hz')}",
        f"Channels  {tally(scan.channels, '')}",
    )
    if transcribed := np.count_nonzero(table.has_text & usable):
        say(f"Text      {transcribed:,} of the {len(seconds):,} have a transcript")
    if pseudo_label_count := np.count_nonzero(table.is_pseudo_label & usable):
        say(f"          {pseudo_label_count:,} of those are pseudo-labels, which a model wrote")
    if table.has_languages:
        say(f"Languages {first_few([language or 'none given' for language in table.language_groups()[0]], 20)}")
    if set(scan.rates) != {sample_rate} and not packing:
        say(f"w2v-train resamples to {sample_rate} Hz, and the counts are at that rate. fairseq does not resample.")
