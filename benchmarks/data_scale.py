"""How the data layer scales: python -m benchmarks.data_scale MANIFEST [STEPS] measures one in a new process."""

import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import ROOT
from benchmarks.timing import proc_bytes
from w2v_xla import load_config
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.layout import Layout
from w2v_xla.data.loader import load_steps
from w2v_xla.data.manifests.fairseq import read_manifest
from w2v_xla.data.reader import StepReader
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.data.sources import open_training
from w2v_xla.data.table import ClipTable
from w2v_xla.objectives.base import objective_of

ROW_COUNTS = (1_000_000, 3_000_000, 10_000_000)
_STEPS, _FAN_OUT = 300, 400


def data_scale(folder: Path, manifests: Path) -> dict[str, Any]:
    results, corpus = {}, read_manifest(str(manifests / "train.tsv"))
    links = make_links(folder, corpus.root)
    tables = {str(rows): ("large.tsv", make_manifest_lines(links, corpus, rows)) for rows in ROW_COUNTS}
    tables[f"{ROW_COUNTS[-1]} JSONL"] = ("large.jsonl", _segment_lines(links, corpus, ROW_COUNTS[-1]))
    for title, (name, lines) in tables.items():
        with open(folder / name, "w") as file:
            file.writelines(lines)
        results[title] = json.loads(subprocess.check_output([sys.executable, "-m", __name__, folder / name], cwd=ROOT))
        (folder / name).unlink()
    return results


def make_links(folder: Path, root: str) -> Path:
    """Two levels of links, through which millions of names lead to the real clips."""
    links = folder / "links"
    (links / "books").mkdir(parents=True)
    for index in range(_FAN_OUT):
        (links / f"{index:04}").symlink_to(links / "books")
        (links / f"books/{index:04}").symlink_to(root)
    return links


def _rows(corpus: ClipTable, rows: int) -> Iterator[tuple[str, int]]:
    """Each has a name of its own, of LibriSpeech's length."""
    clips = [(corpus.name(clip), int(corpus.lengths[clip])) for clip in range(len(corpus))]
    for row in range(rows):
        copy, clip = divmod(row, len(clips))
        yield f"{copy // _FAN_OUT % _FAN_OUT:04}/{copy % _FAN_OUT:04}/{clips[clip][0]}", clips[clip][1]


def make_manifest_lines(links: Path, corpus: ClipTable, rows: int) -> Iterator[str]:
    yield f"{links}\n"
    yield from (f"{name}\t{samples}\n" for name, samples in _rows(corpus, rows))


def _segment_lines(links: Path, corpus: ClipTable, rows: int) -> Iterator[str]:
    """With paths of about 70 characters, transcripts of 150, and 128 languages."""
    for row, (name, samples) in enumerate(_rows(corpus, rows)):
        path = f"{links.name}/{'books/../' * 4}{name}"
        seconds = f'"offset": 0.25, "duration": {samples / 16_000 - 0.5:.3f}'
        yield f'{{"audio_filepath": "{path}", {seconds}, "text": "{"words " * 25}", "lang": "l{row % 128}"}}\n'


def measure(manifest: str, count: int = _STEPS) -> dict[str, Any]:
    config = load_config("tpu_base", [f"data.train={manifest}", "data.num_workers=1"])
    start = time.perf_counter()
    mixture = open_training(config)
    mixture.fingerprint()
    buckets = make_buckets(mixture, config, config.data.num_buckets)
    schedule = TrainingSchedule(buckets, config.train.seed, micro_batches=1)
    reader = StepReader(mixture, config, objective_of(config).collater())
    with load_steps(reader, schedule.steps(0, 2 * count, Layout())) as loaded:
        next(loaded)
        ready = time.perf_counter()
        samples = np.sum([int(next(loaded).batch.lengths.sum()) for _ in range(count)])
        seconds = time.perf_counter() - ready
        worker_bytes = max(
            proc_bytes(f"{each.pid}/smaps_rollup", "Private_") for each in multiprocessing.active_children()
        )
    return {
        "ready_seconds": ready - start,
        "peak_memory_bytes": proc_bytes("self/status", "VmHWM"),  # ru_maxrss would begin at our parent's.
        "worker_private_bytes": worker_bytes,
        "worker_audio_seconds_per_second": samples / config.data.sample_rate / seconds,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], *map(int, sys.argv[2:]))))
