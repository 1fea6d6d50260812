"""How a backend turns a step into work for its device. The default runs each operation as it comes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from w2v_xla.model.encoder import Model


class Counters(NamedTuple):
    compilations: int = 0
    fallbacks: int = 0


class Call(NamedTuple):
    """Holds what `Compiler.graph` made, with arguments of the shapes that it will get."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Compiler:
    name: str | None = None  # A compiler that has one is checked against its `plain` form.
    advice = ""  # to follow the news that it has failed
    static_shapes = False  # It compiles for each shape, and so wants inputs padded to a few lengths.
    cuts_steps = False  # into as many graphs as it likes
    compiles_ahead = False
    runs_to_compile = False  # `compile_ahead` executes each call, with its side effects.

    def plain(self) -> "Compiler":
        """Returns the slower way, which rests on no private call."""
        return self

    def graph[F: Callable[..., Any]](
        self, function: F, reads: Sequence[Tensor] = (), writes: Sequence[Tensor] = ()
    ) -> F:
        """Makes `function` one unit of device work, which returns a tensor, a tuple of them, or None.

        Beyond its arguments (tensors and batches) it may depend on `reads` and change `writes` in place.
        """
        return function

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        """Compiles a forward pass apart from the rest of its graph, if that is this compiler's way."""
        return function

    def compile_model[F: Callable[..., Any]](self, model: Model, forward: F) -> F:
        """Compiles `forward`, which calls the model, or else the model's layers one by one."""
        return forward

    def compile_ahead(self, calls: Iterable[Call]) -> Iterator[tuple[str, Exception | None]]:
        """Compiles each call, and yields their names as they end, each with any error. See `runs_to_compile`."""
        return ((call.name, None) for call in calls)

    def counters(self) -> Counters:
        return Counters()

    def reset_counters(self) -> None:
        pass

    def debug_report(self) -> str:
        return ""
