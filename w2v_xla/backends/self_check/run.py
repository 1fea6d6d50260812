"""Makes the comparisons, and gives the backend to use, which has the plain form of whatever does not pass."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from w2v_xla.backends import adam
from w2v_xla.backends.base import Backend
from w2v_xla.backends.self_check import compiler, kernels
from w2v_xla.config import Config
from w2v_xla.errors import RunFailed, in_one_line

log = logging.getLogger(__name__)

# Of a tensor's norm. Two sound forms differ by a rounding or two, and a chip's exp and log are less exact than a CPU's.
TOLERANCES = {"fp32": 5e-4, "fp16": 1e-2, "bf16": 3e-2}

Trial = Callable[[], Sequence[Tensor]]


def self_check(backend: Backend, config: Config) -> tuple[Backend, dict[str, str | None]]:
    """Returns the backend to use, and the problem of each thing that was checked. Every process must call this."""
    start, problems = time.monotonic(), {}

    def fails(name: str, ours: Trial, plain: Trial, price: str, advice: str = "") -> bool:
        problem = compare(backend, ours, plain)
        problems[name] = problem and problem + advice
        if problem:
            log.warning(
                f"Self-check: {'the ' * name.endswith('kernel')}{name} {problems[name]}. Going on without it{price}."
            )
        return bool(problem)

    for name, sample in kernels.samples(backend.kernels, config).items():
        ours, plain = partial(sample.run, backend, backend.kernels), partial(sample.run_plainly, backend)
        if fails(f"{name} kernel", ours, plain, kernels.price(name)):
            backend = backend.using(kernels=kernels.without(backend.kernels, name))
    if backend.adam is not adam.in_passes:
        ours, plain = (partial(kernels.move_a_little, backend, config, form) for form in (backend.adam, adam.in_passes))
        if fails("fused Adam", ours, plain, ", a little more slowly"):
            backend = backend.using(adam=adam.in_passes)
    if (wanted := backend.compiler).name:
        ours, plain = (partial(compiler.train_a_little, backend, config, each) for each in (wanted, wanted.plain()))
        if fails(wanted.name, ours, plain, ", more slowly", wanted.advice):
            backend = backend.using(compiler=wanted.plain(), kernels=backend.kernels.using(faster_attention=None))
    backend.compiler.reset_counters()
    if passed := [name.removesuffix(" kernel") for name, problem in problems.items() if not problem]:
        log.info(f"Self-check  passed: {', '.join(passed)} ({time.monotonic() - start:.1f} s)")
    return backend.using(is_checked=True), problems


def compare(backend: Backend, ours: Trial, plain: Trial) -> str | None:
    expected, problem = plain(), None
    try:
        error = largest_error(ours(), expected)
        if not error <= TOLERANCES[backend.precision]:
            problem = f"differs from the plain form by {error:.2%}" if error == error else "gives NaN or infinity"
    except RunFailed:  # Another process has gone.
        raise
    except Exception as failure:
        problem = f"fails ({in_one_line(failure)})"
    return next(filter(None, backend.peers.gather(problem)), None)


def largest_error(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error of any tensor, over that tensor's norm, or NaN if one is not finite."""
    errors = []
    for found, wanted in zip(ours, expected, strict=True):
        if found.shape != wanted.shape:
            raise ValueError(f"a result has the shape {list(found.shape)}, not {list(wanted.shape)}")
        errors.append((found.double() - wanted.double()).norm() / wanted.double().norm().clamp(min=1e-30))
    return float(torch.stack(errors).nan_to_num(torch.nan, torch.nan).max())
