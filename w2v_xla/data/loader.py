"""Reads steps in worker processes, ahead of the device, and reads again those that the storage did not deliver."""

import collections
import contextlib
import functools
import itertools
import multiprocessing.connection
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Semaphore
from typing import Any

from torch.utils.data import DataLoader, Dataset

from w2v_xla import storage, torch_private
from w2v_xla.data.cores import own_cores
from w2v_xla.data.reader import LoadedStep, StepReader
from w2v_xla.data.schedule import Step
from w2v_xla.errors import RunFailed, W2vError
from w2v_xla.retry import in_time, never, with_retries

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# A worker is told of its next steps until they hold this many rows. Their downloads hide a bucket's latency.
_ROWS_AHEAD = 32
_FORK_SECONDS, _FORK_TRIES = 10.0, 3


@dataclass
class _Failed:
    """A worker returns this in place of raising, as DataLoader would bury the message in a traceback."""

    step: Step
    error: Exception


class _Steps(Dataset):
    def __init__(self, reader: StepReader):
        self.reader = reader

    def __getitem__(self, work: tuple[Step, list[int]]) -> LoadedStep | _Failed:
        step, expected = work
        try:
            self.reader.expect(expected)
            return self.reader.read(step)
        except (OSError, W2vError) as error:
            return _Failed(step, error)


def _looking_ahead(steps: Iterable[Step], workers: int) -> Iterator[tuple[Step, list[int]]]:
    """Yields each step, with its clips and those that its worker gets next: DataLoader deals steps out in turn."""
    steps, turn = iter(steps), max(1, workers)
    coming = collections.deque(itertools.islice(steps, 1))
    while coming:
        rows = sum(len(batch.clips) for batch in coming[0].micro_batches)
        reach = 1 + turn * -(-_ROWS_AHEAD // rows)
        coming.extend(itertools.islice(steps, max(0, reach - len(coming))))
        own = itertools.islice(coming, 0, None, turn)
        expected = [clip for step in own for batch in step.micro_batches for clip in batch.clips]
        yield coming.popleft(), expected


def default_workers(for_a_gpu: bool) -> int:
    """Returns a quarter of this process's cores, which leaves small machines to the model, or more for a GPU."""
    return min(16, max(1, own_cores() * (3 if for_a_gpu else 1) // 4))


@contextlib.contextmanager
def load_steps(
    reader: StepReader, steps: Iterable[Step], pin_memory: bool = False, give_up: Callable[[], bool] = never
) -> Iterator[Iterator[LoadedStep]]:
    """Gives the loaded steps. An outage raises StorageFailed once it lasts too long, or once `give_up` says so."""
    config, timeout = reader.config, reader.config.train.storage_timeout_seconds
    place = " or ".join(table.root for table in reader.mixture.tables)
    workers = default_workers(pin_memory) if config.data.num_workers is None else config.data.num_workers
    iterator, processes = _start(reader, _looking_ahead(steps, workers), workers, pin_memory)

    def next_step() -> LoadedStep | None:
        try:
            loaded = in_time(lambda: next(iterator, None), timeout, give_up, place)
        except (RuntimeError, OSError, EOFError):
            _first_ended(processes)  # Waits for PyTorch's signal handler, which would otherwise interrupt the cleanup.
            raise
        if not isinstance(loaded, _Failed):
            return loaded
        if not (isinstance(loaded.error, OSError) and storage.is_fault(loaded.error)):
            raise loaded.error
        return with_retries(
            lambda: in_time(lambda: reader.read(loaded.step), timeout, give_up, place), timeout, give_up
        )

    try:
        yield iter(next_step, None)
    except (RuntimeError, OSError, EOFError) as error:
        # PyTorch raises a worker's death from a signal handler, and so at any point of the caller's block.
        if ended := _first_ended(processes):
            raise RunFailed(
                f"A data loader process {ended}, most likely for lack of memory or of space in /dev/shm. "
                "Lower data.num_workers, and run the same command to continue from the last checkpoint."
            ) from error
        raise
    finally:
        reader.expect([])
        _stop(iterator, processes)


def _start(
    reader: StepReader, work: Iterator[tuple[Step, list[int]]], workers: int, pin_memory: bool
) -> tuple[Any, list[BaseProcess]]:
    """Returns a DataLoader's iterator and its workers, once each of them runs.

    A child can hang inside fork() if another thread was entering the interpreter just then, as gloo's do after a
    collective. So workers that do not report are forked again.
    """
    for _ in range(_FORK_TRIES):
        work, own = itertools.tee(work)
        running = multiprocessing.get_context("fork").Semaphore(0)
        loader = DataLoader(
            _Steps(reader),
            batch_size=None,
            sampler=own,
            collate_fn=lambda loaded: loaded,
            num_workers=workers,
            pin_memory=pin_memory and workers > 0,  # Without workers it would be done in a thread that has no GPU set.
            prefetch_factor=4 if workers else None,
            worker_init_fn=functools.partial(_report, running),
            multiprocessing_context="fork" if workers else None,  # Forked workers share the corpus's memory.
        )
        # Workers inherit this mask, so a signal to the whole group cannot kill them before the run has saved.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            iterator = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        processes = torch_private.workers_of(iterator) if workers else []
        with contextlib.suppress(RuntimeError):  # PyTorch's signal handler raises a worker's death.
            if all(running.acquire(timeout=_FORK_SECONDS) for _ in processes):
                return iterator, processes
        _stop(iterator, processes)
    raise RunFailed("The data loader's processes do not start. Lower data.num_workers, or set it to 0.")


def _report(running: Semaphore, worker: int) -> None:
    running.release()


def _stop(iterator: Any, processes: list[BaseProcess]) -> None:
    if processes:
        with contextlib.suppress(RuntimeError):
            torch_private.shut_down_workers(iterator)
    for process in processes:
        process.kill()  # One that is stuck is deaf to SIGTERM, and would hang the exit.


def _first_ended(processes: list[BaseProcess]) -> str | None:
    """Says how a worker has ended, if one has that should not have."""
    if processes:
        # Its pipes close a moment before its status can be had, and before PyTorch's handler raises its death.
        with contextlib.suppress(RuntimeError):
            multiprocessing.connection.wait([process.sentinel for process in processes], timeout=0.5)
            time.sleep(0.2)
    for status in (process.exitcode for process in processes):
        if status:
            return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    return None
