"""The transcribed clips of the sample of LibriSpeech, as a manifest's rows."""

from pathlib import Path

from benchmarks.gain.corpus import Row, clip_row, transcribed_rows
from benchmarks.recognisers import valid_transcripts


def training_clips(speech: Path) -> list[Row]:
    return [row for speaker in sorted((speech / "transcribed").iterdir()) for row in transcribed_rows(speaker)]


def validation_clips(speech: Path) -> list[Row]:
    return [clip_row(speech / "valid" / name, text) for name, text in valid_transcripts(speech).items()]
