"""Finds the provenance of a file in the records, in the file itself, or in an earlier release's records."""

import functools
import os
import posixpath
import time

from w2v_xla import storage
from w2v_xla.outputs.embedded import find_embedded, find_evaluation_rows
from w2v_xla.outputs.info import OutputInfo
from w2v_xla.outputs.migration import LegacyRecords
from w2v_xla.outputs.record import Record, load_copy_record, load_record

_URL_CACHE_SECONDS = 60
_CACHED_DIRECTORY_COUNT = 256


class DirectoryIndex:
    """Holds the records of one directory as they were when first read."""

    def __init__(self, directory: str):
        self.record, self.copy_record = load_record(directory), load_copy_record(directory)
        self.legacy_records = get_legacy_records(directory)
        # Users make a split by moving some recordings, with their drafts, into a subdirectory.
        parent = posixpath.dirname(directory)
        is_top = parent == directory or storage.is_url(directory)
        inherited = [] if is_top else _load_index(parent, _get_version(parent)).draft_records
        self.draft_records: list[Record] = [
            *(each for each in (self.record, self.copy_record) if each.has_drafts),
            *inherited,
        ]

    def find_output(self, path: str) -> OutputInfo | None:
        info = self.record.find_by_name(path)
        if info is not None and not info.is_edited:
            return info
        # A file that differs from the recorded one may be another output that was copied over it.
        others = (
            find_embedded,
            self.legacy_records.find_output,
            self.record.find_renamed,
            self.copy_record.find_by_name,
            self._find_moved_draft,
        )
        for find in others:
            if (other := find(path)) is not None and not other.is_edited and (info is None or other.text_source):
                return other
            info = info or other
        return info or find_evaluation_rows(path)

    def _find_moved_draft(self, path: str) -> OutputInfo | None:
        infos = (record.find_by_name(path) for record in self.draft_records)
        return next((info for info in infos if info and info.text_source and not info.is_edited), None)


def find_output(path: str) -> OutputInfo | None:
    """Return the provenance of the file at `path`, or None if no command wrote it."""
    path = storage.absolute(path)
    if not storage.is_url(path) and os.path.islink(path):
        return _find_in_directory(os.path.realpath(path)) or _find_in_directory(path)
    return _find_in_directory(path)


def clear_cache() -> None:
    _load_index.cache_clear()
    _load_legacy_records.cache_clear()


def get_legacy_records(directory: str) -> LegacyRecords:
    return _load_legacy_records(directory, _get_version(directory))


def _find_in_directory(path: str) -> OutputInfo | None:
    directory = posixpath.dirname(path)
    return _load_index(directory, _get_version(directory)).find_output(path)


def _get_version(directory: str) -> int:
    """Return a number that changes when a file is created in `directory`. For a URL it changes with the time."""
    if storage.is_url(directory):
        return int(time.monotonic() / _URL_CACHE_SECONDS)
    try:
        return os.stat(directory).st_ctime_ns
    except OSError:
        return 0


@functools.lru_cache(_CACHED_DIRECTORY_COUNT)
def _load_index(directory: str, version: int) -> DirectoryIndex:
    return DirectoryIndex(directory)


@functools.lru_cache(_CACHED_DIRECTORY_COUNT)
def _load_legacy_records(directory: str, version: int) -> LegacyRecords:
    return LegacyRecords(directory, get_legacy_records)
