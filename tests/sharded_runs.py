"""What each process of test_sharding.py does: python -m tests.sharded_runs KIND FOLDER key=value ..."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import after_update, micro
from w2v_xla import train
from w2v_xla.checkpoint.draft import Draft
from w2v_xla.checkpoint.tensor_files import TensorFile
from w2v_xla.errors import RunFailed
from w2v_xla.lazy import LazyTensor, cut, read, slices
from w2v_xla.training.step import Learner

kind, folder, settings = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
rank, ports = int(os.environ.get("RANK", 0)), iter(os.environ.get("PORTS", "").split(","))
learners, held = [], {"read": 0}


def run(name, *more):
    os.environ["MASTER_PORT"] = next(ports, "")
    train(micro(*settings, f"run_dir={folder / name}", *more))


def bytes_on_one_device(tensor):
    if kind == "processes":
        return tensor.to_local().nbytes
    import torch_xla.distributed.spmd as xs

    return max(shard.data.nbytes for shard in xs.XLAShardedTensor(tensor).local_shards)


def measure():
    learner = learners[-1]
    learner.backend.wait()
    moments = [*(x for key, x in learner.optimizer.state.items() if "_moment." in key), *learner.ema.values()]
    for part, tensors in {
        "weights": learner.state.values(),
        "gradients": learner.gradients.values(),
        "optimizer": moments,
    }.items():
        held[part] = sum(map(bytes_on_one_device, tensors))


def noting(learner, *arguments, initialise=Learner.__init__):
    initialise(learner, *arguments)
    learners.append(learner)


def counting(file, memory, start, fill=TensorFile._fill):
    fill(file, memory, start)
    held["read"] += memory.nbytes


def on_a_disk_of_its_own(draft, path, initialise=Draft.__init__):
    initialise(draft, path.replace("unshared", "elsewhere") if rank else path)


def check_a_host_with_half_the_devices(patch):
    """XLA's CPU client cannot span hosts, so this one is told that it has only some of its devices."""
    from w2v_xla.backends import open_backend
    from w2v_xla.backends.xla import private

    patch.setattr(private, "shard_regions", lambda x, of=private.shard_regions: [of(x)[i] for i in (5, 0, 1, 4)])
    backend, tensor, asked = open_backend("xla", micro().train), torch.randn(3, 16), []
    source = LazyTensor(tensor.shape, tensor.dtype, lambda region: asked.append(region) or cut(tensor, region))
    pieces = backend.pieces(backend.put_state(source, shard=True))
    assert asked == list(pieces) == [(range(3), range(4)), (range(3), range(8, 12))]
    assert all(torch.equal(read(piece), tensor[slices(region)]) for region, piece in pieces.items())


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Learner, "__init__", noting)
    after_update(patch, 5, measure)
    run("sharded")
if rank == 0:
    newest = shutil.copytree(folder / "sharded", folder / "resumed") / "checkpoints/000000006"
    damaged = max(newest.glob("model*"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(TensorFile, "_fill", counting)
    run("resumed")
run("from whole")
(folder / f"held by {rank}").write_text(json.dumps(held))

with pytest.MonkeyPatch.context() as patch:
    if kind == "devices":
        check_a_host_with_half_the_devices(patch)
    else:
        from w2v_xla.backends.cpu import backend
        from w2v_xla.backends.fused_kernels import FusedKernels
        from w2v_xla.model.kernels import Kernels

        with pytest.MonkeyPatch.context() as as_on_cuda:  # But for the kernel whose dropout is its own.
            as_on_cuda.setattr(FusedKernels, "attention", Kernels.attention)
            as_on_cuda.setattr(backend, "CpuKernels", FusedKernels)
            as_on_cuda.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
            run("compiled", "train.compile=true")
        patch.setattr(Draft, "__init__", on_a_disk_of_its_own)
        with pytest.raises(RunFailed, match="does not see it there"):
            run("unshared", "train.max_updates=1")
