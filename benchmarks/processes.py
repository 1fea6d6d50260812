"""Starts each tool in a process of its own, so that none inherits another's memory, threads or compiled graphs."""

import collections
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SMALL_RECIPE = ROOT / "benchmarks/small_recipe.yaml"
# For python -c: runs Python with the arguments that follow, as two processes of one run.
LAUNCH = "import sys, w2v_xla.backends.launch as x; sys.exit(x.launch(sys.argv[1:], x.on_this_machine(2)))"
# For XLA's CPU device, where the speed of the compiled code is not what is measured.
QUICK_COMPILE = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}


def fairseq_python() -> Path:
    return Path(subprocess.check_output([ROOT / "scripts/fairseq-env"], text=True).strip())


def set_up_xla_python() -> Path:
    """Return the Python of the torch_xla environment, which is installed if necessary."""
    subprocess.run([ROOT / "scripts/setup", "xla", "test"], check=True)
    return ROOT / ".venv-xla/bin/python"


def call_in_python(python: Path, function: Callable[[], Any]) -> Any:
    """Return the result of `function()`, called in a new process of `python`. Both must be picklable."""
    program = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer)(), open(sys.argv[1], 'wb'))"
    with tempfile.NamedTemporaryFile() as result:
        command = [python, "-c", program, result.name]
        if status := subprocess.run(command, input=pickle.dumps(function), cwd=ROOT).returncode:
            sys.exit(f"error: {python} exited with status {status}.")
        return pickle.load(result)


def check_out(revision: str, folder: Path) -> Path:
    """Writes a revision's package into the folder, so that a Python which is started there imports it."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", revision, "w2v_xla", "configs"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def run_logged(command: Sequence[Any], folder: Path, environment: dict[str, str] | None = None) -> float:
    """Runs the command with its output in `folder`, and returns the wall seconds."""
    start = time.monotonic()
    _finish(start_logged(command, folder, environment), folder)
    return time.monotonic() - start


def run_sides(
    tools: Sequence[str], folder: Path, waveforms: np.ndarray, environment: dict[str, str] | None = None, **job: Any
) -> dict[str, dict[str, Any]]:
    """Runs job["task"] of benchmarks/TOOL_side.py in `folder`/TOOL, for each of `tools`.

    They take turns, an update each (see timing.wait_for_turn), so that a slow spell of the machine falls on all.
    """
    results, waiting = {}, collections.deque()

    def let_run(tool: str, process: subprocess.Popen, line: socket.socket) -> None:
        if line.recv(1):
            waiting.append((tool, process, line))
        else:
            _finish(process, folder / tool)
            results[tool] = json.loads((folder / tool / "result.json").read_text())

    for tool in tools:
        (folder / tool).mkdir(parents=True, exist_ok=True)
        np.save(folder / tool / "waveforms.npy", waveforms)
        (folder / tool / "job.json").write_text(json.dumps(job))
        python = fairseq_python() if tool == "fairseq" else sys.executable
        line, far_end = socket.socketpair()
        with far_end:
            command = [python, "-m", f"benchmarks.{tool}_side", folder / tool / "job.json"]
            process = start_logged(command, folder / tool, environment, stdin=far_end)
        let_run(tool, process, line)
    while waiting:
        tool, process, line = waiting.popleft()
        line.send(b".")
        let_run(tool, process, line)
    return results


def start_logged(
    command: Sequence[Any], folder: Path, environment: dict[str, str] | None, stdin: Any = None
) -> subprocess.Popen:
    print(f"Running {folder.parent.name}/{folder.name}", file=sys.stderr, flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "output.log", "w") as log:
        whole_environment = os.environ | (environment or {})
        return subprocess.Popen(
            list(map(str, command)), stdin=stdin, stdout=log, stderr=log, cwd=ROOT, env=whole_environment
        )


def _finish(process: subprocess.Popen, folder: Path) -> None:
    if status := process.wait():
        sys.exit(f"error: {folder.name} failed with status {status}. Its output is in {folder / 'output.log'}.")


def merge_settings(arguments: Iterable[Any]) -> list[str]:
    """Return `arguments` as strings, with only the last `key=value` of each key. The commands reject a repeated key."""
    texts = list(map(str, arguments))
    keys = [match[0] if (match := re.match(r"[\w.]+=", text)) else index for index, text in enumerate(texts)]
    return list(dict(zip(keys, texts)).values())


def our_command(name: str, *arguments: Any) -> list[Any]:
    return [sys.executable, "-m", f"w2v_xla.cli.{name}", *merge_settings(arguments)]


def fairseq_arguments(folder: Path, *overrides: str) -> list[str]:
    """For fairseq-hydra-train on the small recipe."""
    recipe = [f"--config-dir={SMALL_RECIPE.parent}", f"--config-name={SMALL_RECIPE.stem}"]
    return [*recipe, f"hydra.run.dir={folder}", f"checkpoint.save_dir={folder}", *overrides]
