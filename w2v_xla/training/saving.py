"""When a run saves, and what."""

import time
from collections.abc import Callable
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.draft import Draft
from w2v_xla.checkpoint.format import Files
from w2v_xla.checkpoint.series import checkpoint_path, is_milestone, is_multiple
from w2v_xla.config.training import CheckpointConfig
from w2v_xla.errors import RunFailed, RunStopped
from w2v_xla.retry import with_retries
from w2v_xla.training.monitoring.monitor import Monitor
from w2v_xla.training.run_folder import RunFolder, failing_clearly
from w2v_xla.training.step import Learner


class SaveTimer:
    def __init__(self, config: CheckpointConfig, clock: Callable[[], float] = time.monotonic):
        self.config, self.clock, self.last_save = config, clock, clock()

    def is_due(self, update: int) -> bool:
        config = self.config
        by_time = 0 < config.every_minutes * 60 <= self.clock() - self.last_save
        return by_time or is_multiple(update, config.every_updates) or is_milestone(update, config)

    def restart(self) -> None:
        self.last_save = self.clock()


class Saver:
    def __init__(self, learner: Learner, monitor: Monitor, folder: RunFolder | None):
        self.learner, self.monitor, self.folder = learner, monitor, folder
        self.peers, self.run_dir = learner.backend.peers, storage.absolute(learner.config.run_dir)
        self.timer, self.saved_update = SaveTimer(learner.config.checkpoint), monitor.progress.update

    def save(self) -> None:
        """Saves, and returns once the state is on a disk. Every process must call this at the same point."""
        monitor = self.monitor
        if self.saved_update == monitor.progress.update:
            return
        monitor.read_device()
        draft = Draft(checkpoint_path(self.run_dir, monitor.progress.update))
        with monitor.stopwatch.timing("save"):
            self._together(lambda: self.folder.make_room(draft) if self.folder else None)
            try:
                shares = self._together(lambda: self._write_share(draft))
            except RunStopped:
                draft.close()
                if self.folder:
                    draft.discard()
                raise
            if self.folder:
                files = {stem: file for share in shares for stem, file in share.items()}
                self.folder.save(monitor.progress_to_save(), draft, files)
        self.saved_update = monitor.progress.update
        self.timer.restart()

    def _write_share(self, draft: Draft) -> Files:
        pieces, seconds = self.learner.pieces(), self.learner.config.train.storage_timeout_seconds
        files = with_retries(lambda: draft.write(pieces, self.peers.index), seconds)
        if not self.folder:  # The first process sends its own in the background, and then commits.
            with_retries(draft.send, seconds)
        return files

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Returns every process's result, once all have one. If the action fails in one, it fails in all."""
        result = failure = None
        try:
            with failing_clearly(self.run_dir):
                result = action()
        except RunFailed as error:
            failure = str(error)
        results, failures = zip(*self.peers.gather((result, failure)))
        if any(failures):
            raise RunStopped(next(filter(None, failures)))
        return list(results)

    def save_and_wait(self) -> None:
        self.save()
        with self.monitor.stopwatch.timing("save"):
            self._together(lambda: self.folder.finish_saving() if self.folder else None)

    def amend(self) -> None:
        """Brings the last checkpoint's progress up to date."""
        if self.folder and self.saved_update:
            self.folder.amend(self.monitor.progress_to_save())
