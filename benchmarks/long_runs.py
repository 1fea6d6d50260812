"""Seeded sequences of stops, kills, outages and resumes. Each must end as the unbroken run does.

The seed fixes the events and the update that each follows. Where in the next few milliseconds it lands is left to
the machine. The tests run a few sequences, and the benchmark hundreds.
"""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.loopback_s3 import FAULTS, LoopbackS3, loopback_s3
from benchmarks.processes import ROOT
from w2v_xla import storage
from w2v_xla.checkpoint.series import newest_checkpoint, saved_updates
from w2v_xla.cli import train as train_command
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.lazy import read
from w2v_xla.training.loop import Trainer
from w2v_xla.training.run_folder import read_metrics

UPDATES = 18
SETTINGS = (
    *(f"train.max_updates={UPDATES}", "train.log_every=4", "train.validate_every=6", "optimizer.ema_decay=0.9"),
    *("checkpoint.every_updates=5", "checkpoint.keep_last=1", "checkpoint.keep_every_updates=10"),
    "train.storage_timeout_seconds=0.6",
)
# What each event may make of a process. Any of them can come too late to matter.
STATUSES = {"stop": (75, 0), "kill": (-signal.SIGKILL, 0), "blip": (0, 1), "outage": (1, 0), "nothing": (0,)}
# What a line of the log says about the process rather than the training.
_OF_THE_PROCESS = ("seconds", "audio_seconds_per_second", "peak_share", "compilations", "skipped_updates")

_processes = multiprocessing.get_context("forkserver")  # Imports PyTorch once for all the starts.
_processes.set_forkserver_preload(["benchmarks.long_runs", "torch._dynamo", "s3fs"])


def training_numbers(run_dir: Any) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in line.items() if not key.endswith(_OF_THE_PROCESS)}
        for line in read_metrics(str(run_dir))
    ]


def _tensors(checkpoint: Any) -> dict[tuple[str, str], torch.Tensor]:
    return {(part, name): read(tensors[name]) for part, tensors in vars(checkpoint.state).items() for name in tensors}


def _train(arguments: list[str], environment: dict[str, str], output: Path, reached: Any) -> None:
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    one_update = Trainer._train_one_update

    def counting(trainer: Trainer, loaded: Any, update: int) -> None:
        one_update(trainer, loaded, update)
        reached.value = update

    Trainer._train_one_update = counting
    sys.exit(train_command.main(arguments))


class Trial:
    """A corpus and an unbroken run under `root`, a folder or a URL, and broken runs beside them."""

    def __init__(self, scratch: Path, root: str, s3: LoopbackS3 | None = None):
        self.scratch, self.root, self.s3 = scratch, root, s3
        self.landed: Counter[str] = Counter()
        rng = np.random.default_rng(0)
        for name in (*(f"train/{clip % 3}/{clip}" for clip in range(12)), *(f"valid/{clip}" for clip in range(3))):
            soundfile.write(scratch / "clip.flac", synthetic_speech(rng, int(rng.integers(1500, 6000))), 16_000)
            storage.write_bytes(f"{root}/audio/{name}.flac", (scratch / "clip.flac").read_bytes())
        self._attempt("exp1", "nothing", random.Random(0))
        self.untouched = self._files()

    def run_sequence(self, seed: int) -> None:
        """Raises AssertionError unless all is as if nothing had happened."""
        rng, name = random.Random(seed), "exp[1]"  # As a pattern, this would be the unbroken run.
        for event in (*rng.choices(["stop", "kill", "kill", "blip", "outage"], k=rng.randint(2, 4)), "nothing"):
            self._attempt(name, event, rng)
        ours, unbroken = (newest_checkpoint(f"{self.root}/{run}") for run in (name, "exp1"))
        assert training_numbers(f"{self.root}/{name}") == training_numbers(f"{self.root}/exp1"), f"seed {seed}"
        torch.testing.assert_close(_tensors(ours), _tensors(unbroken), rtol=0, atol=0)
        assert ours.progress.best_update == unbroken.progress.best_update and not ours.progress.validation_due
        assert set(saved_updates(f"{self.root}/{name}")) >= set(saved_updates(f"{self.root}/exp1"))
        storage.remove(f"{self.root}/{name}")
        assert self._files() == self.untouched, f"seed {seed} touched something outside its run's folder"

    def _attempt(self, name: str, event: str, rng: random.Random) -> None:
        run_dir, output, reached = f"{self.root}/{name}", self.scratch / "output.log", _processes.RawValue("i", 0)
        arguments = ["--config", str(ROOT / "tests/micro.yaml"), f"run_dir={run_dir}", *SETTINGS]
        arguments += [f"data.{split}={self.root}/audio/{split}" for split in ("train", "valid")]
        arguments += [f"data.num_workers={rng.randrange(3)}"]
        after = max(saved_updates(run_dir), default=0) + rng.randint(1, 7)
        early, delay = event == "kill" and rng.random() < 0.2, rng.uniform(0, 0.15 if self.s3 else 0.03)
        output.write_text("")
        process = _processes.Process(target=_train, args=(arguments, dict(os.environ), output, reached))
        process.start()
        deadline = time.monotonic() + 120
        while process.is_alive() and not early and reached.value < after and time.monotonic() < deadline:
            time.sleep(0.002)
        time.sleep(delay * (5 if early else 1))
        landed, number = process.is_alive(), rng.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
        with self._storage_away(rng) if event in ("blip", "outage") else contextlib.nullcontext():
            if event in ("stop", "kill") and landed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL if event == "kill" else number)
            process.join(0.25 if event == "blip" else 120)
        process.join(120)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The workers of a killed run.
        said = output.read_text()
        finished_first = event == "stop" and process.exitcode in (-number, 1) and "Finished at" in said
        assert finished_first or process.exitcode in STATUSES[event], (event, said)
        assert event == "kill" or finished_first or "Traceback" not in said, (
            said
        )  # A killed run's workers may complain.
        assert "Left out" not in said, said
        self.landed[event] += "did not answer" in said if event == "blip" else process.exitcode != 0

    @contextlib.contextmanager
    def _storage_away(self, rng: random.Random) -> Iterator[None]:
        if self.s3:
            self.s3.scope, self.s3.fault = rng.choice(["/audio/", "/exp", "/"]), rng.choice(FAULTS)
            try:
                yield
            finally:
                self.s3.fault = None
            return
        folder = Path(self.root, rng.choice(["audio", "audio/train", "audio/train/1", "audio/valid"]))
        folder.rename(self.scratch / "away")
        if rng.random() < 0.5:
            folder.mkdir()  # As an unmounted disk leaves it.
        try:
            yield
        finally:
            (self.scratch / "away").rename(folder)

    def _files(self) -> dict[str, Any]:
        found = storage.filesystem(self.root).find(self.root, detail=True)
        return {
            name: [info.get(key) for key in ("size", "mtime", "ETag", "LastModified")] for name, info in found.items()
        }


def long_runs(folder: Path, sequences: int = 100) -> dict[str, Any]:
    """This many sequences on a local folder, and as many on S3."""
    results = {}
    with loopback_s3("trial") as s3:
        for kind, root, server in (("local", str(folder / "root"), None), ("s3", "s3://trial", s3)):
            trial, start = Trial(folder, root, server), time.monotonic()
            for seed in range(sequences):
                print(f"Running {kind}, sequence {seed}", file=sys.stderr, flush=True)
                trial.run_sequence(seed)
            results[kind] = {"sequences": sequences, **trial.landed, "seconds": time.monotonic() - start}
    return results
