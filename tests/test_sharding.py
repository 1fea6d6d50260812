"""train.shard_weights, on XLA's devices and over processes. Each group of processes makes several runs, as its start
and its compilations take longer than its updates.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import socket

import pytest

from tests.helpers import (
    assert_same_run,
    assert_same_training,
    finish,
    free_port,
    needs_xla,
    run_config,
    saved_state,
    start_python,
    start_training,
    wait_until,
)
from tests.test_resume import ENDLESS
from w2v_xla import train
from w2v_xla.backends.slurm import ranks_of_task
from w2v_xla.training.costs import state_bytes
from w2v_xla.training.run_folder import read_metrics

# 24 micro-batches, which 3 processes and 8 devices can share. The norm is clipped, so it must be that of all shards.
SETTINGS = (
    *("train.batch_seconds=12", "data.num_buckets=1", "model.encoder_layers=2", "model.checkpoint_activations=true"),
    *("optimizer.ema_decay=0.5", "optimizer.clip_norm=1", "checkpoint.every_updates=3"),
)
SHARDED = "train.shard_weights=true"


def at_update_3(run_dir, copy):
    shutil.rmtree(shutil.copytree(run_dir, copy) / "checkpoints/000000006")
    return copy


def on_three_processes(folder, settings):
    program = ("-m", "tests.sharded_runs", "processes", folder, *settings, SHARDED)
    ports = ",".join(str(free_port()) for _ in range(5))
    group = {"MASTER_ADDR": "127.0.0.1", "PORTS": ports, "WORLD_SIZE": "3"}
    for process in [start_python(*program, environment=group | {"RANK": rank}) for rank in "012"]:
        finish(process)


def on_eight_devices(folder, settings):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder}/hlo --xla_dump_hlo_as_text"
    program = ("-m", "tests.sharded_runs", "devices", folder, *settings, SHARDED, "device=xla")
    finish(start_python(*program, environment={"CPU_NUM_DEVICES": "8", "XLA_FLAGS": flags}))


@pytest.fixture
def settings(corpus, valid_corpus, tmp_path):
    """tmp_path has an unsharded run, and a copy of it that is to be resumed."""
    settings = (f"data.train={corpus}", f"data.valid={valid_corpus}", *SETTINGS)
    train(run_config(corpus, tmp_path / "whole", *settings))
    at_update_3(tmp_path / "whole", tmp_path / "from whole")
    return settings


def assert_agrees_there_and_back(folder, settings):
    train(run_config(None, at_update_3(folder / "sharded", folder / "to whole"), *settings))
    for name in ("sharded", "from whole", "to whole"):
        assert_same_training(folder / name, folder / "whole")
        assert ("Resuming after update 3" in (folder / name / "train.log").read_text()) == (name != "sharded")
    assert_same_run(folder / "resumed", folder / "sharded")


@pytest.mark.release
def test_three_processes(settings, tmp_path):
    on_three_processes(tmp_path, settings)
    assert_agrees_there_and_back(tmp_path, settings)
    # Only the last process checked that file, and all went back to the checkpoint before.
    assert "model.2.safetensors does not match" in (tmp_path / "resumed/train.log").read_text()
    assert_same_training(tmp_path / "compiled", tmp_path / "whole")
    assert read_metrics(str(tmp_path / "compiled"))[-2]["compilations"] == 1  # For all layers and buckets.

    checkpoint = tmp_path / "sharded/checkpoints/000000006"
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format"] == 3
    held = [json.loads((tmp_path / f"held by {rank}").read_text()) for rank in range(3)]
    whole = state_bytes(run_config(None, tmp_path, *settings), 1)
    for part, size in whole.items():
        assert sum(each[part] for each in held) == size and max(each[part] for each in held) < 0.42 * size
    # Each read its own part of the checkpoint, and none of the gradients, which are not in it.
    assert [each["read"] for each in held] == [each["weights"] + each["optimizer"] + 4 for each in held]
    assert "does not see it there" in (tmp_path / "unshared/train.log").read_text()
    assert not list((tmp_path / "unshared").glob("checkpoints/*/checkpoint.json"))


@needs_xla
@pytest.mark.release
def test_eight_xla_devices(settings, tmp_path):
    on_eight_devices(tmp_path, settings)
    assert_agrees_there_and_back(tmp_path, settings)
    last = read_metrics(str(tmp_path / "sharded"))[-2]
    assert (last["compilations"], last["fallbacks"]) == (3, 0)

    held = json.loads((tmp_path / "held by 0").read_text())
    planned, whole = (state_bytes(run_config(None, tmp_path, *settings, SHARDED), devices) for devices in (8, 1))
    for part in planned:
        assert planned[part] == pytest.approx(held[part], rel=0.1) and held[part] < 0.2 * whole[part]

    weights = {",".join(map(str, weight.shape)) for weight in saved_state(tmp_path / "whole").model.values()}
    graphs = [path.read_text() for path in sorted(tmp_path.glob("hlo/*after_optimizations.txt"))]
    gathered = [set(re.findall(r"= \w+\[([\d,]*)\]\S* all-gather\(", graph)) for graph in graphs]
    step, update, validation = gathered[-3:]  # The self-check's come first.
    assert step and step <= weights and validation == step and not update
    assert not [graph for graph in graphs if re.search(r" (all-to-all|collective-permute)\(", graph)]


def srun_task(task, job):
    """The variables that srun -n 2 sets on one node."""
    names = {"PROCID": task, "LOCALID": task, "NODEID": 0, "JOB_ID": job, "STEP_ID": 0, "NTASKS": 2}
    names |= {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "localhost"}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def job_with_a_free_port():
    for job in range(100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", int(ranks_of_task(srun_task(0, job), 0)[0]["MASTER_PORT"])))
            return job


@pytest.mark.slow
def test_sruns_tasks_train_together_and_one_says_so_when_the_other_dies(corpus, tmp_path):
    job = job_with_a_free_port()
    settings = (*ENDLESS, SHARDED, "train.log_every=2")
    first, second = (start_training(corpus, tmp_path, *settings, environment=srun_task(task, job)) for task in (0, 1))
    try:
        wait_until(lambda: read_metrics(str(tmp_path)), first)
    finally:
        os.killpg(second.pid, signal.SIGKILL)
        second.communicate()
    output = finish(first, 1, timeout=60)
    assert "2 x CPU in 2 process(es)" in output
    assert "Lost contact with another process" in output and "Traceback" not in output
