"""Turns a stop signal into a request, which the loop meets at the end of an update."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from w2v_xla.data.loader import STOP_SIGNALS


@dataclass
class Stop:
    requested: bool = False
    defer: bool = False  # Before the first update there is nothing to save, so a signal ends the process at once.


@contextlib.contextmanager
def stop_on_signals() -> Iterator[Stop]:
    stop = Stop()

    def request(number: int, frame: object) -> None:
        if not stop.defer:
            raise KeyboardInterrupt
        stop.requested = True

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, request) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
