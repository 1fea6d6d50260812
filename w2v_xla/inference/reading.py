"""Decodes recordings in background threads, a bounded way ahead, and gives their windows in order."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor

import numpy as np

from w2v_xla.config import Config, TrainConfig
from w2v_xla.inference.windows import OpenSound, UnreadableAudio, Window, read_windows
from w2v_xla.retry import with_retries

# Recordings of up to this many windows are decoded side by side. The rest of a longer one waits for its turn.
_WINDOWS_AT_ONCE = 4


class Reader:
    """Reads one recording's windows, and waits for storage that does not answer."""

    def __init__(
        self,
        open_sound: OpenSound,
        prepare: Callable[[np.ndarray], np.ndarray],
        config: Config,
        give_up: Callable[[], bool],
    ):
        self.open_sound, self.prepare, self.config, self.give_up = open_sound, prepare, config, give_up
        self.windows = read_windows(open_sound, config)
        self.done = 0  # windows

    def read_some(self) -> list[Window]:
        """Returns the next few windows. If the file is at fault, the last of them says how."""
        windows: list[Window] = []
        while len(windows) < _WINDOWS_AT_ONCE and not (windows and windows[-1].is_last):
            try:
                window = with_retries(self._next, TrainConfig.storage_timeout_seconds, self.give_up)
                window.waveform = self.prepare(window.waveform)
            except UnreadableAudio as error:
                window = Window(0, np.zeros(0, np.float32), 0, fault=str(error))
            windows.append(window)
        return windows

    def _next(self) -> Window:
        try:
            window = next(self.windows)
        except OSError:  # The next try opens the file again, and goes on from the same place.
            self.windows = read_windows(self.open_sound, self.config, self.done)
            raise
        self.done += 1
        return window


def read_in_order(readers: Iterable[Reader], threads: Executor, ahead: int) -> Iterator[Window]:
    """Yields all the windows of each reader in turn, while the next `ahead` readers make a start."""
    starts = ((reader, threads.submit(reader.read_some)) for reader in readers)
    started = collections.deque(itertools.islice(starts, ahead))
    while started:
        reader, reading = started.popleft()
        started.extend(itertools.islice(starts, 1))
        while not (windows := reading.result())[-1].is_last:
            reading = threads.submit(reader.read_some)
            yield from windows
        yield from windows
