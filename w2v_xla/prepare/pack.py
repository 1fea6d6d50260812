"""Writes clips as FLAC into plain tar files, which WebDataset reads too, for --pack."""

import io
import json
import re
import tarfile
from typing import IO, Any

import numpy as np
import soundfile

from w2v_xla import storage
from w2v_xla.data.decoders.address import in_archive
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.manifests.provenance import get_extra_fields
from w2v_xla.data.sequential import group_rows
from w2v_xla.data.table import Clip, ClipTable, TableBuilder
from w2v_xla.outputs import move_to_backup
from w2v_xla.prepare.jobs import Stage, run_jobs, waveforms
from w2v_xla.prepare.rows import in_pieces
from w2v_xla.retry import with_retries

# A clip is downloaded whole for each crop of it, so a longer one is cut.
LONGEST_CLIP_SECONDS = 60
# A shard is one core's job. Between these sizes, a corpus gets enough of them to share out and to stop between.
_SHARDS, _SHARD_SECONDS = 32, (300, 7_200)


def shards_of(split: str, folder: str) -> list[str]:
    return [name for name in storage.list_names(folder) if re.fullmatch(rf"{split}-\d{{6,}}\.tar", name)]


def pack(table: ClipTable, split: str, out: str, stage: Stage) -> ClipTable:
    """Writes `out`/`split`-000000.tar and those that follow it, and returns the clips at their places there."""
    rate, table = stage.sample_rate, in_pieces(table, LONGEST_CLIP_SECONDS, stage.sample_rate)
    jobs = group_rows(table.lengths, int(np.clip(table.lengths.sum() // _SHARDS, *np.multiply(_SHARD_SECONDS, rate))))
    names = [f"{split}-{job:06}.tar" for job in range(len(jobs))]
    paths = [storage.join(out, name) for name in names]

    def write_shard(job: int) -> dict[str, Any]:
        with storage.writing(paths[job]) as file:
            return {"clips": _write_clips(file, table, jobs[job], split, stage), "bytes": file.tell()}

    def is_whole(job: int, result: dict[str, Any]) -> bool:
        return storage.size(paths[job]) == result["bytes"]

    results = run_jobs(
        stage, table, jobs, lambda job: with_retries(lambda: write_shard(job), stage.retry.seconds), is_whole
    )
    for stale in set(shards_of(split, out)) - set(names):
        move_to_backup(storage.join(out, stale))
    builder = TableBuilder(out, storage.absolute(out))
    for name, clips, result in zip(names, jobs, results):
        for clip, place in zip(clips, result["clips"]):
            if isinstance(place, str):
                builder.skipped.append(f"Left out {table.describe(clip)}: {place}.")
            else:
                start, size, samples = place
                row = Clip(in_archive(name, start, size), samples, text=table.text(clip), language=table.language(clip))
                columns, text_source = table.sourced_columns(clip, rate), table[clip].text_source
                builder.add(*row._replace(columns=columns, text_source=text_source))
    return builder.build()


def _write_clips(file: IO[bytes], table: ClipTable, clips: range, split: str, stage: Stage) -> list[Any]:
    """Returns for each clip where its FLAC starts, its size and its samples; or why it cannot be read."""
    places: list[Any] = []
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:

        def add(name: str, content: bytes) -> int:
            header, start = tarfile.TarInfo(name), file.tell() + tarfile.BLOCKSIZE
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
            return start

        for clip, waveform in waveforms(table, clips, stage):
            if isinstance(waveform, BadAudio) or not len(waveform):
                places.append(str(waveform) if isinstance(waveform, BadAudio) else "it holds no samples")
                continue
            row, key, flac = table[clip], f"{split}-{clip:09}", _as_flac(waveform, stage.sample_rate)
            places.append([add(f"{key}.flac", flac), len(flac), len(waveform)])
            seconds = {"offset": max(0, row.offset) / stage.sample_rate, "duration": len(waveform) / stage.sample_rate}
            about = {"source": row.name, **seconds, "lang": row.language}
            columns = get_extra_fields(row._replace(columns=table.sourced_columns(clip, stage.sample_rate)))
            add(f"{key}.json", json.dumps(about | {"columns": columns}).encode())
            if row.text is not None:
                add(f"{key}.txt", row.text.encode())
    return places


def _as_flac(waveform: np.ndarray, sample_rate: int) -> bytes:
    """Encodes a waveform so that 16-bit audio keeps every bit. What is too loud is scaled down, not clipped."""
    steps = np.rint(waveform * (2**15 / max(1.0, float(np.abs(waveform).max()))))
    content = io.BytesIO()
    soundfile.write(content, steps.clip(max=2**15 - 1).astype(np.int16), sample_rate, format="FLAC")
    return content.getvalue()
