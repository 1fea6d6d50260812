"""Reads and appends to a directory's record: a JSON line for each version of each output file in that directory."""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.outputs.info import OutputInfo, build_text_matcher

RECORD_NAME = ".w2v-outputs"


class Entry(NamedTuple):
    name: str
    checksum: str
    command: str
    text_source: str | None = None
    cache_key: str | None = None
    recording: str | None = None
    text_hashes: str = ""


class Record:
    """Entries are appended before their file is renamed into place, so a kill leaves no output unrecorded."""

    def __init__(self, path: str, content: bytes):
        self.path, self.versions = path, defaultdict[str, list[Entry]](list)
        self._drafts_by_checksum = dict[str, Entry]()
        for line in content.splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A kill or a full disk truncated the line.
                self._index_entry(Entry(**json.loads(line)))

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts_by_checksum)

    def append_entry(self, entry: Entry) -> None:
        if self.versions[entry.name][-1:] != [entry]:
            fields = {key: value for key, value in entry._asdict().items() if value}
            storage.append_bytes(self.path, f"\n{json.dumps(fields)}".encode())
            self._index_entry(entry)

    def find_by_name(self, path: str) -> OutputInfo | None:
        """Return the version that `path` equals, or else the latest version of that name as edited."""
        if not (versions := self.versions.get(os.path.basename(path))) or not storage.is_file(path):
            return None
        checksum = storage.checksum(path)
        entry = next((entry for entry in reversed(versions) if entry.checksum == checksum), None)
        if entry is not None:
            return _build_info(entry, False, entry.text_hashes)
        # The edit may have begun from any version.
        return _build_info(versions[-1], True, "".join(version.text_hashes for version in versions))

    def find_renamed(self, path: str) -> OutputInfo | None:
        """Return the unedited draft that was renamed to `path` within the directory."""
        if not self._drafts_by_checksum or not storage.is_file(path):
            return None
        entry = self._drafts_by_checksum.get(storage.checksum(path))
        if entry is None or storage.is_file(storage.join(os.path.dirname(path), entry.name)):
            return None
        return _build_info(entry, False, entry.text_hashes)

    def _index_entry(self, entry: Entry) -> None:
        self.versions[entry.name].append(entry)
        if entry.text_hashes:
            self._drafts_by_checksum[entry.checksum] = entry


def load_record(directory: str) -> Record:
    path = storage.join(directory, RECORD_NAME)
    return Record(path, storage.read_if_present(path))


def load_copy_record(audio_directory: str) -> Record:
    """Load the record of drafts that the user may copy beside the recordings in `audio_directory`.

    It is in the user's cache directory, because a command does not write to its input directories.
    """
    resolved = audio_directory if storage.is_url(audio_directory) else os.path.realpath(audio_directory)
    path = storage.cache_folder() / "outputs" / hashlib.sha256(os.fsencode(resolved)).hexdigest()[:32]
    return Record(str(path), path.read_bytes() if os.access(path, os.R_OK) else b"")


def _build_info(entry: Entry, is_edited: bool, text_hashes: str) -> OutputInfo:
    text_matcher = build_text_matcher(text_hashes)
    return OutputInfo(entry.command, is_edited, entry.text_source, entry.cache_key, entry.recording, text_matcher)
