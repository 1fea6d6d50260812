"""Starts one process for each local GPU, or under TorchTPU for each of a TPU's local devices.

torchrun would do, but it kills its workers 30 s after a SIGTERM, perhaps in mid-save, and hides their exit status.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import torch

from w2v_xla.backends import slurm
from w2v_xla.backends.select import register_torch_tpu, uses_torch_tpu
from w2v_xla.backends.torch_tpu.processes import ranks_of_host
from w2v_xla.data.loader import STOP_SIGNALS


def local_ranks(device: str) -> list[dict[str, str]]:
    """Returns torchrun's variables for each process that this command stands for. A single one is this very process."""
    if device == "tpu" and uses_torch_tpu(device) and "RANK" not in os.environ:
        register_torch_tpu(on_tpu=True)
        ranks = ranks_of_host()
        meeting = {name: os.environ.get(name, value) for name, value in _meeting_here().items()}
        return [meeting | rank for rank in ranks] if ranks[0]["WORLD_SIZE"] != "1" else [{}]
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if device != "tpu" and slurm.is_one_of_several_tasks(os.environ):  # The hosts of a TPU find each other.
        return slurm.ranks_of_task(os.environ, gpus)
    return on_this_machine(gpus) if gpus > 1 and "RANK" not in os.environ else [{}]


def _meeting_here() -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


def on_this_machine(processes: int) -> list[dict[str, str]]:
    shared = _meeting_here() | {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def launch(arguments: Sequence[str], ranks: list[dict[str, str]], stdout: int | None = None) -> int:
    """Runs `python arguments` in each process, passes stop signals on, and returns the first bad exit status."""
    processes = len(ranks)
    shared = ({"OMP_NUM_THREADS": "1"} if processes > 1 else {}) | dict(os.environ)
    children = [subprocess.Popen([sys.executable, *arguments], env=shared | rank, stdout=stdout) for rank in ranks]

    def pass_on(number: int, frame: object) -> None:
        for child in children:
            child.send_signal(number)

    for stop in STOP_SIGNALS:
        signal.signal(stop, pass_on)
    try:
        # A child that fails before the group has formed would leave the others waiting for it.
        while True:
            _, wait_status = os.wait()
            status = os.waitstatus_to_exitcode(wait_status)
            if status != 0:
                return status if status > 0 else 1
            processes -= 1
            if processes == 0:
                return 0
    finally:
        for child in children:
            try:
                child.wait(timeout=30)
            except subprocess.TimeoutExpired:
                child.kill()
