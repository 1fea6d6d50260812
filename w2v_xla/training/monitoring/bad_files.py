"""Keeps count of the files that fail during a run."""

import logging
from collections.abc import Iterable

from w2v_xla.config import DataConfig
from w2v_xla.data.mixture import Mixture, labels_by_table, stored_labels
from w2v_xla.data.reader import Problem
from w2v_xla.data.sources import BAD_FILES_ALWAYS_ALLOWED, check_bad_files
from w2v_xla.errors import RunStopped, W2vError

log = logging.getLogger(__name__)


class BadFiles:
    """Each segment of a recording counts, and each manifest is held to the limit by itself."""

    def __init__(self, mixture: Mixture, config: DataConfig, known: Iterable[str]):
        self.mixture, self.config = mixture, config
        self.labels = [set(labels) for labels in labels_by_table(known, len(mixture.tables))]
        self.named: set[tuple[str, bool]] = set()

    def __len__(self) -> int:
        return sum(map(len, self.labels))

    def stored(self) -> list[str]:
        return stored_labels(self.labels)

    def add(self, problems: list[Problem], reads: int) -> None:
        """Names each file once. Stops the run if too many are bad, or if most of the last `reads` failed."""
        failed = set()
        for clip, message, left_out in problems:
            place, (corpus, row) = self.mixture.place_of(clip), self.mixture.locate(clip)
            is_known = left_out and (corpus.label(row) in self.labels[place] or row in corpus.unreadable)
            if not is_known and (corpus.path(row), left_out) not in self.named:
                log.warning(message)
            self.named.add((corpus.path(row), left_out))
            if left_out:
                self.labels[place].add(corpus.label(row))
                failed.add(place)
        failures = sum(problem.left_out for problem in problems)
        if failures > max(BAD_FILES_ALWAYS_ALLOWED, reads * max(0.5, self.config.max_bad_fraction)):
            roots = " and ".join(self.mixture.tables[place].root for place in sorted(failed))
            raise RunStopped(
                f"{failures:,} of the last {reads:,} reads from {roots} failed. Is its disk still there? "
                "Run the same command to continue from the last checkpoint."
            )
        for place in sorted(failed):
            try:
                check_bad_files(len(self.labels[place]), self.mixture.tables[place], self.config)
            except W2vError as error:
                raise RunStopped(str(error)) from None
