"""Caches each finished clip's result in the output directory, so that no clip goes through the model twice."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.inference.transcripts import Utterance, Word

JOURNAL = ".journal"


class Result(NamedTuple):
    """Holds the outcome of one clip. Its times count from the clip's start."""

    seconds: float
    utterances: list[Utterance]
    remarks: list[str]
    unaligned_length: int = 0  # the number of characters in the lines that were not aligned


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class Journal:
    """Only ever adds lines to its file, so a kill costs the last one at most. Results stay there, not in memory."""

    def __init__(self, directory: Path):
        self._path, self._offsets = directory / JOURNAL, dict[str, int]()
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            while line := file.readline():
                with contextlib.suppress(ValueError, KeyError, TypeError):  # The line is truncated, or not a result.
                    self._offsets[json.loads(line)["key"]] = file.tell() - len(line)

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Result:
        with open(self._path, "rb") as file:
            file.seek(self._offsets[key])
            seconds, rows, *other_fields = json.loads(file.readline())["result"]
        utterances = [
            Utterance(text, start, end, tuple(Word(*word) for word in words), *speaker)
            for text, start, end, words, *speaker in rows
        ]
        return Result(seconds, utterances, *other_fields)

    def __setitem__(self, key: str, result: Result) -> None:
        fields = [result.seconds, list(map(dataclasses.astuple, result.utterances)), *result[2:]]
        line = json.dumps({"key": key, "result": fields}).encode()
        storage.append_bytes(str(self._path), b"\n" + line)  # The previous line may be truncated.
        self._offsets[key] = self._path.stat().st_size - len(line)
