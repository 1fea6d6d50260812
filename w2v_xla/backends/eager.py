"""What the CPU, CUDA and TorchTPU share: plain PyTorch, in one process or one for each device."""

import os
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from w2v_xla.backends.base import Backend
from w2v_xla.backends.network import join_processes
from w2v_xla.backends.peers import Replicas
from w2v_xla.config import TrainConfig
from w2v_xla.data.layout import Layout
from w2v_xla.lazy import LazyTensor, Region, Source
from w2v_xla.model.encoder import Model

if TYPE_CHECKING:
    from w2v_xla.backends.fsdp import Shards


class EagerBackend(Backend):
    collectives = "gloo"  # torch.distributed's backend

    def __init__(self, device: torch.device, precision: str, train: TrainConfig, embedded: bool):
        super().__init__(device, precision)
        self.shards: Shards | None = None
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or embedded:
            return
        with join_processes(self.collectives):
            if train.shard_weights:
                from w2v_xla.backends import fsdp  # Its imports take a second.

                self.peers = self.shards = fsdp.Shards(train.peer_timeout_seconds, device)
            else:
                self.peers = Replicas(train.peer_timeout_seconds)
        self.layout, self.can_shard = Layout(self.peers.count, self.peers.count, self.peers.index), train.shard_weights

    def put_state(self, source: Source, shard: bool) -> Tensor:
        return self.shards.put(source) if shard and self.shards else super().put_state(source, shard)

    def shard(self, model: Model) -> None:
        if self.shards:
            self.shards.shard(model)

    def pieces(self, tensor: Tensor) -> dict[Region, LazyTensor]:
        if self.shards is None or not self.shards.is_split(tensor):
            return super().pieces(tensor)
        region = self.shards.region(tensor.shape)
        return {region: self._lazy_fetch(self.shards.local([tensor])[0])} if all(region) else {}
