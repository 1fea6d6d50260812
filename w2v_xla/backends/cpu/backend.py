"""Plain PyTorch on the CPU."""

import torch

from w2v_xla.backends import adam
from w2v_xla.backends.cpu.kernels import CpuKernels
from w2v_xla.backends.eager import EagerBackend
from w2v_xla.backends.torch_compile import inductor
from w2v_xla.config import TrainConfig


class CpuBackend(EagerBackend):
    def __init__(self, train: TrainConfig, embedded: bool = False):
        super().__init__(torch.device("cpu"), "fp32" if train.precision == "auto" else train.precision, train, embedded)
        self.description, self.kernels, self.adam = "CPU", CpuKernels(self.can_shard), adam.fused
        if train.compile:
            self.compiler = inductor(train.compile_cache)
