"""One program spans all devices of all hosts (SPMD), with the batch split along its rows."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.backends import get_mat_mul_precision

from w2v_xla.backends.base import Backend, split_dimension
from w2v_xla.backends.network import join_processes
from w2v_xla.backends.peers import DistributedPeers
from w2v_xla.backends.xla import pallas, private
from w2v_xla.backends.xla.compilers import Replay, Synced
from w2v_xla.backends.xla.kernels import TpuKernels, XlaKernels
from w2v_xla.backends.xla.sharding import device_mesh, gather_weights_in_turn, partition
from w2v_xla.batch import Batch, concatenate
from w2v_xla.chips import Chip
from w2v_xla.config import TrainConfig
from w2v_xla.data.layout import Layout
from w2v_xla.errors import W2vError
from w2v_xla.lazy import LazyTensor, Region, Source, read, slices, whole
from w2v_xla.model.encoder import Model

log = logging.getLogger(__name__)


class XlaBackend(Backend):
    can_shard = True

    def __init__(self, train: TrainConfig, embedded: bool = False, chip: Chip | None = None):
        on_tpu = xr.device_type() == "TPU"
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not embedded:
            raise W2vError("On XLA one process drives all local devices. Start it once, without torchrun or srun -n.")
        if train.compile_cache and not embedded:  # pytorch/xla issue 9094
            log.warning(
                "train.compile_cache has no effect under torch_xla, which cannot load the graphs that it has stored. "
                "Each start compiles again."
            )
        # This must be settled before the runtime starts.
        if (on_tpu or int(os.environ.get("CPU_NUM_DEVICES", 1)) > 1) and not embedded and not xr.is_spmd():
            xr.use_spmd()

        precision = ("bf16" if on_tpu else "fp32") if train.precision == "auto" else train.precision
        super().__init__(torch_xla.device(), precision, TpuKernels() if on_tpu else XlaKernels())
        if on_tpu and not embedded:
            set_tpu_precision(precision)
        self.description = f"XLA {xr.device_type()}"
        self.compiler = Synced() if train.compile is False else Replay()
        if chip:
            self.peak_flops, self.hbm_bytes = chip.flops, chip.hbm_bytes
        self.mesh = None
        if xr.is_spmd():
            self.layout = Layout(xr.global_runtime_device_count(), xr.process_count(), xr.process_index())
            self.mesh = device_mesh()
        if self.layout.processes > 1 and not embedded:
            import torch_xla.distributed.xla_backend as _  # noqa: F401  Registers xla://.

            with join_processes("gloo", "xla://"):
                self.peers = DistributedPeers(train.peer_timeout_seconds)
        if on_tpu and precision == "bf16" and train.faster_attention and train.compile is not False:
            self.kernels.faster_attention = pallas.attention_if_installed(self.mesh)

    def for_larger_steps(self) -> Backend:
        return self.using(kernels=self.kernels.using(convolves_by_group=True)) if self.layout.devices > 1 else self

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        before = get_mat_mul_precision()
        try:
            set_tpu_precision(self.precision)
            yield
        finally:
            private.set_product_precision(before)

    def put(self, tensor: Tensor) -> Tensor:
        return self._upload(tensor, self.mesh and self._sharding(tensor, None))

    def put_state(self, source: Source, shard: bool) -> Tensor:
        split = split_dimension(source.shape, self.mesh.size()) if shard and self.mesh else None
        if split is None:
            return self.put(read(source))
        # torch_xla takes this host's shards out of a whole tensor. The rest is never touched, so it takes no memory.
        tensor, everything = torch.empty(source.shape, dtype=source.dtype), whole(source.shape)
        size = source.shape[split] // self.mesh.size()  # type: ignore[union-attr]
        for (places,) in self._local_places:
            region = (*everything[:split], range(places.start * size, places.stop * size), *everything[split + 1 :])
            tensor[slices(region)] = read(source, region)
        return self._upload(tensor, self._sharding(tensor, split))

    @functools.cached_property
    def _local_places(self) -> list[Region]:
        """Returns where in the mesh this host's devices are."""
        places = torch.zeros(self.mesh.size())  # type: ignore[union-attr]
        return _local_regions(self._upload(places, self._sharding(places, 0)))

    def shard(self, model: Model) -> None:
        if self.mesh:
            gather_weights_in_turn(model, self.mesh)

    def pieces(self, tensor: Tensor) -> dict[Region, LazyTensor]:
        if not _is_split(tensor):
            return super().pieces(tensor)
        return {region: self._lazy_fetch(tensor, region) for region in _local_regions(tensor)}

    def put_batch(self, *batches: Batch) -> Batch:
        if self.mesh is None:
            return super().put_batch(*batches)
        # With `minibatch`, each host uploads its own rows of the global tensor.
        minibatch = self.layout.processes > 1
        return concatenate(batches).map(lambda x: self._upload(x, self._sharding(x, 0, minibatch)))

    def _sharding(self, tensor: Tensor, split_dim: int | None, minibatch: bool = False) -> xs.ShardingSpec:
        return xs.ShardingSpec(self.mesh, partition(tensor.dim(), split_dim), minibatch)

    def _upload(self, tensor: Tensor, sharding: xs.ShardingSpec | None) -> Tensor:
        return xm.send_cpu_data_to_device(tensor, self.device, sharding)[0]

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.wait()
        return [_join_local_shards(tensor) if _is_split(tensor) else tensor.detach().cpu() for tensor in tensors]

    def fetch_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.mesh is None:
            return self.fetch(tensors)
        places = [place for (span,) in self._local_places for place in span]  # On a pod they need not be neighbours.
        return [x.unflatten(0, (self.mesh.size(), -1))[places].flatten(0, 1) for x in self.fetch(tensors)]

    @contextlib.contextmanager
    def profile(self, folder: str) -> Iterator[None]:
        xp.start_trace(folder)
        try:
            yield
        finally:
            xp.stop_trace()

    def wait(self) -> None:
        xm.wait_device_ops()


def set_tpu_precision(precision: str) -> None:
    private.set_product_precision("highest" if precision == "fp32" else "default")


def _join_local_shards(tensor: Tensor) -> Tensor:
    """Joins shards on the host, as torch_xla would compile a graph for each tensor. Other hosts' parts stay unset."""
    joined = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in xs.XLAShardedTensor(tensor).local_shards:
        joined[tuple(shard.indices)] = shard.data
    return joined


def _local_regions(tensor: Tensor) -> list[Region]:
    """Returns the regions, with neighbours joined, that this host holds of a tensor split along one dimension."""
    regions: list[Region] = []
    for region in sorted(private.shard_regions(tensor), key=lambda region: [span.start for span in region]):
        if regions and all(last == span or last.stop == span.start for last, span in zip(regions[-1], region)):
            region = tuple(range(last.start, span.stop) for last, span in zip(regions.pop(), region))
        regions.append(region)
    return regions


def _is_split(tensor: Tensor) -> bool:
    return "devices=" in xs.XLAShardedTensor(tensor).sharding_spec
