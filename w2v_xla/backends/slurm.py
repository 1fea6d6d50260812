"""Tells, from the variables that srun sets, where this task stands among the processes of a run."""

import logging
import os
import re
from collections.abc import Mapping

from w2v_xla.errors import W2vError

log = logging.getLogger(__name__)

# Below the ports that Linux hands out by itself.
_FIRST_PORT, _PORTS = 20_000, 12_000
HIDDEN_GPUS_FIX = "Under SLURM, ask for --gpus-per-node in place of --gpus-per-task, and leave out --gpu-bind"


def is_one_of_several_tasks(environment: Mapping[str, str]) -> bool:
    """A batch script and an interactive shell also know of many tasks, but run alone. Under torchrun, it decides."""
    in_job_step = any(name in environment for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"))
    return in_job_step and _tasks(environment) > 1 and "RANK" not in environment and not _in_pty_shell(environment)


def _in_pty_shell(environment: Mapping[str, str]) -> bool:
    """Says whether this command was typed into the shell that `srun --pty` has made of its first task.

    An srun that is typed there passes SLURM_PTY_PORT on to its own tasks, but gives them no terminal.
    """
    task = environment.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0" or task == str(os.getpid()):
        return False
    # Our own input may be redirected, as by nohup, and a container may hide the task's process.
    return any(os.path.realpath(f"/proc/{process}/fd/0").startswith("/dev/pts/") for process in (task, "self"))


def ranks_of_task(environment: Mapping[str, str], gpus: int) -> list[dict[str, str]]:
    """Returns torchrun's variables for each process of this task. `gpus` is how many it sees, if it uses any."""
    tasks, task, local_task = _tasks(environment), int(environment["SLURM_PROCID"]), int(environment["SLURM_LOCALID"])
    on_each_node = _tasks_on_each_node(environment.get("SLURM_STEP_TASKS_PER_NODE", str(tasks)))
    here = on_each_node[int(environment.get("SLURM_NODEID", 0))]
    if 1 < gpus < here:
        raise W2vError(
            f"srun has put {here} tasks on a node where each sees {gpus} GPUs. Give it --ntasks-per-node={gpus}, or 1."
        )
    processes = max(gpus, 1) if max(on_each_node) == 1 else 1
    if processes == 1 and gpus > here and local_task == 0:
        log.warning(f"{here} task(s) leave some of this node's {gpus} GPUs idle. Give srun --ntasks-per-node={gpus}.")
    if gpus == 1 < here and task == 0:
        log.warning(f"Each of this node's {here} tasks sees one GPU only, which can make NCCL fail. {HIDDEN_GPUS_FIX}.")
    job, step = (int(environment.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    nodes = environment.get("SLURM_STEP_NODELIST") or environment["SLURM_NODELIST"]
    shared = {
        "MASTER_ADDR": environment.get("MASTER_ADDR") or first_node(nodes),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(_FIRST_PORT + (job * 101 + step) % _PORTS),
        "WORLD_SIZE": str(tasks * processes),
        "LOCAL_WORLD_SIZE": str(here * processes),
    }
    # With --gpus-per-task, each task sees only its own GPU.
    return [
        shared | {"RANK": str(task * processes + place), "LOCAL_RANK": str((local_task + place) % (gpus or here))}
        for place in range(processes)
    ]


def first_node(nodes: str) -> str:
    """Turns gpu[007-009,012],login1 into gpu007. scontrol would say too, but a container seldom has it."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _tasks(environment: Mapping[str, str]) -> int:
    return int(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1"))


def _tasks_on_each_node(counts: str) -> list[int]:
    """Turns SLURM's 4(x2),1 into [4, 4, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
