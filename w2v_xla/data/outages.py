"""Tells a file that has been deleted from one whose storage is away: both answer "no such file"."""

import contextlib
import os
import posixpath

import numpy as np

from w2v_xla import storage
from w2v_xla.data.decoders.base import MissingAudio
from w2v_xla.data.table import ClipTable, evenly_spread

_OTHER_FILES_TRIED = 8


def raise_if_outage(table: ClipTable, clip: int, missing: MissingAudio, seen: np.ndarray | None = None) -> None:
    """Raises StorageFault unless the storage shows that it is there, and only this file is not.

    `seen` has the clips that opened earlier. A first scan has none, and knows only that the root or folder was there.
    """
    path = table.path(clip)
    if missing.refused:
        is_outage = seen is not None or storage.is_url(path)  # A local file may have been forbidden all along.
    elif seen is None:
        is_outage = not (storage.is_folder(table.root) if table.lines[clip] else _has_entries(posixpath.dirname(path)))
    else:
        others = map(table.file, evenly_spread(seen[seen != clip], _OTHER_FILES_TRIED).tolist())
        there = list(map(storage.is_file, others))
        is_outage = bool(table.byte_range(clip)) or 2 * sum(there) < len(there) or _folder_is_away(table, path, seen)
    if is_outage:
        raise storage.StorageFault(
            f"{path}: {missing}, and that looks like a fault of its storage. "
            "If it is gone for good, set data.skip_missing=true, or give w2v-manifest --skip-missing"
        )


def _folder_is_away(table: ClipTable, path: str, seen: np.ndarray) -> bool:
    """Says whether the file's folder is empty or gone, and not merely one that was deleted before the run began."""
    if os.path.islink(path):
        return not _has_entries(posixpath.dirname(os.path.realpath(path)))
    lost, folder = None, posixpath.dirname(path)
    while not _has_entries(folder):
        lost, folder = folder, posixpath.dirname(folder)
        if folder.endswith(":") or folder == lost or f"{table.root}/".startswith(f"{lost}/"):
            return True
    if lost is None:
        return False
    # A disk that is not mounted leaves an empty folder, or a link that leads nowhere.
    return os.path.lexists(lost) or any(table.path(clip).startswith(f"{lost}/") for clip in seen.tolist())


def _has_entries(folder: str) -> bool:
    if storage.is_url(folder):
        return storage.is_folder(folder)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return next(entries, None) is not None
    return False
