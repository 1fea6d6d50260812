"""Small real runs on the device, held against the same runs in plain PyTorch on the CPU."""

import logging
import statistics
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from w2v_xla import storage
from w2v_xla.backends import Backend
from w2v_xla.backends.self_check.run import largest_error
from w2v_xla.check.findings import FAILED, PASSED, Finding
from w2v_xla.check.settings import FIRST_SAVE, UPDATES
from w2v_xla.checkpoint.format import read_checkpoint
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.checkpoint.series import checkpoint_path
from w2v_xla.config import Config, with_settings
from w2v_xla.lazy import Source, read
from w2v_xla.training.run import run_on
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.signals import stop_on_signals

# Of the losses, Adam's mean of the gradients, and the weights' change. In 16 bits a rounding can choose another code.
_TOLERANCES = {"fp32": (1e-3, 1e-2, 3e-2), "fp16": (1e-2, 0.1, 0.3), "bf16": (2e-2, 0.15, 0.3)}


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class SmallRuns:
    """Every process calls each method. The first reads the results, and tells the others."""

    def __init__(self, backend: Backend, config: Config, folder: str):
        settings = {"train.batch_seconds": 2 * backend.layout.devices * (config.train.device_batch_seconds or 0)}
        settings |= {"model.attention_dropout": 0.0} if backend.kernels.draws_attention_dropout else {}
        self.backend, self.config, self.folder = backend, with_settings(config, settings), folder
        self.warnings = _Warnings()
        logging.getLogger("w2v_xla").addHandler(self.warnings)
        self.lines: dict[str, list[dict[str, Any]]] = {}  # of each objective's metrics

    def against_the_cpu(self, name: str, objective: str) -> Finding:
        config = self._config(objective)
        self.backend.compiler.reset_counters()
        self.lines[objective] = self._train(self.backend, config)
        errors = None
        if self.backend.peers.index == 0:
            with tempfile.TemporaryDirectory(prefix="w2v-check-") as folder:
                self._train(Backend(torch.device("cpu")), with_settings(config, {"device": "cpu", "run_dir": folder}))
                errors = _errors(_results(config.run_dir), _results(folder))
        precision = self.backend.precision
        return self._finding(name, errors, precision, f"{UPDATES} updates in {precision}, against the CPU's in fp32")

    def resume(self, name: str) -> Finding:
        config, unbroken, errors = self._config("pretrain"), None, None
        if self.backend.peers.index == 0:
            unbroken = _results(config.run_dir)
            storage.remove(checkpoint_path(config.run_dir, UPDATES))
        self.backend.peers.any(False)
        self._train(self.backend, config)
        if unbroken:
            errors = _errors(_results(config.run_dir), unbroken)
        # Some of CUDA's kernels add in no fixed order. Elsewhere the roundings are those of the first time.
        precision = self.backend.precision if self.backend.device.type == "cuda" else "fp32"
        return self._finding(name, errors, precision, f"From update {FIRST_SAVE} in run_dir, against the unbroken run")

    def compilations(self, name: str) -> Finding:
        last = {objective: [x for x in lines if x["split"] == "train"][-1] for objective, lines in self.lines.items()}
        figures = {key: sum(line[key] for line in last.values()) for key in ("compilations", "fallbacks")}
        detail = f"{figures['compilations']} graphs, and {figures['fallbacks']} operations fell back to the host"
        troubles = [text for text in self.warnings.messages if "no new bucket" in text or "torch.compile" in text]
        troubles = self.backend.peers.gather(troubles)[0]
        failed = troubles or figures["fallbacks"]
        return Finding(name, FAILED if failed else PASSED, ". ".join([detail, *troubles[:1]]), figures)

    def audio_seconds_per_second(self) -> float:
        """Returns the median over the updates, which passes over those that compiled or saved."""
        lines = [line for line in self.lines["pretrain"] if line["split"] == "train"]
        return statistics.median(line["audio_seconds_per_second"] for line in lines)

    def _config(self, objective: str) -> Config:
        settings = {"objective": objective, "run_dir": storage.join(self.folder, objective)}
        return with_settings(self.config, settings | ({"data.num_buckets": 1} if objective == "ctc" else {}))

    def _train(self, backend: Backend, config: Config) -> list[dict[str, Any]]:
        with stop_on_signals() as stop:
            if not run_on(backend, config, stop).finished:
                raise KeyboardInterrupt
        return backend.peers.gather(read_metrics(config.run_dir) if backend.peers.index == 0 else None)[0]

    def _finding(self, name: str, errors: list[float] | None, precision: str, method: str) -> Finding:
        errors = self.backend.peers.gather(errors)[0]
        named = dict(zip(("losses", "gradients", "weight_changes"), errors))
        agrees = all(error <= limit for error, limit in zip(errors, _TOLERANCES[precision]))
        amounts = ", ".join(f"{part.replace('_', ' ')} {error:.1e}" for part, error in named.items())
        detail = f"{method}: " + (f"{amounts} apart" if any(errors) else "equal bit for bit")
        figures = {f"error_of_{part}": error if error == error else "NaN" for part, error in named.items()}
        return Finding(name, PASSED if agrees else FAILED, detail, figures)


def _results(run_dir: str) -> list[Tensor]:
    def joined(tensors: Mapping[str, Source], prefix: str = "") -> Tensor:
        return torch.cat([read(tensors[name]).flatten() for name in sorted(tensors) if name.startswith(prefix)])

    last = read_checkpoint(checkpoint_path(run_dir, UPDATES))
    losses = [torch.nan if line["loss"] is None else line["loss"] for line in read_metrics(run_dir)]
    change = joined(last.state.model) - joined(initial_weights(last.config))
    return [torch.tensor(losses), joined(last.state.optimizer, "first_moment."), change]


def _errors(ours: list[Tensor], expected: list[Tensor]) -> list[float]:
    return [largest_error([found], [wanted]) for found, wanted in zip(ours, expected)]
