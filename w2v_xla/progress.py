"""Shows how much of a long job's audio is done, and the time left: as a bar, or in a log as a line now and then."""

import logging
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

_LINE_EVERY_SECONDS = 30
_SHAPE = "{l_bar}{bar}| {n:,.2f}/{total:,.2f} hours [{elapsed}<{remaining}]"


class Progress:
    def __init__(self, title: str, hours: float, done_before: float = 0):
        self.title, self.done, self._done_before = title, done_before, done_before
        self._began = self._said = time.monotonic()
        options = {"bar_format": _SHAPE, "disable": None, "leave": False, "delay": 1}
        self._hours, self._bar = hours, tqdm(desc=title, total=hours or 1, initial=done_before, **options)

    def advance(self, hours: float, new_total: float | None = None) -> None:
        self.done += hours
        self._hours = self._bar.total = max(new_total or self._hours, self.done * (1 + 1e-9)) or 1
        self._bar.update(hours)
        if self._bar.disable and (now := time.monotonic()) > self._said + _LINE_EVERY_SECONDS and hours:
            left = (self._hours - self.done) * (now - self._began) / (self.done - self._done_before)
            log.info(f"{self.title}: {self.done:,.2f} of {self._hours:,.2f} hours, {tqdm.format_interval(left)} left")
            self._said = now

    def close(self) -> None:
        self._bar.close()
