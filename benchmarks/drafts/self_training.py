"""One round of self-training with the small model, by the commands of the walkthrough."""

import itertools
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gain.corpus import write_corpora
from benchmarks.processes import our_command
from benchmarks.recognisers import error_rates, train

LABELLED_SECONDS = 1_200
SEEDS = (1, 2, 3, 4)
_ONE_CORE = {"OMP_NUM_THREADS": "1"}


def self_training(folder: Path, speech: Path, overrides: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
    """Returns each seed's results. Every step resumes, so a second start in the same folder goes on."""
    write_manifests(speech, folder / "data")
    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(lambda seed: (f"seed {seed}", _one_round(folder, seed, overrides)), SEEDS))


def write_manifests(speech: Path, data: Path) -> None:
    """Divides the speakers as the pretraining benchmark does, with 20 minutes of labels and the rest without."""
    write_corpora(speech, data)
    lines = (data / "labelled.jsonl").read_text().splitlines(keepends=True)
    seconds = itertools.accumulate(json.loads(line)["duration"] for line in lines)
    labelled = [line for line, total in zip(lines, seconds) if total <= LABELLED_SECONDS]
    others = [json.loads(x) for x in (data / "unlabelled.jsonl").read_text().splitlines(True) if x not in labelled]
    (data / "labelled.jsonl").write_text("".join(labelled))
    (data / "unlabelled.jsonl").write_text("".join(json.dumps(row | {"text": None}) + "\n" for row in others))


def _one_round(folder: Path, seed: int, overrides: tuple[str, ...]) -> dict[str, Any]:
    data, labelled = folder / "data", folder / "data/labelled.jsonl"

    def fine_tune(name: str, *settings: str) -> float:
        run, common = folder / f"{name}-{seed}", (f"data.valid={data}/tuning.jsonl", "data.num_workers=0")
        train("ctc_small", run, *common, f"train.seed={seed}", *overrides, *settings, environment=_ONE_CORE)
        return error_rates(run, data / "test.jsonl", "--best", environment=_ONE_CORE)["cer"]

    def listing(least: float) -> list[dict[str, Any]]:
        options = ("--best", "--device=cpu", "--format=listing", f"--min-confidence={least}", "--out", heard)
        command = our_command("transcribe", folder / f"first-{seed}", data / "unlabelled.jsonl", *options)
        subprocess.run(command, check=True, env=os.environ | _ONE_CORE)
        return list(map(json.loads, (heard / "train.jsonl").read_text().splitlines()))

    first, heard = fine_tune("first", f"data.train={labelled}"), folder / f"heard-{seed}"
    least = statistics.median(row["confidence"] for row in listing(0))  # So small a model is sure of nothing.
    minutes = sum(row["duration"] for row in listing(least)) / 60
    second = fine_tune("second", f"data.train=[{labelled},{heard}]")
    return {"first_cer": first, "second_cer": second, "min_confidence": least, "minutes": minutes}
