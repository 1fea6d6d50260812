"""Runs long work on every core, with a record of each job that is done, so that a stopped command goes on."""

import contextlib
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from w2v_xla import storage
from w2v_xla.data import audio
from w2v_xla.data.cores import forked_pool, usable_cores
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.sequential import map_clips
from w2v_xla.data.table import ClipTable
from w2v_xla.progress import Progress
from w2v_xla.retry import with_retries

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    title: str
    folder: str  # for its records
    sample_rate: int
    retry: RetryPolicy


def waveforms(table: ClipTable, clips: range, stage: Stage) -> Iterator[tuple[int, np.ndarray | BadAudio]]:
    """Yields each clip's samples, or its fault."""

    def read_clip(recording: audio.Recording, clip: int) -> np.ndarray:
        return recording.read(max(0, table.offsets.item(clip)), table.lengths.item(clip))

    return map_clips(read_clip, table, clips, stage.sample_rate, stage.retry)


def run_jobs(
    stage: Stage,
    table: ClipTable,
    jobs: list[range],
    work: Callable[[int], Any],
    still_holds: Callable[[int, Any], bool] = lambda job, result: True,
) -> list[Any]:
    """Returns `work(job)` for each job's number, as JSON gives it back. One done on the same clips is not redone."""
    folder = storage.join(stage.folder, stage.name)
    records = [storage.join(folder, f"{job}-{_digest(table, clips, stage)}.json") for job, clips in enumerate(jobs)]
    found = {storage.join(folder, name) for name in storage.list_names(folder)}
    for record in found - set(records):
        storage.remove(record)
    results = {job: json.loads(storage.read_bytes(record)) for job, record in enumerate(records) if record in found}
    results = {job: result for job, result in results.items() if still_holds(job, result)}
    hours = [table.lengths[clips.start : clips.stop].sum() / stage.sample_rate / 3600 for clips in jobs]
    done, total = sum(hours[job] for job in results), sum(hours)
    log.info(f"{stage.title}: {total:,.2f} hours" + (f", of which {done:,.2f} were done before." if results else "."))
    waiting = [job for job in range(len(jobs)) if job not in results]
    with (
        contextlib.closing(Progress(stage.title, total, done)) as progress,
        forked_pool(work, max(1, min(usable_cores(), len(waiting)))) as start,
    ):
        started = {start(job): job for job in waiting}
        for finished in futures.as_completed(started):
            job, content = started[finished], json.dumps(finished.result()).encode()
            with_retries(functools.partial(storage.write_bytes, records[job], content), stage.retry.seconds)
            results[job] = json.loads(content)
            progress.advance(hours[job])
    return [results[job] for job in range(len(jobs))]


def _digest(table: ClipTable, clips: range, stage: Stage) -> str:
    """Hashes the clips, and the size and age of their local files."""
    rows = [(table.path(clip), table[clip]._replace(name="", line=0, origin=None)) for clip in clips]
    files = filter(os.path.isfile, dict.fromkeys(map(table.file, clips)))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    return hashlib.sha256(ascii((stage.sample_rate, rows, stamps)).encode()).hexdigest()[:16]
