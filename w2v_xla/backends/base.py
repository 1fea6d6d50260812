"""What the trainer needs from a device. The defaults suit a single process running plain PyTorch."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from w2v_xla.backends import adam
from w2v_xla.backends.compiler import Compiler
from w2v_xla.backends.peers import Peers
from w2v_xla.batch import Batch, concatenate
from w2v_xla.data.layout import Layout
from w2v_xla.lazy import LazyTensor, Region, Source, cut, read, shape_of, slices, whole
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import Kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Backend:
    """A backend chooses its kernels, its compiler and its peers as it opens, and nothing changes them afterwards."""

    pin_memory = False
    can_shard = False  # whether put_state can split a tensor
    peak_flops: float | None = None  # of one device, in 16 bits
    hbm_bytes: int | None = None  # of one device, if its steps are sized by an estimate
    is_checked = False  # by self_check

    def __init__(self, device: torch.device, precision: str = "fp32", kernels: Kernels | None = None):
        self.device, self.precision, self.description = device, precision, str(device)
        self.kernels, self.compiler, self.peers, self.layout = kernels or Kernels(), Compiler(), Peers(), Layout()
        self.adam: Callable[..., None] = adam.in_passes

    def using(self, **others: Any) -> "Backend":
        """Returns a backend on the same device that has these attributes in place of its own."""
        backend = copy.copy(self)
        vars(backend).update(others)
        return backend

    def for_larger_steps(self) -> "Backend":
        """Returns the backend for a run in which a device takes several micro-batches at once."""
        return self

    def autocast(self) -> contextlib.AbstractContextManager:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, dtype=DTYPES[self.precision])

    def precise(self) -> contextlib.AbstractContextManager:
        """Sets the device up for single clips of any length in full precision, and restores the process afterwards."""
        return contextlib.nullcontext()

    def put(self, tensor: Tensor) -> Tensor:
        """Puts a host tensor on every device."""
        return tensor.to(self.device, non_blocking=self.pin_memory)

    def put_state(self, source: Source, shard: bool) -> Tensor:
        """With `shard`, the tensor is split among the devices if it can be, and this process reads only its part."""
        return self.put(read(source).contiguous())

    def shard(self, model: Model) -> None:
        """Readies a model on the meta device for weights that are split."""

    def pieces(self, tensor: Tensor) -> dict[Region, LazyTensor]:
        """Returns what this process saves of a tensor. Each piece is fetched when it is read, with no other's help."""
        return {whole(tensor.shape): self._lazy_fetch(tensor)} if self.layout.process == 0 else {}

    def _lazy_fetch(self, tensor: Tensor, region: Region | None = None) -> LazyTensor:
        held = region or whole(tensor.shape)
        return LazyTensor(shape_of(held), tensor.dtype, lambda part: cut(self.fetch([tensor])[0][slices(held)], part))

    def put_batch(self, *batches: Batch) -> Batch:
        """Joins this process's micro-batches of one step, and puts each on its device."""
        return concatenate(batches).map(self.put)

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns copies on the host, of tensors that this process has all of."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def fetch_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns this process's rows of results that have a row for each of a batch's."""
        return self.fetch(tensors)

    def free_memory(self) -> int:
        """Returns the bytes that a step can have, or 0 if the device cannot tell or gains nothing by larger steps."""
        return 0

    def memory_needed(self, work: Callable[[], None]) -> int:
        """Does the work, and returns the most bytes that it held. It is asked only if there is `free_memory`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def profile(self, folder: str) -> Iterator[None]:
        """Writes a profile of the work within into a local folder."""
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(os.path.join(folder, "trace.json.gz"))

    def seed(self, seed: int) -> None:
        """Seeds the device's own generator, for kernels that use it."""

    def wait(self) -> None:
        """Returns when the device has finished what it was given."""


def split_dimension(shape: Sequence[int], devices: int) -> int | None:
    """Returns the first dimension that the devices can share evenly. XLA leaves a tensor without one whole."""
    return next((dim for dim, size in enumerate(shape) if size % devices == 0), None)
