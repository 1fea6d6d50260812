"""How soon the commands answer when there is no work to do."""

import importlib.metadata
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import fairseq_python

_FLAGS = {"help_seconds": ("--help", 0), "mistyped_flag_seconds": ("--no-such-flag", 2)}
_REPEATS = 5


def start_times(folder: Path) -> dict[str, Any]:
    """Of each tool's slowest command."""
    ours = importlib.metadata.distribution("w2v_xla").entry_points
    tools = {
        "w2v_xla": [Path(sys.executable).with_name(entry.name) for entry in ours],
        "fairseq": [fairseq_python().with_name("fairseq-hydra-train")],
    }
    return {
        tool: {key: max(_median_seconds(each, *case, folder) for each in commands) for key, case in _FLAGS.items()}
        for tool, commands in tools.items()
    }


def _median_seconds(command: Path, flag: str, status: int, folder: Path) -> float:
    seconds = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        answer = subprocess.run([command, flag], cwd=folder, capture_output=True, text=True)
        seconds.append(time.perf_counter() - start)
        if answer.returncode != status:
            sys.exit(f"error: {command.name} {flag} ended with status {answer.returncode}: {answer.stderr}")
    return statistics.median(seconds)
