"""train.shard_weights in plain PyTorch. FSDP gathers a layer's weights for its turn, and scatters their gradients."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from w2v_xla.backends.peers import Replicas
from w2v_xla.lazy import Region, Source, read, whole
from w2v_xla.model.encoder import Model
from w2v_xla.torch_private import foreach


class Shards(Replicas):
    """Each process holds some rows of every tensor, as a DTensor."""

    def __init__(self, timeout_seconds: float, device: torch.device):
        super().__init__(timeout_seconds)
        self.device, self.mesh = device, init_device_mesh(device.type, (self.count,))

    def shard(self, model: Model) -> None:
        for module in (*model.all_layers(), model):
            fully_shard(module, mesh=self.mesh, reshard_after_forward=True)

    def region(self, shape: torch.Size) -> Region:
        """Returns this process's rows as torch.chunk cuts them, which leaves the last processes fewer rows or none."""
        rows = -(-shape[0] // self.count)
        first = min(shape[0], rows * self.index)
        return (range(first, min(shape[0], first + rows)), *whole(shape[1:]))

    def put(self, source: Source) -> Tensor:
        local = read(source, self.region(source.shape)).contiguous().to(self.device)
        strides = torch.empty(source.shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, [Shard(0)], shape=source.shape, stride=strides)

    @staticmethod
    def is_split(tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    @torch.no_grad()
    def local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]

    def sum_gradients(self, gradients: Sequence[Tensor], totals: Tensor) -> None:
        foreach.mul_(self.local(gradients), self.count)  # FSDP has averaged them, at every step.
        self.sum([totals])

    def sum_over_shards(self, value: Tensor) -> Tensor:
        self.sum([value])
        return value
