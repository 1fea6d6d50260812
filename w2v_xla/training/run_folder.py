"""What a run writes. One process of the run owns the folder; slow writes go to one background thread, in order."""

import contextlib
import functools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.contents import Progress
from w2v_xla.checkpoint.draft import Draft
from w2v_xla.checkpoint.format import Files, amend_checkpoint, write_index
from w2v_xla.checkpoint.series import checkpoint_path, prune_checkpoints, remove_unfinished
from w2v_xla.config import Config
from w2v_xla.data.clip_list import clip_list_name, write_clip_list
from w2v_xla.data.held_out.run_record import write_run_record
from w2v_xla.data.mixture import Mixture
from w2v_xla.errors import RunFailed
from w2v_xla.objectives.base import Metrics
from w2v_xla.retry import StorageFailed, with_retries
from w2v_xla.training.lease import OwnershipCheck
from w2v_xla.training.log_files import Events, LogFile
from w2v_xla.training.tracker import Tracker

log = logging.getLogger(__name__)

METRICS, LOG, SUMMARY, LAST_SAVED = "metrics.jsonl", "train.log", "run.json", "last_saved"


def read_metrics(run_dir: str) -> list[Metrics]:
    path = storage.join(run_dir, METRICS)
    lines = storage.read_bytes(path).splitlines() if storage.is_file(path) else []
    metrics = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A kill can cut a line short.
            metrics.append(json.loads(line))
    return [line for line in metrics if isinstance(line, dict) and "update" in line and "split" in line]


