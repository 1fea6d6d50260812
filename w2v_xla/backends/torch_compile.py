"""torch.compile, a layer at a time: one graph serves all layers and buckets."""

import errno
import logging
import os
import tempfile
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from w2v_xla import storage, torch_private
from w2v_xla.backends.compiler import Compiler, Counters
from w2v_xla.errors import in_one_line, is_out_of_memory
from w2v_xla.model.encoder import Model
from w2v_xla.model.noise import Noise

log = logging.getLogger(__name__)

# More than any run has: there are at most 256 buckets, each with a training and a validation graph.
_MAX_GRAPHS = 1_024


class TorchCompiler(Compiler):
    name = "torch.compile"
    advice = ". If it lacks a C++ compiler or Python.h, run apt-get install g++ python3-dev"
    cuts_steps = True

    def __init__(self, options: dict[str, Any] | None = None):
        self.options, self.has_failed, self.uncounted = options, False, 0

    def plain(self) -> Compiler:
        return Compiler()

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        torch_private.allow_graphs(_MAX_GRAPHS)
        return cast(F, torch.compile(function, fullgraph=True, dynamic=False, options=self.options))

    def compile_model[F: Callable[..., Any]](self, model: Model, forward: F) -> F:
        for part in (*model.encoder.front_end.parts_to_compile(), *model.all_layers()):
            part.forward = _for_any_bucket(self._compile_or_not(part.forward))  # type: ignore[method-assign]
        return forward

    def _compile_or_not[F: Callable[..., Any]](self, function: F) -> F:
        """Falls back on the function itself: the self-check has compiled a few operations, and not the model's."""
        compiled = self.compile(function)

        def call(*arguments: Any, **options: Any) -> Any:
            if not self.has_failed:
                try:
                    return compiled(*arguments, **options)
                except torch_private.compiler_error() as error:
                    if is_out_of_memory(error):
                        raise
                    log.warning(f"torch.compile fails ({in_one_line(error)}). Going on without it, more slowly.")
                    self.has_failed = True
            return function(*arguments, **options)

        return cast(F, call)

    def counters(self) -> Counters:
        return Counters(torch_private.compiled_graphs() - self.uncounted)

    def reset_counters(self) -> None:
        self.uncounted = torch_private.compiled_graphs()


def _for_any_bucket(compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Tells torch.compile that the rows and frames of the arguments, [B, T, ...], will vary, and nothing else."""

    def call(*arguments: Any, **options: Any) -> Tensor:
        for tensor in (each.keys if isinstance(each, Noise) else each for each in arguments if each is not None):
            torch_private.let_vary(tensor, list(range(min(2, tensor.dim()))))
        return compiled(*arguments, **options)

    return call


def inductor(cache: str | None, options: dict[str, Any] | None = None) -> TorchCompiler:
    """Returns the compiler of a CPU or a GPU. Left to itself, it would keep its work in a temporary folder."""
    place = cache or os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(storage.cache_folder() / "inductor")
    try:
        if storage.is_url(place):
            raise OSError(errno.ENOTDIR, "it needs a local folder")
        os.makedirs(place := storage.absolute(place), exist_ok=True)
        tempfile.TemporaryFile(dir=place).close()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = place  # Triton's cache lies within it.
    except OSError as error:
        log.warning(f"torch.compile cannot keep its work in {place}: {error.strerror}. Set train.compile_cache.")
    return TorchCompiler(options)
