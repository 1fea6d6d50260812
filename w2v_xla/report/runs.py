"""Reads a run folder's summary, config and metrics for the report."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.contents import Progress
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.config import Config
from w2v_xla.config.build import build_config
from w2v_xla.errors import W2vError
from w2v_xla.objectives.base import Metrics
from w2v_xla.training.run_folder import SUMMARY, read_metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    name: str
    summary: dict[str, Any]
    config: Config
    metrics: list[Metrics]
    best_update: int | None
    validation_fingerprint: str | None

    def lines(self, split: str) -> list[Metrics]:
        return [line for line in self.metrics if line["split"] == split]

    @property
    def best(self) -> Metrics | None:
        """Returns the validation metrics of the best checkpoint, if there is one."""
        return next((line for line in self.lines("valid") if line["update"] == self.best_update), None)


def curve(lines: Iterable[Metrics], key: str) -> list[tuple[float, float]]:
    """Returns (update, value) for each line of metrics that has a value for `key`."""
    return [(line["update"], line[key]) for line in lines if line.get(key) is not None]


def read_run(run_dir: str) -> Run:
    path = storage.join(run_dir, SUMMARY)
    if not storage.is_file(path):
        raise W2vError(f"{run_dir} is not a run folder: it has no {SUMMARY}. Give the run_dir of a w2v-train run.")
    try:
        summary = json.loads(storage.read_bytes(path))
        config = build_config((path, summary["config"]), stored=True)
    except (ValueError, KeyError, TypeError) as error:
        raise W2vError(f"{path} is damaged ({error!r}). w2v-train writes it again when it starts.") from None
    progress = _read_progress(run_dir)
    run = Run(run_dir, summary, config, read_metrics(run_dir), progress.best_update, progress.validation)
    if not run.lines("train"):
        raise W2vError(f"{run_dir} has logged nothing yet. Its first line is due at update {config.train.log_every}.")
    return run


def _read_progress(run_dir: str) -> Progress:
    try:
        checkpoint = newest_checkpoint(storage.absolute(run_dir), parts=())
    except W2vError as error:  # The curves are still worth seeing.
        log.warning(f"{error} No checkpoint is marked as the best.")
        return Progress()
    return checkpoint.progress if checkpoint else Progress()