def _json_line(metrics: Metrics) -> bytes:
    return f"{json.dumps(metrics, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class RunFolder:
    """Logs are appended to local files. For a URL these lie in a scratch folder and are uploaded as they grow."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        mixture: Mixture,
        summary: dict[str, Any],
        check_owner: OwnershipCheck,
    ):
        self.config, self.run_dir, self.check_owner = config, storage.absolute(config.run_dir), check_owner
        self.scratch = tempfile.TemporaryDirectory(prefix="w2v-") if storage.is_url(self.run_dir) else None
        self.local = Path(self.scratch.name if self.scratch else self.run_dir)
        self.writer = futures.ThreadPoolExecutor(1)
        self.saving: futures.Future | None = None
        self.uploading: futures.Future | None = None
        self.mixture, self.has_clip_lists = mixture, False
        with failing_clearly(self.run_dir):
            self._with_retries(lambda: self._begin(progress, summary))
            self.events = Events(self.local / "tensorboard", progress.update)
            self.log_file = LogFile(self.local / LOG)
        self.tracker = Tracker(config, self.run_dir, progress.update > 0) if config.train.wandb_project else None

    def _begin(self, progress: Progress, summary: dict[str, Any]) -> None:
        remove_unfinished(self.run_dir)
        # Lines after the checkpoint are about to be computed again.
        last = (progress.update, not progress.validation_due)
        earlier = read_metrics(self.run_dir) if progress.update else []
        kept = [line for line in earlier if (line["update"], line["split"] == "valid") <= last]
        storage.write_bytes(str(self.local / METRICS), b"".join(map(_json_line, kept)))
        storage.write_bytes(storage.join(self.run_dir, SUMMARY), json.dumps(summary, indent=1).encode())
        if self.scratch and storage.is_file(earlier_log := storage.join(self.run_dir, LOG)):
            (self.local / LOG).write_bytes(storage.read_bytes(earlier_log))
        self.has_clip_lists = progress.update > 0 and all(map(storage.is_file, self._clip_lists()))

    def _clip_lists(self) -> list[str]:
        return [storage.join(self.run_dir, clip_list_name(place)) for place in range(len(self.mixture.tables))]

    def add_metrics(self, metrics: Metrics) -> None:
        with failing_clearly(self.run_dir):
            with open(self.local / METRICS, "ab") as file:
                file.write(_json_line(metrics))
            self.events.add(metrics)
        if self.tracker:
            self.tracker.add(metrics)
        if self.scratch and (self.uploading is None or self.uploading.done()):
            self.uploading = self.writer.submit(self._try_upload)

    def make_room(self, draft: Draft) -> None:
        self.finish_saving()
        self._with_retries(draft.clear)

    def save(self, progress: Progress, draft: Draft, files: Files) -> None:
        """Commits in the background. The other processes have sent their `files`, and this one has written its own."""
        self.saving = self.writer.submit(self._commit, progress, draft, files)

    def amend(self, progress: Progress) -> None:
        """Updates the last checkpoint's progress in the background, once its save has ended."""
        self.finish_saving()
        self.saving = self.writer.submit(self._amend, progress)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        self.check_owner(False)
        if self.saving is not None and self.saving.done():
            self.finish_saving()
        if self.log_file.error:
            with failing_clearly(self.run_dir):
                raise self.log_file.error

    def wait(self) -> None:
        """Waits for the save that is under way, whatever comes of it."""
        futures.wait(filter(None, [self.saving]))

    def finish_saving(self) -> None:
        if self.saving is not None:
            self.wait()
            saving, self.saving = self.saving, None
            with failing_clearly(self.run_dir):
                saving.result()

    def close(self) -> None:
        self.writer.shutdown()
        for finish in (self.events.close, self.log_file.close):
            with contextlib.suppress(OSError):  # On a full disk, these would hide the error that says so.
                finish()
        if self.scratch:
            self._try_upload()
            self.scratch.cleanup()
        if self.tracker:
            self.tracker.close()

    def _commit(self, progress: Progress, draft: Draft, files: Files) -> None:
        try:
            self._store_logs()
            self._with_retries(draft.send)
            self._with_retries(lambda: draft.check_arrived(files))
            self._with_retries(lambda: write_index(draft.folder, self.config, progress, files))
        except OSError:
            draft.discard()
            raise
        finally:
            draft.close()
        self._with_retries(draft.commit)
        mark = storage.join(self.run_dir, LAST_SAVED)
        self._with_retries(lambda: storage.write_bytes(mark, f"{progress.update}\n".encode()))
        self._prune(progress)

    def _amend(self, progress: Progress) -> None:
        self._store_logs()
        self._with_retries(lambda: amend_checkpoint(checkpoint_path(self.run_dir, progress.update), progress))
        self._prune(progress)

    def _store_logs(self) -> None:
        """A checkpoint must never be ahead of the stored metrics, or a resume would leave a gap in them."""
        self._with_retries(self._upload if self.scratch else self._sync_metrics)
        if not self.has_clip_lists:
            for clip_list, table in zip(self._clip_lists(), self.mixture.tables):
                self._with_retries(functools.partial(write_clip_list, clip_list, table))
            self.has_clip_lists = True
        if (record := self.mixture.record) and not record.is_stored:
            self._with_retries(lambda: write_run_record(self.run_dir, record))
            record.is_stored = True

    def _prune(self, progress: Progress) -> None:
        self._with_retries(lambda: prune_checkpoints(self.run_dir, self.config.checkpoint, progress))

    def _with_retries(self, write: Callable[[], None]) -> None:
        def as_the_owner() -> None:
            self.check_owner(True)
            write()

        with_retries(as_the_owner, self.config.train.storage_timeout_seconds)

    def _sync_metrics(self) -> None:
        with open(self.local / METRICS, "r+") as file:
            os.fsync(file.fileno())

    def _upload(self) -> None:
        for path in self.local.rglob("*"):
            if path.is_file():
                storage.write_bytes(storage.join(self.run_dir, str(path.relative_to(self.local))), path.read_bytes())

    def _try_upload(self) -> None:
        try:
            with contextlib.suppress(RunFailed):  # The loop is told that the folder is lost.
                self.check_owner(True)
                self._upload()
        except OSError as error:
            log.warning(f"The logs could not be uploaded to {self.run_dir}: {error}.")


@contextlib.contextmanager
def failing_clearly(run_dir: str) -> Iterator[None]:
    try:
        yield
    except (OSError, StorageFailed) as error:
        fix = "Put that right"
        if getattr(error, "errno", None) in storage.DISK_FULL:
            fix = "Free some space or lower checkpoint.keep_last"
            if storage.is_url(run_dir):
                fix = f"A save passes through {tempfile.gettempdir()}. Free some space there or set TMPDIR"
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise RunFailed(
            f"Cannot write to {run_dir}: {cause}. The earlier checkpoints are intact. "
            f"{fix}, then run the same command to continue."
        ) from None
