"""Stores in a run's directory what the run held out and the fingerprints of what it trained on."""

import dataclasses
import io
import json
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from w2v_xla import storage
from w2v_xla.data.held_out.fingerprints import FingerprintBlock, read_arrays, read_blocks, write_arrays, write_blocks
from w2v_xla.data.held_out.registry import HeldOutClip, HeldOutRegistry
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError

DIRECTORY, _INDEX, _FORMAT = "fingerprints", "held_out.npy", 1
# A larger file, of over 500 hours, is not copied into the run's directory. The record has its path.
_MAX_COPIED_BYTES = 2**28
_CLIP_FIELDS = ("name", "length", "offset", "text", "language", "split", "columns")


@dataclass
class TrainingAudio:
    """Describes one entry of data.train, of a run or of a run that it started from."""

    run_dir: str
    source: str
    hours: float
    unused_rows: list[int] = field(default_factory=list)
    absent_digests: list[int] = field(default_factory=list)  # of the clips that its run is known to have held out
    path: str | None = None  # of its fingerprints, unless they are in `blocks` or were never computed
    blocks: list[FingerprintBlock] | None = None

    @property
    def has_fingerprints(self) -> bool:
        return self.blocks is not None or (self.path is not None and storage.is_file(self.path))

    def read_blocks(self) -> Iterator[FingerprintBlock]:
        """Yield the fingerprints of the rows that are trained on."""
        first_row, unused_rows = 0, np.array(self.unused_rows, int)
        for block in read_blocks(self.path) if self.path else self.blocks or ():
            rows = np.arange(first_row, first_row := first_row + len(block.digests))
            yield block.select_clips(~np.isin(rows, unused_rows))


@dataclass
class RunRecord:
    registry: HeldOutRegistry
    training_audio: list[TrainingAudio]  # of this run, in the order of data.train
    inherited_audio: list[TrainingAudio] = field(default_factory=list)
    table_fingerprints: list[str] = field(default_factory=list)  # of the tables that `registry` was made of
    is_stored: bool = False


def is_allowed_path(path: str) -> bool:
    """Say whether a path that a run has stored may be opened. A run must not send us to any address that it likes."""
    return not storage.is_url(path) or path.startswith(("gs://", "s3://"))


def write_run_record(run_dir: str, record: RunRecord) -> None:
    """Write the index last, so that it names only whole files."""
    directory, entries = storage.join(run_dir, DIRECTORY), []
    for number, audio in enumerate([*record.training_audio, *record.inherited_audio]):
        path = _store_fingerprints(audio, storage.join(directory, f"trained-{number}.npy"))
        entries.append(vars(audio) | {"path": path, "blocks": None})
    held_out = record.registry.fingerprinted_clips
    index = {"format": _FORMAT, "tables": record.table_fingerprints, "own_count": len(record.training_audio)}
    index |= {"audio": entries, "clips": [[getattr(x.clip, name) for name in _CLIP_FIELDS] for x in held_out]}
    content, header = io.BytesIO(), np.frombuffer(json.dumps(index, default=dict).encode(), np.uint8)
    write_arrays(content, [header, *FingerprintBlock.from_clips([each.fingerprint for each in held_out])])
    storage.write_bytes(storage.join(directory, _INDEX), content.getvalue())


def _store_fingerprints(audio: TrainingAudio, destination: str) -> str | None:
    """Return the path by which the index names the fingerprints: relative if they are in the run's directory."""
    if audio.blocks is not None:
        with storage.writing(destination) as file:
            write_blocks(file, audio.blocks)
    elif not audio.path or not audio.has_fingerprints or (storage.size(audio.path) or 0) > _MAX_COPIED_BYTES:
        return audio.path
    elif audio.path != destination:
        with storage.open_binary(audio.path) as source, storage.writing(destination) as file:
            shutil.copyfileobj(source, file)
    return posixpath.basename(destination)


def read_run_record(run_dir: str, sample_rate: int) -> RunRecord | None:
    """Return None for a run that has none: one of an earlier release, or a checkpoint that was copied alone."""
    directory = storage.join(run_dir, DIRECTORY)
    if not storage.is_file(path := storage.join(directory, _INDEX)):
        return None
    try:
        header, *arrays = read_arrays(path)
        if (index := json.loads(header.tobytes()))["format"] > _FORMAT:
            raise W2vError(f"{path} has format {index['format']}, from a newer release. Upgrade w2v_xla to open it.")
        clips = [Clip(**dict(zip(_CLIP_FIELDS, values))) for values in index["clips"]]
        held_out = list(map(HeldOutClip, clips, FingerprintBlock(*arrays).split_clips()))
        audio = [_resolve_path(TrainingAudio(**entry), directory) for entry in index["audio"]]
        registry, count = HeldOutRegistry(sample_rate, stored_clips=held_out), index["own_count"]
        return RunRecord(registry, audio[:count], audio[count:], index["tables"], is_stored=True)
    except (ValueError, KeyError, TypeError) as error:
        raise W2vError(f"{path} is damaged ({error!r}). Restore it or delete it.") from None


def _resolve_path(audio: TrainingAudio, directory: str) -> TrainingAudio:
    path = storage.join(directory, audio.path) if audio.path and is_allowed_path(audio.path) else None
    return dataclasses.replace(audio, path=path)
