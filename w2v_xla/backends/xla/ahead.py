"""Compiles graphs in threads, before they are first run. torch_xla lets go of the GIL while it compiles."""

import os
import time
from collections.abc import Iterable, Iterator
from concurrent import futures

import torch_xla.debug.metrics as xla_metrics
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

from w2v_xla.backends.compiler import Call
from w2v_xla.backends.xla import private
from w2v_xla.backends.xla.graph import Graph
from w2v_xla.chips import GIB
from w2v_xla.data.cores import own_cores

# Of the host's memory. The TPU's compiler has taken Large within the first.
_BYTES_TO_COMPILE = {True: 24 * GIB, False: 4 * GIB}


def side_by_side(calls: Iterable[Call], on_tpu: bool) -> Iterator[tuple[str, Exception | None]]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    threads = max(1, min(own_cores(), memory // _BYTES_TO_COMPILE[on_tpu]))
    running: dict[futures.Future, str] = {}

    def first_ended() -> tuple[str, Exception | None]:
        future = next(futures.as_completed(running))
        return running.pop(future), future.exception()  # type: ignore[return-value]

    with futures.ThreadPoolExecutor(threads) as pool:
        for name, graph, arguments in calls:
            if not isinstance(graph, Graph):
                yield name, None
                continue
            if len(running) == threads:
                yield first_ended()
            outputs, lookups = graph.trace_ahead(*arguments), _lookups()
            # The next trace marks other donors, so it waits until this graph has taken its own to the cache.
            with alias_with_buffer_donor_config():
                running[future := pool.submit(private.compile_pending, outputs)] = name
                while _lookups() == lookups and not future.done():
                    time.sleep(0.001)
        while running:
            yield first_ended()


def _lookups() -> int:
    return sum(xla_metrics.counter_value(name) or 0 for name in ("CachedCompile", "UncachedCompile"))
