"""What the benchmarks of error rates share: the validation clips' texts, and our commands to train and to score."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.processes import our_command, run_logged


def valid_transcripts(speech: Path) -> dict[str, str]:
    """Returns the text of each clip, by its path within valid/."""
    return dict(line.split("\t") for line in (speech / "valid-transcripts.tsv").read_text().splitlines())


def train(preset: str, run: Path, *arguments: Any, environment: dict[str, str] | None = None) -> float:
    """Runs w2v-train on the CPU, and returns the wall seconds."""
    command = our_command("train", "--config", preset, "--device=cpu", f"run_dir={run}", *arguments)
    return run_logged(command, run, environment)


def error_rates(
    model: str | Path, data: Path, *options: str, environment: dict[str, str] | None = None
) -> dict[str, float]:
    """Without --best they are of the last checkpoint."""
    command = our_command("evaluate", model, "--data", data, "--json", "--device=cpu", "--precision=fp32", *options)
    results = json.loads(subprocess.check_output(command, env=os.environ | (environment or {})))
    return {key: results[key] for key in ("wer", "cer", "letter_loss")}
