"""Sends a run's metrics to Weights & Biases. metrics.jsonl is the record, so a failure here never stops a run."""

import contextlib
import importlib.util
import logging
import os
import secrets
from collections.abc import Iterator
from typing import Any

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.objectives.base import Metrics
from w2v_xla.training.log_files import scalars

log = logging.getLogger(__name__)

_RUN_ID = "wandb_id"


def require_wandb() -> None:
    # A folder of that name, such as wandb leaves in the working folder, is found as a package without an origin.
    if not getattr(importlib.util.find_spec("wandb"), "origin", None):
        raise W2vError("train.wandb_project needs Weights & Biases. Install it with: pip install '.[wandb]'")


class Tracker:
    """Sends metrics to a run of Weights & Biases. A resumed run goes on in the same run there."""

    def __init__(self, config: Config, run_dir: str, is_resumed: bool):
        self.run: Any = None
        with self._failing_softly():
            import wandb

            id_file = storage.join(run_dir, _RUN_ID)
            if not (is_resumed and storage.is_file(id_file)):
                storage.write_bytes(id_file, secrets.token_hex(8).encode())
            self.run = wandb.init(
                project=config.train.wandb_project,
                id=storage.read_bytes(id_file).decode().strip(),
                name=os.environ.get("WANDB_NAME") or run_dir.rstrip("/").rpartition("/")[2],
                dir=os.environ.get("WANDB_DIR") or (None if storage.is_url(run_dir) else run_dir),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off"),
            )
            self.run.config.update(config.flat(), allow_val_change=True)
            # Its own steps must rise, and a resume does the updates after its checkpoint again.
            self.run.define_metric("*", step_metric="update")

    def add(self, metrics: Metrics) -> None:
        if self.run:
            with self._failing_softly():
                self.run.log({"update": metrics["update"], **scalars(metrics)})

    def close(self) -> None:
        if self.run:
            with self._failing_softly():
                self.run.finish()

    @contextlib.contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # It raises its own types, and those of its transport.
            self.run = None
            log.warning(f"Weights & Biases failed, and the run goes on without it: {error}")
