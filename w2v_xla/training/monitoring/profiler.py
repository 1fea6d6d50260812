"""train.profile_at: the first process's profile of a few updates, kept in the run folder."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from w2v_xla import storage
from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.errors import in_one_line

log = logging.getLogger(__name__)

_UPDATES = 3


class Profiler:
    def __init__(self, backend: Backend, config: Config, done: int):
        self.backend, self.first = backend, config.train.profile_at if backend.layout.process == 0 else None
        self.folder = storage.join(config.run_dir, f"profiles/{self.first}")
        self.capture = contextlib.ExitStack()
        if self.first and not done < self.first <= config.train.max_updates:
            log.info(f"No profile will be captured: update {self.first:,} is not among those to come.")

    @contextlib.contextmanager
    def around(self, update: int) -> Iterator[None]:
        if update == self.first:
            with _never_fatal():
                self.capture.enter_context(self._capturing())
        yield
        if self.first and update == self.first + _UPDATES - 1:
            self.close()

    def close(self) -> None:
        with _never_fatal():
            self.capture.close()

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="w2v-") as local:
            self.backend.wait()
            with self.backend.profile(local):
                yield
                self.backend.wait()
            for path in filter(Path.is_file, Path(local).rglob("*")):
                place = storage.join(storage.absolute(self.folder), str(path.relative_to(local)))
                storage.write_bytes(place, path.read_bytes())
        log.info(f"The profile is in {self.folder}.")


@contextlib.contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"The profile failed ({in_one_line(error)}). The run goes on.")
