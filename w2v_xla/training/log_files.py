"""train.log and TensorBoard's events, written so that a full disk reaches the run as an error."""

import logging
import os
import sys
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from w2v_xla.errors import printable
from w2v_xla.objectives.base import Metrics


class LogFile(logging.FileHandler):
    """Keeps a failed write for the run to raise. logging would print a traceback and go on."""

    def __init__(self, path: Path):
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.error: OSError | None = None

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exc_info()[1], OSError):
            self.error = error
        else:
            super().handleError(record)


def scalars(metrics: Metrics) -> dict[str, float]:
    """Returns the numbers of a line of metrics.jsonl, by tags such as train/loss."""
    corpora = metrics.get("corpora", {})
    groups = {metrics["split"]: metrics} | {f"valid {name}": corpora[name] for name in corpora if len(corpora) > 1}
    return {
        f"{printable(group)}/{name}": value
        for group, figures in groups.items()
        for name, value in figures.items()
        if name != "update" and isinstance(value, int | float)
    }


class Events:
    """SummaryWriter writes from a thread of its own, whose errors nobody sees."""

    def __init__(self, folder: Path, resumed_at: int):
        folder.mkdir(exist_ok=True)
        self.writer = EventsWriter(str(folder / "events"), f".{os.getpid()}")
        # Tells TensorBoard to drop what an earlier process wrote for later updates.
        self._write(Event(step=resumed_at + 1 if resumed_at else 0, session_log=SessionLog(status=SessionLog.START)))

    def add(self, metrics: Metrics) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(metrics).items()]
        self._write(Event(step=metrics["update"], summary=Summary(value=values)))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self.writer.write_event(event)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
