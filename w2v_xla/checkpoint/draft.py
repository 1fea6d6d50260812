"""A checkpoint on its way to the storage. Each process writes and sends its own files, and the first commits them."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Mapping
from typing import IO

from w2v_xla import storage
from w2v_xla.checkpoint.format import Files
from w2v_xla.checkpoint.pieces import is_piece
from w2v_xla.checkpoint.tensor_files import write_safetensors
from w2v_xla.errors import RunFailed
from w2v_xla.lazy import Source


class Draft:
    """Only `write` needs the device's tensors. Any step may be tried again after a fault of the storage."""

    def __init__(self, path: str):
        self.path, self.is_remote = path, storage.is_url(path)
        # Object stores have no atomic rename; there the index alone marks the checkpoint as whole.
        self.folder = path if self.is_remote else path + ".partial"
        self.unsent: dict[str, IO[bytes]] = {}

    def clear(self) -> None:
        storage.remove(self.folder)

    def write(self, parts: Mapping[str, Mapping[str, Source]], process: int) -> Files:
        """Writes to a local disk, a tensor at a time. `parts` has this process's pieces, by their names."""
        self.close()
        files = {}
        for part, tensors in parts.items():
            if tensors:
                stem = f"{part}.{process}" if process or any(map(is_piece, tensors)) else part
                file = self.unsent[self._path(stem)] = self._open(stem)
                files[stem] = write_safetensors(file, tensors)
                file.flush()
        return files

    def send(self) -> None:
        for path, file in list(self.unsent.items()):
            if self.is_remote:
                file.seek(0)
                storage.upload(f"/dev/fd/{file.fileno()}", path)
            else:
                os.fsync(file.fileno())
            self.unsent.pop(path).close()

    def check_arrived(self, files: Files) -> None:
        for stem, expected in files.items():
            if storage.size(self._path(stem)) != expected["bytes"]:
                raise RunFailed(
                    f"Another process wrote {self._path(stem)}, but this one does not see it there, so the run cannot "
                    "save. Put run_dir on storage that all machines share, such as gs://."
                )

    def commit(self) -> None:
        """Moves a local folder, which must have its index by now, to its final name."""
        if not self.is_remote:
            if storage.is_folder(self.folder):
                storage.remove(self.path)
                os.rename(self.folder, self.path)
            storage.sync_folder(posixpath.dirname(self.path))

    def discard(self) -> None:
        """Removes the draft to give its space back, if the storage allows."""
        with contextlib.suppress(OSError):
            self.clear()

    def close(self) -> None:
        while self.unsent:
            with contextlib.suppress(OSError):  # On a full disk it fails again.
                self.unsent.popitem()[1].close()

    def _path(self, stem: str) -> str:
        return storage.join(self.folder, f"{stem}.safetensors")

    def _open(self, stem: str) -> IO[bytes]:
        if self.is_remote:  # It has no name, so not even a kill leaves its gigabytes behind.
            return tempfile.TemporaryFile()
        os.makedirs(self.folder, exist_ok=True)
        return open(self._path(stem), "wb")
