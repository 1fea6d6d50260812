"""Divides the sample of LibriSpeech by speaker, so that no stage hears those who choose or report a model."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import soundfile

from benchmarks.recognisers import valid_transcripts

LABELLED_SECONDS = 1_800
_TEST_EVERY = 5  # of the transcribed speakers

Row = dict[str, Any]


def write_corpora(speech: Path, folder: Path) -> dict[str, dict[str, float]]:
    """Writes the manifests `unlabelled`, `labelled`, `tuning` and `test`, and returns the size of each."""
    by_speaker = {speaker.name: transcribed_rows(speaker) for speaker in sorted((speech / "transcribed").iterdir())}
    test = [row for speaker in list(by_speaker)[::_TEST_EVERY] for row in by_speaker.pop(speaker)]
    tuning = [clip_row(speech / "valid" / name, text) for name, text in valid_transcripts(speech).items()]
    in_turn = [row for rows in itertools.zip_longest(*by_speaker.values()) for row in rows if row]
    seconds = itertools.accumulate(row["duration"] for row in in_turn)
    labelled = [row for row, total in zip(in_turn, seconds) if total <= LABELLED_SECONDS]
    known = {Path(row["audio_filepath"]).stem for row in in_turn}
    others = [clip_row(path) for path in sorted((speech / "train").glob("*.flac")) if path.stem not in known]
    unheard = _speakers([*test, *tuning])
    unlabelled = [row for row in in_turn + others if row["speaker"] not in unheard]

    corpora = {"unlabelled": unlabelled, "labelled": labelled, "tuning": tuning, "test": test}
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for row in [*unlabelled, *tuning, *test]:  # As WAV, since decoding would take a tenth of so small a model's time.
        copy = folder / "audio" / Path(row["audio_filepath"]).with_suffix(".wav").name
        soundfile.write(copy, *soundfile.read(row["audio_filepath"]))
        row["audio_filepath"] = str(copy)
    for name, rows in corpora.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        name: {"speakers": len(_speakers(rows)), "minutes": sum(row["duration"] for row in rows) / 60}
        for name, rows in corpora.items()
    }


def transcribed_rows(speaker: Path) -> list[Row]:
    return [
        clip_row(next(transcripts.parent.glob(f"{name}.*")), text)
        for transcripts in sorted(speaker.glob("*/*.trans.txt"))
        for name, text in (line.split(" ", 1) for line in transcripts.read_text().splitlines())
    ]


def clip_row(path: Path, text: str | None = None) -> Row:
    row = {"audio_filepath": str(path), "duration": soundfile.info(path).duration, "speaker": path.name.split("-")[0]}
    return row | ({"text": text} if text else {})


def _speakers(rows: Iterable[Row]) -> set[str]:
    return {row["speaker"] for row in rows}
