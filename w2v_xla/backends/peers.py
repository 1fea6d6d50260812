"""The processes of a run. Their talk goes from host to host, so it never waits for a device."""

import contextlib
import datetime
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from w2v_xla.backends.slurm import HIDDEN_GPUS_FIX
from w2v_xla.errors import RunFailed
from w2v_xla.torch_private import foreach

log = logging.getLogger(__name__)

# How long a live process may keep the others waiting, as when it reads a large corpus or compiles.
TIMEOUT = datetime.timedelta(hours=2)
_HEARTBEAT_SECONDS = 1.0


class Peers:
    """The default is a run of one process. Sums have nothing to do there, or where one program spans all devices."""

    def __init__(self) -> None:
        self.index, self.count = 0, 1
        # Runs when another process has gone and this one is about to end.
        self.before_leaving: Callable[[], None] = lambda: None

    def gather(self, value: Any) -> list[Any]:
        """Returns every process's value, in the order of the processes."""
        return [value]

    def any(self, *flags: bool) -> list[bool]:
        """Says of each flag whether any process has set it."""
        return list(flags)

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Sums tensors on the device over the processes, in place."""

    def sum_gradients(self, gradients: Sequence[Tensor], totals: Tensor) -> None:
        """Sums the gradients and the totals over the processes, in place, once an update."""
        self.sum([*gradients, totals])

    def local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Returns what this process does the arithmetic on: the tensors themselves, or its shard of each."""
        return list(tensors)

    def sum_over_shards(self, value: Tensor) -> Tensor:
        """Turns a sum over what `local` gave into the sum over the whole tensors."""
        return value

    def close(self) -> None:
        pass


class DistributedPeers(Peers):
    """These peers talk over torch.distributed, which must have been initialised."""

    def __init__(self, timeout_seconds: float):
        super().__init__()
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT))
        self.any(False)  # Lines the processes up, so that the next group's short timeout is enough to form it.
        heartbeats = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout_seconds))
        self.finished = threading.Event()
        self.heartbeat = threading.Thread(target=self._beat, args=(heartbeats, timeout_seconds), daemon=True)
        self.heartbeat.start()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.count
        with in_contact():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.int32)
        with in_contact():
            dist.all_reduce(votes, group=self.group)
        return votes.bool().tolist()

    def close(self) -> None:
        self.finished.set()
        self.heartbeat.join()
        dist.destroy_process_group()

    def _beat(self, group: Any, timeout_seconds: float) -> None:
        """Ends this process when another has gone: the main thread may be stuck in a device's collective."""
        while True:
            # If it is stuck there with the GIL, this thread stops too. The timer needs no GIL, and exits with status 1.
            faulthandler.dump_traceback_later(2 * (timeout_seconds + _HEARTBEAT_SECONDS), exit=True, file=2)
            running = torch.tensor([not self.finished.is_set()], dtype=torch.int32)
            try:
                dist.all_reduce(running, group=group)
            except RuntimeError as error:
                log.error(lost_contact(error))
                self.before_leaving()
                os._exit(RunFailed.exit_status)
            if not running.item():
                faulthandler.cancel_dump_traceback_later()
                return
            time.sleep(0.05 if self.finished.is_set() else _HEARTBEAT_SECONDS)


class Replicas(DistributedPeers):
    """Each of these processes has a device of its own."""

    def sum(self, tensors: Sequence[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with in_contact():
            dist.all_reduce(flat)  # On a GPU it is the stream that waits, and not the host.
        parts = flat.split([tensor.numel() for tensor in tensors])
        foreach.copy_(list(tensors), [part.view_as(tensor) for part, tensor in zip(parts, tensors)])


@contextlib.contextmanager
def in_contact() -> Iterator[None]:
    """Turns the failure of a collective, as when another process has gone, into RunFailed."""
    try:
        yield
    except RuntimeError as error:
        raise lost_contact(error) from None


def is_of_a_collective(error: Exception) -> bool:
    """FSDP's collectives are inside the model, and gloo's errors have no type."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def lost_contact(error: Exception) -> RunFailed:
    # NCCL connects at its first collective, and gives the cause on the last line of its error.
    if "invalid device ordinal" in str(error):
        return RunFailed(
            "NCCL cannot reach the other GPUs of this node (invalid device ordinal). Each process must see all of "
            f"them. {HIDDEN_GPUS_FIX}."
        )
    if "Duplicate GPU detected" in str(error):
        return RunFailed(
            "Several processes of this run have the same GPU, which NCCL refuses. Start one for each GPU: under "
            "SLURM, give --ntasks-per-node and --gpus-per-node the same number."
        )
    return RunFailed(
        "Lost contact with another process of this run; its output says why. Run the same command on every "
        f"machine to continue from the last checkpoint. ({str(error).splitlines()[0][:200]})"
    )
