"""Keeps the processes of a run together when one of them cannot go on."""

from collections.abc import Callable, Iterator

from w2v_xla.backends.peers import Peers
from w2v_xla.data.reader import LoadedStep
from w2v_xla.errors import RunFailed
from w2v_xla.retry import StorageFailed


class StopRequested(Exception):
    """Every process raises this when one of them has been asked to stop."""


class Outage(RunFailed):
    """Every process raises this, with the message of the first whose storage failed."""


def lockstep(
    loaded: Iterator[LoadedStep], peers: Peers, stop_requested: Callable[[], bool], *, interruptible: bool
) -> Iterator[LoadedStep]:
    """Yields a step once every process has its share, as a device would wait for ever for one that does not come.

    A request to stop ends an `interruptible` pass at once, and any other only if it is waiting for the storage.
    """
    while True:
        step, failure = None, None
        try:
            step = next(loaded, None)
        except StorageFailed as error:
            failure = str(error)
        stop, failed = peers.any(stop_requested(), failure is not None)
        if stop and (failed or (interruptible and step is not None)):
            raise StopRequested
        if failed:
            raise Outage(next(filter(None, peers.gather(failure))))
        if step is None:
            return
        yield step
