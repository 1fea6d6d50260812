"""The one way in which every tool's updates are timed. It runs in each tool's own process and environment."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


def read_job() -> dict[str, Any]:
    """The waveforms [rows, samples] lie beside the job's file."""
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    return job | {"folder": path.parent, "waveforms": torch.from_numpy(np.load(path.with_name("waveforms.npy")))}


def write_result(job: dict[str, Any], result: dict[str, Any]) -> None:
    (job["folder"] / "result.json").write_text(json.dumps(result))


def wait_for_turn() -> None:
    """Standard input is a two-way line to processes.run_sides."""
    os.write(0, b".")
    if not os.read(0, 1):
        sys.exit("The benchmark has ended.")


def time_updates(job: dict[str, Any], update: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """The median over job["updates"], after job["warm_up"] updates in which graphs compile.

    `update` returns a small weight. Reading that waits for any device to finish.
    """
    seconds = []
    for _ in range(job["warm_up"] + job["updates"]):
        wait_for_turn()
        start = time.perf_counter()
        update().detach().cpu()
        seconds.append(time.perf_counter() - start)
    # getrusage's ru_maxrss would include the parent's peak.
    peak = torch.cuda.max_memory_allocated() if job["device"] == "cuda" else proc_bytes("self/status", "VmHWM")
    audio_seconds = job["waveforms"].numel() / 16_000
    return {
        "audio_seconds_per_second": audio_seconds / statistics.median(seconds[job["warm_up"] :]),
        "peak_memory_bytes": peak,
        "each_update_seconds": seconds,
    }


def proc_bytes(proc_file: str, prefix: str) -> int:
    lines = Path("/proc", proc_file).read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(prefix))


def made_up_labels(rows: int, samples: int) -> np.ndarray:
    """[rows, letters], at 15 letters a second. They leave out the symbols that any tool keeps for itself."""
    return np.random.default_rng(0).integers(4, 28, (rows, 15 * samples // 16_000))


def spelt_out_weight_norm(direction: torch.Tensor, magnitude: torch.Tensor, dim: int) -> torch.Tensor:
    """For the other tools on XLA, where PyTorch's own falls back to the CPU."""
    return direction * (magnitude * direction.square().sum((0, 1), keepdim=True).rsqrt())
