"""Notices compilations that no new shape explains."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence

from w2v_xla.backends import Backend
from w2v_xla.errors import RunFailed
from w2v_xla.training.monitoring.metrics import Stopwatch

log = logging.getLogger(__name__)


class CompilationWatch:
    def __init__(self, backend: Backend, on_recompile: str, stopwatch: Stopwatch | None = None):
        self.backend, self.on_recompile, self.stopwatch = backend, on_recompile, stopwatch or Stopwatch()
        self.seen: set[tuple[str, tuple[int, ...]]] = set()

    @contextlib.contextmanager
    def graph(self, name: str, shape: Sequence[int], update: int) -> Iterator[None]:
        """Watches one piece of device work, which may compile once, the first time that it sees `shape`."""
        key = (name, tuple(shape))
        allowed = 0 if key in self.seen else math.inf if self.backend.compiler.cuts_steps else 1
        self.seen.add(key)
        start, before = time.monotonic(), self.backend.compiler.counters()
        yield
        if allowed > 1:  # It compiles behind our back, and the next step would get the blame.
            self.backend.wait()
        after = self.backend.compiler.counters()
        compiled = after.compilations - before.compilations
        if self.backend.compiler.compiles_ahead and after.fallbacks > before.fallbacks:
            allowed = 0  # The fallback has cut the step, and what came before the cut may have been compiled ahead.
        if compiled and name != "validation":
            self.stopwatch.seconds["compile"] += time.monotonic() - start
        if compiled > allowed:
            message = (
                f"Update {update:,}: the {name} step for shape {list(shape)} compiled {compiled - allowed} graph(s) "
                f"that no new bucket explains, with {after.fallbacks - before.fallbacks} CPU fallback(s). Look for "
                "boolean indexing, .item() or a changing Python number in the model; try --xla-metrics-debug."
            )
            if self.on_recompile == "error":
                raise RunFailed(message)
            log.warning(message)
