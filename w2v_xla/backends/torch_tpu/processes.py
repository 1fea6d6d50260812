"""Where this machine's devices stand in their slice."""

import os

import torch

from w2v_xla.errors import W2vError, in_one_line


def ranks_of_host() -> list[dict[str, str]]:
    """Returns torchrun's variables for each local device. TorchTPU puts its own in the environment, to be inherited."""
    try:
        torch.tpu.distributed.set_tpu_launch_env()  # type: ignore[attr-defined]
    except (ValueError, RuntimeError) as error:
        raise W2vError(
            f"TorchTPU cannot tell how this slice is laid out ({in_one_line(error)}). On a pod, set "
            "TPU_WORKER_HOSTNAMES and TORCH_TPU_TOPOLOGY on each host, as docs/tpu.md shows."
        ) from None
    devices = len(os.environ["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(","))
    here = devices // int(os.environ.get("NNODES", 1))
    first = here * int(os.environ.get("NODE_RANK", 0))
    shared = {"WORLD_SIZE": str(devices), "LOCAL_WORLD_SIZE": str(here)}
    return [shared | {"RANK": str(first + index), "LOCAL_RANK": str(index)} for index in range(here)]
