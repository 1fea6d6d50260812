"""Gives the bytes of one recording, with the storage's faults kept apart from the file's."""

import contextlib
import errno
import io
import os
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import IO, Any

from w2v_xla import storage
from w2v_xla.data.decoders import parquet_rows, ranges
from w2v_xla.data.decoders.address import address_of
from w2v_xla.data.decoders.base import BadAudio, MissingAudio

_remembered: dict[Hashable, Any] = {}
_WORTH_REMEMBERING, _MAX_REMEMBERED = 1 << 18, 8_192


class Source:
    """Gives decoders a file to call back into. They would take an exception for its end, so that is kept here."""

    def __init__(self, path: str, file: IO[bytes], part: range | None = None):
        self.path, self._file = path, file
        self.fault: Exception | None = None
        self._start, self.size = (0, file.seek(0, os.SEEK_END)) if part is None else (part.start, len(part))
        self.descriptor = file.fileno() if isinstance(file, io.FileIO) and part is None else None
        self.seek(0)
        is_named = isinstance(file, io.FileIO) and isinstance(file.name, str)
        self.local_name = file.name if is_named else ""  # as spelt on the disk

    def read(self, count: int = -1) -> bytes:
        left = self.size - self.tell()
        if self.fault is None:
            try:
                with storage.client_errors(self.path):
                    return self._file.read(left if count < 0 else min(count, left))
            except Exception as error:
                self.fault = error
        return b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = min(max(0, offset + (0, self.tell(), self.size)[whence]), self.size)
        return self._file.seek(self._start + position) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def peek(self, offset: int, count: int) -> bytes:
        position = self.tell()
        self.seek(offset)
        content = self.read(count)
        self.seek(position)
        return content

    def part(self, part: range) -> "Source":
        """Returns those bytes as a file of their own. It shares this one's position, and moves it to their start."""
        return Source(self.path, self._file, range(self._start + part.start, self._start + part.stop))

    def remembered[Found](self, what: Hashable, size: int, find: Callable[[], Found]) -> Found:
        """Returns `find()`, which reads `size` bytes of the file. If those are many, the process keeps the result."""
        if size <= _WORTH_REMEMBERING:
            return find()
        key = (what, self.path, self.size, zlib.crc32(self.peek(0, 1 << 16)))
        found = _remembered[key] if key in _remembered else find()
        if len(_remembered) < _MAX_REMEMBERED:
            _remembered[key] = found
        return found

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise storage.StorageFault(str(self.fault) if storage.is_url(self.path) else f"{self.path}: {self.fault}")


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    """Opens a file or a URL, or a part of one. A fault of the storage overrides any verdict on the file."""
    file_path, part, row = address_of(path)
    with contextlib.ExitStack() as stack:
        content = ranges.download(path)
        if content is None:
            file = stack.enter_context(_open(file_path))
            source = Source(path, file)
            if part is not None:
                if part.stop > source.size:
                    raise BadAudio("its offset and length run past the end of the archive")
                source = Source(path, file, part)
            stack.callback(source.raise_fault)
            if row is not None:
                content = parquet_rows.audio_bytes(file_path, source.size, row)
            elif part is not None and len(part) <= ranges.MAX_BYTES:
                content = source.read()
        if content is not None:
            source = Source(path, stack.enter_context(_in_memory(content)))
        if source.size == 0:
            raise BadAudio("the file is empty")
        yield source


def _in_memory(content: bytes) -> IO[bytes]:
    """Returns a file with a descriptor, which libsndfile decodes without Python, leaving that to the downloads."""
    if not hasattr(os, "memfd_create"):
        return io.BytesIO(content)
    file = io.FileIO(os.memfd_create("clip"), "r+")
    file.write(content)
    return file


def _open(path: str) -> IO[bytes]:
    if "\0" in path:
        raise BadAudio("there is no such file")
    try:
        if storage.is_url(path):
            return storage.open_binary(path, block_size=1 << 20)
        return io.FileIO(storage.absolute(path))  # Unbuffered, so that it shares its position with libsndfile.
    except OSError as error:
        if error.errno in storage.NOT_THERE:
            if not path.isascii() and (other := storage.as_spelt(path)) not in (None, path):
                return _open(str(other))
            raise MissingAudio(f"there is no such file{hint_at_spelling(path)}") from None
        if isinstance(error, PermissionError | storage.AccessRefused):
            raise MissingAudio(f"access to it is refused ({error.__cause__ or error.strerror})", refused=True) from None
        if error.errno == errno.EISDIR:
            raise BadAudio("it is a folder") from None
        raise (error if storage.is_url(path) else storage.StorageFault(f"{path}: {error.strerror or error}")) from None


def hint_at_spelling(name: str) -> str:
    """Returns a remark on a name that looks right and leads nowhere, or an empty string."""
    unseen = next((character for character in name if not character.isprintable()), None)
    if unseen is None:
        return ""
    if "\udc80" <= unseen <= "\udcff":
        return " (its name is not UTF-8: save the manifest as UTF-8)"
    return f" (its name holds the invisible character U+{ord(unseen):04X})"
