"""Puts the segments of speech in a recording in its place, for --vad."""

import functools
from typing import Any

import numpy as np
import soxr

from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.sequential import group_rows
from w2v_xla.data.table import ClipTable, TableBuilder
from w2v_xla.prepare.detector import FRAME, RATE, Detector, find_segments
from w2v_xla.prepare.jobs import Stage, run_jobs, waveforms
from w2v_xla.prepare.rows import in_pieces, part_of

# A long recording is shared among the cores, and held in memory, this much at a time.
_WINDOW_SECONDS, _JOB_SECONDS = 1_200, 600


def speech_in(table: ClipTable, stage: Stage) -> ClipTable:
    """Returns the segments of speech. A clip with a transcript stays whole, as its words could not be shared out."""
    rate, windows = stage.sample_rate, in_pieces(table, _WINDOW_SECONDS, stage.sample_rate)
    searched, detector = windows.only(np.flatnonzero(~windows.has_text)), functools.cache(Detector)
    jobs = group_rows(searched.lengths, _JOB_SECONDS * rate)

    def work(job: int) -> list[Any]:
        """Returns for each clip its segments in samples, or why it cannot be read."""
        read = dict(waveforms(searched, jobs[job], stage))
        sound = {clip: each for clip, each in read.items() if not isinstance(each, BadAudio)}
        heard = [each if rate == RATE else soxr.resample(each, rate, RATE) for each in sound.values()]
        found = {
            clip: [[min(len(sound[clip]), edge * FRAME * rate // RATE) for edge in each] for each in find_segments(p)]
            for clip, p in zip(sound, detector().probabilities(heard))
        }
        return [found.get(clip, str(each)) for clip, each in read.items()]

    results = (result for of_job in (run_jobs(stage, searched, jobs, work) if jobs else ()) for result in of_job)
    builder, silent = TableBuilder(table.source, table.root), dict[str, bool]()
    for clip in range(len(windows)):
        row = windows[clip]
        if row.text is not None:
            builder.add(*row)
        elif isinstance(segments := next(results), str):
            builder.skipped.append(f"Left out {windows.describe(clip)}: {segments}.")
        else:
            silent[row.name] = silent.get(row.name, True) and not segments
            for first, stop in segments:
                builder.add(*part_of(row, first, stop, rate))
    builder.notes += (f"No speech was found in {name}." for name, is_silent in silent.items() if is_silent)
    return builder.build()
