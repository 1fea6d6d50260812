"""Plain PyTorch on a TPU."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from w2v_xla import storage
from w2v_xla.backends.compiler import Compiler
from w2v_xla.backends.eager import EagerBackend
from w2v_xla.backends.static_ctc import StaticCtc
from w2v_xla.backends.torch_tpu.compilers import Deferred, TorchTpuCompiler
from w2v_xla.backends.torch_tpu.ctc import build_ctc
from w2v_xla.backends.tpu_kernels import TpuForms
from w2v_xla.chips import Chip
from w2v_xla.config import TrainConfig
from w2v_xla.errors import W2vError, in_one_line
from w2v_xla.model.kernels import positional_conv_by_group


class TorchTpuKernels(TpuForms):
    def __init__(self, compiler: Compiler, convolves_by_group: bool):
        self.convolves_by_group = convolves_by_group
        # A program of its own, also with split weights. Uncompiled, the host lowers the loop's body at every call.
        self.compute_ctc = compiler.compile(build_ctc())

    @staticmethod
    def barrier(*tensors: Tensor) -> list[Tensor]:
        return torch.tpu.ops.optimization_barrier(list(tensors))  # type: ignore[attr-defined]

    # GELU follows both. TorchTPU gives it contiguous results, where torch.compile expects its input's strides, so
    # the backward pass would be lowered for another layout than it gets.
    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        return super().conv(x, weight, bias, stride).contiguous()

    def positional_conv(self, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
        convolve = positional_conv_by_group if self.convolves_by_group else super().positional_conv
        return convolve(x, weight, bias, groups).contiguous()

    def ctc(self, logits: Tensor, valid: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
        return StaticCtc.apply(self.compute_ctc, logits.float(), valid, labels, label_lengths)


class TorchTpuBackend(EagerBackend):
    collectives = "tpu_dist"

    def __init__(self, train: TrainConfig, on_chip: bool, embedded: bool = False, chip: Chip | None = None):
        tpu: Any = torch.tpu  # type: ignore[attr-defined]
        if train.compile_cache and not embedded:
            # The third tier is the one that lasts. It needs the second, which a machine's processes share in memory.
            os.environ["TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"] = storage.absolute(train.compile_cache)
            os.environ.setdefault("TORCH_TPU_TIER2_COMPILATION_CACHE", "w2v_xla")
        precision = ("bf16" if on_chip else "fp32") if train.precision == "auto" else train.precision
        super().__init__(torch.device("tpu"), precision, train, embedded)
        compiles = on_chip if train.compile is None else train.compile  # XLA's CPU plugin cannot run the result.
        self.compiler = TorchTpuCompiler(self.can_shard) if compiles else Deferred()
        # A grouped convolution is many times slower on XLA's CPU plugin. Lowered programs stay those of a chip.
        self.kernels = TorchTpuKernels(self.compiler, convolves_by_group=not (on_chip or compiles))
        self.description = f"TorchTPU {tpu.get_device_properties().name if on_chip else 'CPU'}"
        if chip:
            self.peak_flops, self.hbm_bytes = chip.flops, chip.hbm_bytes
        if not embedded:
            _set_precision(precision)
            tpu.eager_mode = tpu.EagerMode.DEFER_AND_FUSE
        if self.layout.processes > 1:
            atexit.register(_leave_alone)
        # The first upload starts the runtime. It must precede the process's first backward pass, even one on the meta
        # device, as autograd counts the devices only once.
        try:
            self.put(torch.zeros(1))
        except RuntimeError as error:
            raise W2vError(
                f"TorchTPU cannot open the device ({in_one_line(error)}). Check that no other process is using it."
            ) from None

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        before = torch.get_float32_matmul_precision()
        try:
            _set_precision(self.precision)
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def wait(self) -> None:
        torch.accelerator.synchronize()


def _set_precision(precision: str) -> None:
    """A TPU rounds the inputs of fp32 products to bf16 unless told not to."""
    torch.set_float32_matmul_precision("highest" if precision == "fp32" else "medium")


def _leave_alone() -> None:
    """At its exit TorchTPU waits for all processes of the group, which after a failure of this one never come."""
    if dist.is_initialized():
        dist.destroy_process_group()
