"""The checkpoint format: a folder of safetensors files, made whole by a checkpoint.json that is written last.

Each part has a file, such as model.safetensors. State that several processes hold has a file for each of them, such as
model.3.safetensors, with the pieces that pieces.py names. upgrade.py reads formats 1 and 2.
"""

import json
import re
import zlib
from dataclasses import asdict
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.contents import Checkpoint, Progress, State
from w2v_xla.checkpoint.pieces import join_pieces
from w2v_xla.checkpoint.tensor_files import open_safetensors, size_and_checksum
from w2v_xla.checkpoint.upgrade import upgraded_index, upgraded_name
from w2v_xla.config import Config
from w2v_xla.config.build import build_config
from w2v_xla.errors import W2vError
from w2v_xla.lazy import LazyTensor

FORMAT_VERSION = 3
INDEX = "checkpoint.json"
PARTS = ("model", "optimizer", "ema")
# The size and the checksum of each file, by its name without the suffix.
Files = dict[str, dict[str, int]]


class DamagedCheckpoint(W2vError):
    pass


def write_index(folder: str, config: Config, progress: Progress, files: Files) -> None:
    index = {"format": FORMAT_VERSION, "files": files, "progress": asdict(progress), "config": config.flat()}
    _write_index(folder, index)


def amend_checkpoint(path: str, progress: Progress) -> None:
    """Records what validation made of weights that were saved before it."""
    _write_index(path, _read_index(path) | {"progress": asdict(progress)})


def _write_index(folder: str, index: dict[str, Any]) -> None:
    storage.write_bytes(storage.join(folder, INDEX), json.dumps(index | {"crc32": _checksum(index)}, indent=1).encode())


def _checksum(index: dict[str, Any]) -> int:
    """Hashes the values, whatever their layout. Later formats must keep this rule, or they read as damaged here."""
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _read_index(path: str) -> dict[str, Any]:
    index = dict(json.loads(storage.read_bytes(storage.join(path, INDEX))))
    has_checksum = "crc32" in index
    if has_checksum and index.pop("crc32") != _checksum(index):
        newer = " If a newer release wrote it: Upgrade w2v_xla." * (
            index.get("format") not in range(FORMAT_VERSION + 1)
        )
        raise DamagedCheckpoint(f"{path} is damaged: its {INDEX} does not match its checksum.{newer}")
    if index["format"] > FORMAT_VERSION:
        raise W2vError(f"{path} has format {index['format']}, from a newer release. Upgrade w2v_xla to open it.")
    return upgraded_index(index, has_checksum)


def read_checkpoint(path: str, parts: tuple[str, ...] = PARTS, share: slice = slice(None)) -> Checkpoint:
    """Opens a checkpoint, whose tensors stay in their files. `share` says which files have their checksums compared."""
    try:
        index = _read_index(path)
        progress, config = Progress(**index["progress"]), _stored_config(path, index)
        stems = {part: [stem for stem in index["files"] if re.fullmatch(rf"{part}(\.\d+)?", stem)] for part in parts}
        for stem in [stem for part in parts for stem in stems[part]][share]:
            if size_and_checksum(storage.join(path, f"{stem}.safetensors")) != index["files"][stem]:
                raise DamagedCheckpoint(f"{path} is damaged: {stem}.safetensors does not match its size and checksum.")
        tensors = {part: _open_part(path, stems[part], index["format"]) for part in parts}
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error.filename or error} is missing.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: its {INDEX} cannot be read ({error!r}).") from None
    return Checkpoint(path, config, progress, State(tensors.pop("model", {}), **tensors))


def _stored_config(path: str, index: dict[str, Any]) -> Config:
    try:
        return build_config((INDEX, dict(index["config"])), stored=True)
    except W2vError as error:
        if index["format"] == 1:  # Later formats have a checksum, which has matched.
            raise DamagedCheckpoint(f"{path} is damaged: {error}") from None
        raise W2vError(f"{path} is intact, but needs custom code or a newer release of w2v_xla: {error}") from None


def _open_part(path: str, stems: list[str], stored_format: int) -> dict[str, LazyTensor]:
    try:
        files = [open_safetensors(storage.join(path, f"{stem}.safetensors")) for stem in stems]
        return join_pieces(
            (upgraded_name(name, stored_format), piece) for file in files for name, piece in file.items()
        )
    except ValueError as error:
        raise DamagedCheckpoint(f"{path} is damaged: among the files of {stems[0]}, {error}.") from None
