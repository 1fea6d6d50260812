"""Writes and records a command's output files, and never loses a file that is in the way."""

import contextlib
import enum
import functools
import itertools
import logging
import posixpath
from collections.abc import Callable, Iterator
from typing import IO

from w2v_xla import storage
from w2v_xla.errors import W2vError
from w2v_xla.outputs.info import OutputInfo, Provenance, hash_texts
from w2v_xla.outputs.lookup import DirectoryIndex, clear_cache
from w2v_xla.outputs.record import RECORD_NAME, Entry, load_copy_record

log = logging.getLogger(__name__)

_NO_PROVENANCE = Provenance()


class Overwrite(enum.Enum):
    """Selects the existing files that may be replaced. Each is backed up, unless its cache key is the same."""

    SAME_RESULT = enum.auto()  # the command's unedited output with the same cache key
    OWN_OUTPUT = enum.auto()  # any unedited output of the command
    ANY_FILE = enum.auto()


class OutputWriter:
    def __init__(self, command: str, overwrite: Overwrite = Overwrite.OWN_OUTPUT, always_back_up: bool = False):
        self.command, self.overwrite, self.always_back_up = command, overwrite, always_back_up
        self._get_index, self._get_copy_record = functools.cache(DirectoryIndex), functools.cache(load_copy_record)
        self._is_cache_writable = True

    def find_output(self, path: str) -> OutputInfo | None:
        path = storage.absolute(path)
        return self._get_index(posixpath.dirname(path)).find_output(path)

    def find_conflict(self, path: str, provenance: Provenance = _NO_PROVENANCE) -> str | None:
        """Return the reason why a file with `provenance` may not replace `path`, or None if it may."""
        if storage.is_folder(path):
            return "is a directory"
        if self.overwrite is Overwrite.ANY_FILE or not storage.is_file(path):
            return None
        if not provenance.text_source and not storage.size(path):  # An empty transcript, however, means silence.
            return None
        if (info := self.find_output(path)) is None:
            return f"exists and was not written by {self.command}"
        if info.is_edited:
            return f"was edited after {info.command} wrote it"
        if info.command != self.command and not (info.text_source and provenance.text_source):
            return f"is an output of {info.command}"
        if self.overwrite is Overwrite.SAME_RESULT and not _is_same_result(info, provenance):
            return f"is a different result of {info.command}"
        return None

    def validate_path(self, path: str, provenance: Provenance = _NO_PROVENANCE) -> None:
        if reason := self.find_conflict(path, provenance):
            raise W2vError(f"{path} {reason}, and would be overwritten. Choose another --out, or remove it.")

    def write_bytes(self, path: str, content: bytes, provenance: Provenance = _NO_PROVENANCE) -> None:
        with self.open_file(path, provenance) as file:
            file.write(content)

    @contextlib.contextmanager
    def open_file(self, path: str, provenance: Provenance = _NO_PROVENANCE) -> Iterator[IO[bytes]]:
        """Yield a temporary file, which replaces `path` atomically if the block succeeds."""
        with storage.writing(path) as file:
            yield file
            file.flush()
            self._prepare_replacement(path, file.name, provenance)

    def move_file(self, staged_path: str, path: str, provenance: Provenance = _NO_PROVENANCE) -> None:
        """Record the finished file at `staged_path`, and rename it to `path`."""
        self._prepare_replacement(path, staged_path, provenance)
        storage.move(staged_path, path)

    def _prepare_replacement(self, path: str, staged_path: str, provenance: Provenance) -> None:
        """Validate and back up `path`, and record the file at `staged_path`, which the caller then moves there."""
        checksum = storage.checksum(staged_path)
        self.validate_path(path, provenance)
        has_other_content = storage.size(path) and storage.checksum(path) != checksum
        if has_other_content and (self.always_back_up or not _is_same_result(self.find_output(path), provenance)):
            _back_up(path, storage.copy)
        self.record_file(path, checksum, provenance)

    def record_file(self, path: str, checksum: str, provenance: Provenance) -> None:
        """Record that the command wrote the content with `checksum` to `path`."""
        directory, name = posixpath.split(storage.absolute(path))
        entry = Entry(name, checksum, self.command, *provenance[:3], hash_texts(provenance.texts))
        for name in _list_copy_names(entry):
            self._record_expected_copy(entry._replace(name=name), directory)
        self._get_index(directory).record.append_entry(entry)
        clear_cache()

    def _record_expected_copy(self, entry: Entry, output_directory: str) -> None:
        """Record a draft under a name that a copy beside its recording may have, if no other file has that yet."""
        audio_directory = posixpath.dirname(entry.recording or "")
        if storage.is_url(audio_directory) or not self._is_cache_writable:
            return
        is_in_place = audio_directory == output_directory
        record = self._get_index(audio_directory).record if is_in_place else self._get_copy_record(audio_directory)
        if entry.name in record.versions or not storage.is_file(storage.join(audio_directory, entry.name)):
            try:
                record.append_entry(entry)
            except OSError as error:
                self._is_cache_writable = False
                log.warning(
                    f"Cannot write {record.path}: {error.strerror}. Copy {RECORD_NAME} along with any .txt, .srt or "
                    ".TextGrid draft, or set XDG_CACHE_HOME to a writable directory."
                )


def move_to_backup(path: str) -> None:
    """Rename `path` to the first unused name of `path`.old, `path`.old1 and so on."""
    _back_up(path, storage.move)


def _back_up(path: str, transfer: Callable[[str, str], None]) -> None:
    candidates = (storage.add_suffix(path, f".old{number or ''}") for number in itertools.count())
    transfer(path, backup_path := next(itertools.filterfalse(storage.is_file, candidates)))
    log.info(f"The earlier {path} is now {backup_path}.")


def _list_copy_names(entry: Entry) -> list[str]:
    """Return the names under which a draft would be read as its recording's transcript. Its own name is the last."""
    lab_names = [entry.name.removesuffix(".txt") + ".lab"] if entry.name.endswith(".txt") else []
    return [*lab_names, entry.name] if entry.recording else []


def _is_same_result(info: OutputInfo | None, provenance: Provenance) -> bool:
    return bool(info and not info.is_edited and info.cache_key and info.cache_key == provenance.cache_key)
