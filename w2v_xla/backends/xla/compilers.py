"""torch_xla's two ways: trace each step and end it with torch_xla.sync(), or compile ahead and replay the graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as xla_metrics
import torch_xla.runtime as xr
from torch import Tensor

from w2v_xla.backends.compiler import Call, Compiler, Counters
from w2v_xla.backends.xla.ahead import side_by_side
from w2v_xla.backends.xla.graph import Graph, fallback_count, traced


class Synced(Compiler):
    static_shapes = True

    def graph[F: Callable[..., Any]](
        self, function: F, reads: Sequence[Tensor] = (), writes: Sequence[Tensor] = ()
    ) -> F:
        def step(*arguments: Any) -> Any:
            result = traced(function, *arguments)
            torch_xla.sync()
            return result

        return cast(F, step)

    def counters(self) -> Counters:
        return Counters(xla_metrics.counter_value("UncachedCompile") or 0, fallback_count())

    def reset_counters(self) -> None:
        xm.wait_device_ops()
        xla_metrics.clear_all()

    def debug_report(self) -> str:
        return xla_metrics.metrics_report()


class Replay(Synced):
    name = "replay"
    compiles_ahead = True

    def plain(self) -> Compiler:
        return Synced()

    def graph[F: Callable[..., Any]](
        self, function: F, reads: Sequence[Tensor] = (), writes: Sequence[Tensor] = ()
    ) -> F:
        return cast(F, Graph(function, reads, writes))

    def compile_ahead(self, calls: Iterable[Call]) -> Iterator[tuple[str, Exception | None]]:
        return side_by_side(calls, xr.device_type() == "TPU")
