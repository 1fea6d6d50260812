"""From srun's variables to ranks. test_sharding.py trains under them."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from w2v_xla import W2vError
from w2v_xla.backends import peers, slurm
from w2v_xla.backends.launch import local_ranks
from w2v_xla.backends.slurm import first_node
from w2v_xla.data import cores
from w2v_xla.errors import RunFailed

KEYS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
JOB = {"JOB_ID": 7, "NODELIST": "gpu[01-04]", "NTASKS": 16, "PROCID": 0, "LOCALID": 0, "NODEID": 0}


def ranks(gpus, variables, device="cuda", **others):
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()} | others
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch.object(torch.cuda, "device_count") as count:
        count.return_value = gpus
        return local_ranks(device)


def task(tasks, per_node, number, local, node):
    step = {"STEP_ID": 0, "STEP_NODELIST": "gpu[03-04]", "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": per_node}
    return JOB | step | {"PROCID": number, "LOCALID": local, "NODEID": node}


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        (4, task(8, "4(x2)", 6, 2, 1), [(6, 2, 8, 4)]),
        (1, task(8, "4(x2)", 6, 2, 1), [(6, 0, 8, 4)]),
        (2, task(2, "1(x2)", 1, 0, 1), [(2, 0, 4, 2), (3, 1, 4, 2)]),
        (1, task(3, "2,1", 2, 0, 1), [(2, 0, 3, 1)]),
    ],
    ids=["a task for each GPU", "--gpus-per-task=1", "a task for each node", "unequal nodes"],
)
def test_each_gpu_gets_one_process(gpus, variables, expected):
    found = ranks(gpus, variables)
    assert [tuple(int(rank[key]) for key in KEYS) for rank in found] == expected
    assert {rank["MASTER_ADDR"] for rank in found} == {"gpu03"}


def test_jobs_and_steps_meet_on_ports_of_their_own_unless_told():
    first = task(8, "4(x2)", 6, 2, 1)
    ports = [
        ranks(4, first | change)[0]["MASTER_PORT"] for change in ({}, {"PROCID": 0}, {"JOB_ID": 8}, {"STEP_ID": 1})
    ]
    assert ports[0] == ports[1] and len(set(ports)) == 3
    assert ranks(4, first, MASTER_ADDR="ib0", MASTER_PORT="5")[0].items() >= {
        ("MASTER_ADDR", "ib0"),
        ("MASTER_PORT", "5"),
    }


@pytest.fixture
def pids():
    """Gives a process with a terminal, as the first task of srun --pty has, and one with a pipe, as others have."""
    terminal = os.openpty()
    processes = [subprocess.Popen(["sleep", "600"], stdin=stdin) for stdin in (terminal[1], subprocess.PIPE)]
    yield [process.pid for process in processes]
    for process in processes:
        process.kill()
        process.communicate()
    for end in terminal:
        os.close(end)


def test_tasks_that_inherit_the_pty_port_of_sallocs_shell_are_one_run(pids):
    for number, pid in ((0, pids[1]), (0, os.getpid()), (1, pids[1])):
        (found,) = ranks(2, task(2, "2", number, number, 0) | {"PTY_PORT": 1, "TASK_PID": pid})
        assert (found["RANK"], found["WORLD_SIZE"]) == (str(number), "2")


@pytest.mark.parametrize(("task_pid", "expected"), [("0", "False"), ("$$", "True")], ids=["a container", "no shell"])
def test_a_command_with_a_terminal_runs_alone_unless_it_is_the_task_itself(task_pid, expected):
    variables = {f"SLURM_{name}": str(value) for name, value in (task(2, "2", 0, 0, 0) | {"PTY_PORT": 1}).items()}
    # By its path, as importing the package would import torch.
    program = f"import os, runpy; print(runpy.run_path({slurm.__file__!r})['is_one_of_several_tasks'](os.environ))"
    shell = ["sh", "-c", f'export SLURM_TASK_PID={task_pid}; exec "$@"', "sh", sys.executable, "-c", program]
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as terminal:
        assert subprocess.check_output(shell, stdin=terminal, env=os.environ | variables, text=True).strip() == expected


def test_what_is_not_one_of_sruns_tasks_waits_for_no_other(pids):
    several = task(8, "4(x2)", 0, 0, 0)
    shell = several | {"PTY_PORT": 1, "TASK_PID": pids[0]}
    for variables in (JOB, shell, task(1, "1", 0, 0, 0)):  # The first is a batch script.
        assert ranks(1, variables) == [{}]
        assert [(rank["MASTER_ADDR"], rank["WORLD_SIZE"]) for rank in ranks(2, variables)] == [("127.0.0.1", "2")] * 2
    assert ranks(4, several, RANK="3") == ranks(0, several, "tpu") == [{}]


def test_tasks_that_do_not_match_the_gpus_are_pointed_out(caplog):
    with pytest.raises(W2vError, match="--ntasks-per-node=2"):
        ranks(2, task(8, "4(x2)", 0, 0, 0))
    ranks(8, task(8, "4(x2)", 0, 0, 0))
    assert "idle" in caplog.text and "NCCL" not in caplog.text
    ranks(1, task(8, "4(x2)", 0, 0, 0))
    assert "--gpus-per-node in place of --gpus-per-task" in caplog.text


@pytest.mark.parametrize(
    ("cause", "fix"),
    [
        ("Cuda failure 101 'invalid device ordinal'", "--gpus-per-node in place of --gpus-per-task"),
        ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "--gpus-per-node the same number"),
    ],
)
def test_a_failure_of_nccl_that_sruns_options_cause_names_them(cause, fix):
    failure = torch.distributed.DistBackendError(f"NCCL error in: NCCLUtils.cpp:94\nLast error:\n{cause}")
    with mock.patch.object(peers.dist, "all_reduce", side_effect=failure), pytest.raises(RunFailed, match=fix):
        peers.Replicas.sum(None, [torch.ones(1)])


@pytest.mark.parametrize(
    ("usable", "allocated"),
    [(8, "32"), (32, "32"), (128, "32"), (32, "")],
    ids=["bound by srun", "not bound", "not confined to the job", "without SLURM"],
)
def test_four_processes_share_32_cores_once(usable, allocated, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: usable)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", allocated)
    assert cores.own_cores() == 8


def test_the_first_node_of_a_list():
    lists = ("a", "a-1,b", "gpu[007-009,012],z", "r[2,4]n[05-06]", "x,y[1-2]")
    assert list(map(first_node, lists)) == ["a", "a-1", "gpu007", "r2n05", "x"]
