"""Recognizes the outputs of release 0.3, in which each command had a record of its own."""

import contextlib
import functools
import hashlib
import itertools
import json
import posixpath
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from w2v_xla import storage
from w2v_xla.outputs.info import OutputInfo, normalize_text

_PAGE_START = b"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>"""
_CLIPS_COMMENT = b"<!-- clips.jsonl "
# That release's w2v-transcribe split at every pause of 0.8 s, and elsewhere only to stay within 15 s.
_PAUSE_SECONDS, _MAX_UTTERANCE_SECONDS = 0.8, 14


class _Draft(NamedTuple):
    checksum: str
    cache_key: str
    is_aligned: bool


class LegacyRecords:
    """Holds the records that may describe the files in `directory`: its own and those of its ancestors."""

    def __init__(self, directory: str, get_records: Callable[[str], "LegacyRecords"]):
        self.directory, parent = directory, posixpath.dirname(directory)
        has_parent = parent != directory and storage.is_url(parent) == storage.is_url(directory)
        self._parent = get_records(parent) if has_parent else None

    def find_output(self, path: str) -> OutputInfo | None:
        name = posixpath.basename(path)
        if name in ("lm.json", "lm.arpa", "lm.bin"):
            return _find_language_model(path)
        if name == "clips.jsonl" or name.endswith((".html", ".htm")):
            return _find_report(path)
        for records in self._nonempty_records:
            drafts = records._drafts.get(path[len(records.directory) :].lstrip("/"))
            if drafts and storage.is_file(path):
                return records._build_draft_info(path, drafts)
            is_features = name.endswith(".npy") and records._feature_keys and storage.is_file(path)
            if is_features and (cache_key := records._feature_keys.get(storage.checksum(path))):
                return OutputInfo("w2v-features", False, cache_key=cache_key)
        return None

    @functools.cached_property
    def _nonempty_records(self) -> list["LegacyRecords"]:
        own_records = [self] if self._drafts or self._feature_keys else []
        return own_records + (self._parent._nonempty_records if self._parent else [])

    @functools.cached_property
    def _feature_keys(self) -> dict[str, str]:
        lines = (line.decode(errors="replace").rpartition(" ") for line in self._read_lines(".checksums"))
        return {checksum: cache_key for cache_key, _, checksum in lines}

    @functools.cached_property
    def _drafts(self) -> dict[str, list[_Draft]]:
        """A draft's line follows the results that were computed for it. If there are none, it reused earlier ones."""
        drafts, new_results = defaultdict[str, list[_Draft]](list), list[Any]()
        are_all_aligned = True
        for line in self._read_journal():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if "draft" not in (entry := json.loads(line)):
                    new_results.append(entry["result"])
                    continue
                is_aligned = any(map(_is_aligner_result, new_results)) if new_results else are_all_aligned
                are_all_aligned &= is_aligned
                drafts[entry["draft"]].append(_Draft(entry["checksum"], entry["recipe"], is_aligned))
                new_results = []
        return drafts

    @functools.cached_property
    def _texts(self) -> set[str]:
        """The journal does not say which results a draft contains, so these are the texts of all its drafts."""
        texts = set[str]()
        for line in self._read_journal():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                for text, *_, words in json.loads(line)["result"][1]:
                    texts.update(map(normalize_text, [text, *(word[0] for word in words)]))
        return texts

    def _build_draft_info(self, path: str, versions: list[_Draft]) -> OutputInfo:
        checksum = storage.checksum(path)
        draft = next((version for version in reversed(versions) if version.checksum == checksum), versions[-1])
        has_cues = path.endswith((".srt", ".vtt"))  # A cue is a part of an utterance.

        def has_text(text: str) -> bool:
            text = normalize_text(text)
            return text in self._texts or (has_cues and any(text in original for original in self._texts))

        command, text_source = ("w2v-align", "aligner") if draft.is_aligned else ("w2v-transcribe", "model")
        return OutputInfo(command, draft.checksum != checksum, text_source, draft.cache_key, text_matcher=has_text)

    def _read_journal(self) -> list[bytes]:
        """Return the lines up to that of the last draft. Later releases append only results."""
        lines = self._read_lines(".journal")
        return lines[: max((index + 1 for index, line in enumerate(lines) if line.startswith(b'{"draft"')), default=0)]

    def _read_lines(self, name: str) -> list[bytes]:
        with contextlib.suppress(PermissionError, storage.AccessRefused):  # An ancestor may belong to another user.
            return storage.read_if_present(storage.join(self.directory, name)).splitlines()
        return []


def _is_aligner_result(result: Any) -> bool:
    """The journal does not name the command. Return True only for a result that w2v-transcribe cannot have given."""
    _, utterances, warnings = result
    runs: list[list[Any]] = []  # of utterances with no pause between them
    for *_, words in utterances:
        if any(second[1] - first[2] > _PAUSE_SECONDS + 0.01 for first, second in itertools.pairwise(words)):
            return True
        if not runs or words[0][1] - runs[-1][-1][-1][2] > _PAUSE_SECONDS - 0.01:
            runs.append([])
        runs[-1].append(words)
    split_run_seconds = (run[-1][-1][2] - run[0][0][1] for run in runs if len(run) > 1)
    return bool(warnings) or any(seconds < _MAX_UTTERANCE_SECONDS for seconds in split_run_seconds)


def _find_language_model(path: str) -> OutputInfo | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        index = json.loads(storage.read_if_present(storage.join(posixpath.dirname(path), "lm.json")))
        if index["format"] == "w2v-lm 1" and storage.is_file(path):
            return OutputInfo("w2v-lm", not path.endswith(".json") and storage.checksum(path) != index["checksum"])
    return None


def _find_report(path: str) -> OutputInfo | None:
    is_clips = path.endswith(".jsonl")
    page = storage.read_if_present(storage.join(posixpath.dirname(path), "report.html") if is_clips else path)
    if not page.startswith(_PAGE_START) or not storage.is_file(path):
        return None
    if _CLIPS_COMMENT not in page:
        return None if is_clips else OutputInfo("w2v-report", False)
    is_edited = is_clips and hashlib.sha256(storage.read_bytes(path)).hexdigest()[:16].encode() not in page
    return OutputInfo("w2v-eval", is_edited)
