"""The host memory that starting, saving, resuming and converting take, beyond the state that is trained.

python -m benchmarks.checkpoints TOOL PRESET ACTION FOLDER measures one of them in a new process.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import LAUNCH, ROOT, run_logged
from benchmarks.timing import proc_bytes
from w2v_xla import convert_model, load_config
from w2v_xla.backends import Backend, open_backend
from w2v_xla.checkpoint.contents import Progress, State
from w2v_xla.checkpoint.draft import Draft
from w2v_xla.checkpoint.format import write_index
from w2v_xla.checkpoint.models import lazy_initial_weights
from w2v_xla.checkpoint.series import checkpoint_path, newest_checkpoint
from w2v_xla.config import Config
from w2v_xla.convert.source import read_model
from w2v_xla.training.costs import state_bytes
from w2v_xla.training.step import Learner

# The tool, the preset and the devices: 2 are processes, and 8 are XLA's.
# torch is torch.save and torch.load, as fairseq uses them.
_CASES = {
    "Base": ("w2v_xla", "tpu_base", 1),
    "Base, torch": ("torch", "tpu_base", 1),
    "Large": ("w2v_xla", "tpu_large", 1),
    "Large, torch": ("torch", "tpu_large", 1),
    "Large, FSDP 2": ("w2v_xla", "tpu_large", 2),
    "Large, XLA 8": ("w2v_xla", "tpu_large", 8),
}
_ACTIONS = {
    "w2v_xla": ("save", "resume", "to_fairseq", "to_hf", "init_from"),
    "torch": ("save", "resume", "to_fairseq"),
}


def checkpoint_memory(folder: Path) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for title, (tool, preset, devices) in _CASES.items():
        work, results[title] = folder / title, {}
        for action in _ACTIONS[tool]:
            launcher = ["-c", LAUNCH] if devices == 2 and not action.startswith("to_") else []
            xla = {"CPU_NUM_DEVICES": "8", "PJRT_DEVICE": "CPU"} if devices == 8 else {}
            run_logged([sys.executable, *launcher, "-m", __name__, tool, preset, action, work], work, xla)
            results[title] = json.loads((work / "result.json").read_text()) | results[title]
        shutil.rmtree(work)
    return results


def _save(learner: Learner, folder: Path) -> None:
    """As training/saving.py does it, with the background's part too."""
    draft, peers = Draft(checkpoint_path(str(folder), 1)), learner.backend.peers
    written = draft.write(learner.pieces(), peers.index)
    draft.send()
    files = {stem: file for share in peers.gather(written) for stem, file in share.items()}
    if peers.index == 0:
        write_index(draft.folder, learner.config, Progress(update=1), files)
        draft.commit()


def _actions(tool: str, config: Config, backend: Backend, folder: Path) -> dict[str, Callable[[], Any]]:
    def learner(state: State) -> Learner:
        return Learner(config, backend, state)

    def new() -> Learner:
        return learner(State(lazy_initial_weights(config)))

    def tensors(of: Learner) -> dict[str, dict[str, torch.Tensor]]:
        return {"model": of.model.state_dict(), "optimizer": of.optimizer.state}

    def copy(state: dict[str, dict[str, torch.Tensor]], saved: dict[str, dict[str, torch.Tensor]]) -> None:
        for part, of_part in state.items():
            for name, tensor in of_part.items():
                tensor.copy_(saved[part][name])

    if tool == "torch":
        path = folder / "checkpoint.pt"
        return {
            "save": lambda: torch.save(tensors(new()), path),
            "resume": lambda: copy(tensors(new()), torch.load(path)),
            "to_fairseq": lambda: torch.save({"model": torch.load(path)["model"]}, folder / "model.pt"),
        }
    return {
        "save": lambda: _save(new(), folder),
        "resume": lambda: learner(newest_checkpoint(str(folder), peers=backend.peers).state),
        "to_fairseq": lambda: convert_model(folder, folder / "model.pt", "fairseq"),
        "to_hf": lambda: convert_model(folder, folder / "hf", "hf"),
        "init_from": lambda: learner(State(read_model(str(folder / "model.pt")).weights)),
    }


def _measure(tool: str, preset: str, action: str, folder: Path) -> None:
    config, small = (load_config(name, ["train.shard_weights=true"]) for name in (preset, ROOT / "tests/micro.yaml"))
    backend = open_backend("xla" if "CPU_NUM_DEVICES" in os.environ else "cpu", config.train)
    Learner(small, backend, State(lazy_initial_weights(small)))  # Loads the code, which is not what is measured.
    state = sum(state_bytes(config, backend.layout.processes).values())
    before = proc_bytes("self/status", "VmRSS")
    _actions(tool, config, backend, folder)[action]()
    backend.wait()
    extra = proc_bytes("self/status", "VmHWM") - before - (0 if action.startswith("to_") else state)
    result = {"state_bytes": state, f"{action}_bytes": max(backend.peers.gather(extra))}
    if backend.layout.process == 0:
        (folder / "result.json").write_text(json.dumps(result))
    backend.peers.close()


if __name__ == "__main__":
    _measure(*sys.argv[1:4], Path(sys.argv[4]))
