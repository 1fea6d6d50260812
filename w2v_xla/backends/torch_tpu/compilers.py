"""TorchTPU's two ways: it defers operations and compiles them in groups, or it takes what torch.compile gives."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from w2v_xla.backends.compiler import Call, Compiler, Counters
from w2v_xla.backends.torch_compile import TorchCompiler
from w2v_xla.backends.torch_tpu import private
from w2v_xla.model.encoder import Model


class Deferred(Compiler):
    static_shapes = cuts_steps = compiles_ahead = runs_to_compile = True
    uncounted = 0

    def graph[F: Callable[..., Any]](
        self, function: F, reads: Sequence[Tensor] = (), writes: Sequence[Tensor] = ()
    ) -> F:
        tpu: Any = torch.tpu  # type: ignore[attr-defined]

        def step(*arguments: Any) -> Any:
            with tpu.set_eager_mode(tpu.EagerMode.DEFER_AND_FUSE):
                result = function(*arguments)
            torch.accelerator.current_stream().record_event()  # Starts what has been deferred, and does not wait.
            return result

        return cast(F, step)

    def compile_ahead(self, calls: Iterable[Call]) -> Iterator[tuple[str, Exception | None]]:
        """TorchTPU compiles only what it executes."""
        for name, function, arguments in calls:
            failure = None
            try:
                function(*arguments)
                torch.accelerator.synchronize()
            except RuntimeError as error:
                failure = error.with_traceback(None)  # Its frames would keep the step's tensors on the device.
                with contextlib.suppress(RuntimeError):  # The step's other graphs end with the same error.
                    torch.accelerator.synchronize()
            yield name, failure

    def counters(self) -> Counters:
        return Counters(private.count_compilations() - self.uncounted)

    def reset_counters(self) -> None:
        self.uncounted = private.count_compilations()


class TorchTpuCompiler(Deferred, TorchCompiler):
    advice = ""

    def __init__(self, has_split_weights: bool):
        super().__init__()
        self.has_split_weights = has_split_weights

    def plain(self) -> Compiler:
        return Deferred()

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        compiled = super().compile(function)

        def with_scalars_of_their_own(*arguments: Any, **options: Any) -> Any:
            """TorchTPU saves a scalar that is a view as a copy, and lowers the backward pass for the view."""
            return compiled(*arguments, **{k: x.clone() if isinstance(x, Tensor) else x for k, x in options.items()})

        return cast(F, with_scalars_of_their_own)

    def compile_model[F: Callable[..., Any]](self, model: Model, forward: F) -> F:
        """A TPU wants the whole step at static shapes, but FSDP's hooks cannot be part of a graph."""
        if not self.has_split_weights:
            return self._compile_or_not(forward)
        for part in (model.encoder.front_end, *model.all_layers()):
            part.forward = self._compile_or_not(part.forward)  # type: ignore[method-assign]
        return forward
