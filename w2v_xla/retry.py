"""Waits for storage that does not answer."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures

from w2v_xla import storage
from w2v_xla.errors import RunFailed

log = logging.getLogger(__name__)

_LONGEST_PAUSE, _TICK = 5.0, 0.05
# A call that is under way gets this much longer than the timeout, and this long after a request to stop.
_SLOW_CALL_SECONDS, _GRACE_SECONDS = 60.0, 2.0


class StorageFailed(RunFailed):
    pass


def never() -> bool:
    return False


def with_retries[Result](action: Callable[[], Result], seconds: float, give_up: Callable[[], bool] = never) -> Result:
    """Calls `action` until the storage answers, for up to `seconds` after its first fault."""
    deadline, pause = None, _TICK
    while True:
        try:
            result = action()
        except OSError as error:
            if not storage.is_fault(error):
                raise
            if deadline is None:
                deadline = time.monotonic() + seconds
                log.warning(f"The storage did not answer ({error}). Trying again for up to {seconds:g} s.")
            if time.monotonic() >= deadline or give_up():
                raise _failed(seconds, str(error)) from None
        else:
            if deadline is not None:
                log.info("The storage answers again.")
            return result
        next_try, pause = min(deadline, time.monotonic() + pause), min(2 * pause, _LONGEST_PAUSE)
        while time.monotonic() < next_try and not give_up():
            time.sleep(_TICK)


def in_time[Result](action: Callable[[], Result], seconds: float, give_up: Callable[[], bool], place: str) -> Result:
    """Returns `action()`, from a thread that can be left behind: a read from a lost network disk may never end."""
    outcome: futures.Future[Result] = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    deadline = time.monotonic() + seconds + _SLOW_CALL_SECONDS
    threading.Thread(target=call, daemon=True).start()
    while not futures.wait([outcome], _GRACE_SECONDS).done:
        if time.monotonic() >= deadline or give_up():
            raise _failed(seconds, f"a read from {place} has not returned")
    return outcome.result()


def _failed(seconds: float, cause: str) -> StorageFailed:
    return StorageFailed(f"The storage did not answer within {seconds:g} s (train.storage_timeout_seconds): {cause}.")
