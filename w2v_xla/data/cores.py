"""Runs work on several cores, in forked processes."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from w2v_xla.errors import RunFailed

_work: Callable[[Any], Any]  # in a worker


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """Returns this process's share of the cores, where a run has a process for each device."""
    # srun may have bound each task to its share already, so what is divided is the node's allocation.
    shared = int(os.environ.get("SLURM_CPUS_ON_NODE") or usable_cores())
    return max(1, min(usable_cores(), shared // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


@contextlib.contextmanager
def forked_pool[Job, Result](
    work: Callable[[Job], Result], workers: int
) -> Iterator[Callable[[Job], futures.Future[Result]]]:
    """Gives the function that starts a job. Workers share our memory, and end with the block, or when we are killed."""
    lifeline, others = os.pipe(), set(multiprocessing.active_children())
    pool = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, *lifeline))
    try:
        yield lambda job: pool.submit(_do, job)
    except BrokenProcessPool:
        raise RunFailed("A worker was killed, most likely for lack of memory. Run the same command to go on.") from None
    finally:
        for end in lifeline:
            os.close(end)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # One that hung inside fork() took no job, and would never end.
        pool.shutdown()


def in_order[Job, Result](work: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result]:
    """Maps `work` over short jobs. Unlike a pool's own `map`, it takes only a few of them ahead."""
    if workers == 1:
        yield from map(work, jobs)
        return
    started = collections.deque[futures.Future[Result]]()
    with forked_pool(work, workers) as start:
        try:
            for job in jobs:
                started.append(start(job))
                if len(started) > 2 * workers:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            futures.wait(started)  # The pool would wait for ever for the rest of a result that is half sent.


def _start_worker(work: Callable[[Any], Any], listening: int, ours: int) -> None:
    def leave_with_the_parent() -> None:
        os.read(listening, 1)
        os._exit(0)

    global _work
    _work = work
    os.close(ours)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_the_parent, daemon=True).start()


def _do(job: Any) -> Any:
    return _work(job)
