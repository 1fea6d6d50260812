"""Plain PyTorch on a GPU, with a process for each."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from w2v_xla import torch_private
from w2v_xla.backends import adam
from w2v_xla.backends.cuda.kernels import CudaKernels, FlashKernels
from w2v_xla.backends.eager import EagerBackend
from w2v_xla.backends.torch_compile import inductor
from w2v_xla.batch import Batch, concatenate
from w2v_xla.chips import gpu_flops
from w2v_xla.config import TrainConfig
from w2v_xla.errors import W2vError, in_one_line, is_out_of_memory


class CudaBackend(EagerBackend):
    pin_memory = True
    collectives = "nccl"

    def __init__(self, train: TrainConfig, embedded: bool = False):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        require_usable(device)
        if not embedded:
            torch.cuda.set_device(device)
            # With a mask, cuDNN's attention gives NaN gradients at some lengths (pytorch issue 196678).
            torch.backends.cuda.enable_cudnn_sdp(False)
        precision = train.precision
        if precision == "auto":
            precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        if not embedded:  # Asking for fp32 means all of its bits.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
        # Flash attention is a private call, so it is left to those that make a self-check.
        wants_flash = train.faster_attention and not embedded and precision != "fp32"
        has_flash = wants_flash and torch.cuda.get_device_capability(device) >= (8, 0)
        super().__init__(device, precision, train, embedded)
        self.kernels, self.adam = (FlashKernels if has_flash else CudaKernels)(self.can_shard), adam.fused
        self.description = torch.cuda.get_device_name(device)
        self.peak_flops = gpu_flops(self.description)
        if train.compile is not False:
            self.compiler = inductor(train.compile_cache, torch_private.without_size_thresholds())

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        # By these switches, as reading allow_tf32 raises in a process that has used them.
        switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
        before = [switch.fp32_precision for switch in switches]
        benchmark = torch.backends.cudnn.benchmark
        try:
            torch.backends.cudnn.benchmark = False  # A caller's setting would have it time every new shape.
            for switch in switches:
                switch.fp32_precision = "ieee"
            yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            for switch, precision in zip(switches, before):
                switch.fp32_precision = precision

    def put(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory can make the host wait for the GPU.
        return super().put(tensor.pin_memory() if tensor.numel() < 1024 else tensor)

    def put_batch(self, *batches: Batch) -> Batch:
        """Joins the batches on the GPU, so that they are copied from pinned memory. The host keeps which layers run."""
        return concatenate([dataclasses.replace(each.map(self.put), kept_layers=each.kept_layers) for each in batches])

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def memory_needed(self, work: Callable[[], None]) -> int:
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def wait(self) -> None:
        torch.cuda.synchronize()


def require_usable(device: torch.device) -> None:
    """PyTorch lists a GPU that it has no kernels for, and fails at the first operation."""
    if device.index >= (count := torch.cuda.device_count()):
        raise W2vError(f"LOCAL_RANK is {device.index}, but PyTorch sees {count} GPU(s). Start a process for each GPU.")
    try:
        torch.ones(8, device=device).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        if "no kernel image" not in str(error):
            raise W2vError(f"GPU {device.index} does not work ({in_one_line(error)}). Check nvidia-smi.") from None
        major, minor = torch.cuda.get_device_capability(device)
        name, built_for = torch.cuda.get_device_name(device), ", ".join(torch.cuda.get_arch_list())
        raise W2vError(
            f"torch {torch.__version__} has no kernels for this {name} (sm_{major}{minor}), only for {built_for}. "
            "Install a build that has them, from pytorch.org/get-started. A V100 works with torch 2.9: run "
            "`scripts/setup xla` in a clone of w2v_xla, which needs Python 3.12 or 3.13, and use .venv-xla/bin."
        ) from None
