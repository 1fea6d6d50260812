"""One training on any layout: SPMD over CPU devices, and gloo processes."""

import math
import os
import re
import shlex
import shutil
import signal

import pytest

from benchmarks.processes import LAUNCH
from tests.helpers import (
    assert_same_training,
    finish,
    free_port,
    needs_xla,
    run_config,
    saved_state,
    start_python,
    start_training,
    train_arguments,
    two_processes,
    wait_until,
)
from tests.test_resume import ENDLESS
from w2v_xla import train
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.training.run_folder import read_metrics


@pytest.fixture(scope="module")
def settings(valid_corpus):
    """Eight micro-batches an update, with every kind of noise on."""
    return (
        f"data.valid={valid_corpus}",
        "train.batch_seconds=4",
        "checkpoint.every_updates=3",
        "optimizer.ema_decay=0.5",
    )


@pytest.fixture(scope="module")
def one_device(corpus, settings, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one")
    train(run_config(corpus, run_dir, *settings))
    assert min(line.get("padding_fraction", 1) for line in read_metrics(str(run_dir))) > 0.05
    return run_dir


def spmd(devices, corpus, run_dir, *settings, flags=""):
    environment = {"CPU_NUM_DEVICES": str(devices), "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} {flags}"}
    output = finish(start_training(corpus, run_dir, "device=xla", *settings, environment=environment))
    assert f"{devices} device(s) x {8 // devices} accumulation step(s)" in output
    return run_dir


@pytest.fixture(scope="module")
def eight_devices(corpus, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    dump = f"--xla_dump_to={folder}/hlo --xla_dump_hlo_as_text"
    return spmd(8, corpus, folder / "run", *settings, "optimizer.shard_state=true", flags=dump)


def assert_graphs_are_bounded(run_dir):
    """Two buckets, the update, and two buckets of validation."""
    last = read_metrics(str(run_dir))[-2]
    assert (last["compilations"], last["fallbacks"]) == (2 + 1 + 2, 0)


@needs_xla
@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_spmd_with_accumulation(devices, corpus, settings, one_device, tmp_path):
    assert_same_training(spmd(devices, corpus, tmp_path, *settings), one_device)
    assert_graphs_are_bounded(tmp_path)


@needs_xla
@pytest.mark.slow
def test_eight_devices_with_sharded_optimizer_state(eight_devices, one_device):
    assert_same_training(eight_devices, one_device)
    assert_graphs_are_bounded(eight_devices)


@needs_xla
@pytest.mark.slow
def test_the_partitioned_program_holds_one_micro_batch_and_gathers_no_activations(eight_devices):
    dumps = [path.read_text() for path in sorted(eight_devices.parent.glob("hlo/*after_optimizations.txt"))]
    dumps = dumps[next(place for place, text in enumerate(dumps) if " u8[" in text) :]  # Past the self-check's.
    steps = [text for text in dumps if " u8[" in text]
    assert len(steps) == 4
    weights = {weight.numel() for weight in saved_state(eight_devices).model.values()}
    for text in steps:
        rows, samples = map(int, re.search(r"f32\[(\d+),(\d{4})\]", text.splitlines()[0]).groups())
        assert rows == 8000 // samples
        assert not re.search(r" (all-gather|all-to-all|collective-permute)(-start)?\(", text)
        reduced = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text)))
        sizes = {math.prod(map(int, re.findall(r"\d+", shape))) for shape in reduced}
        assert sizes and all(size <= max(weights) for size in sizes)
    (update,) = (text for text in dumps if text not in steps)
    assert "all-gather" in update and "f32[3,16]" in update.splitlines()[0]  # An eighth of a [24, 16] moment.


@needs_xla
@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 1, "eager"])
def test_a_checkpoint_from_eight_devices_resumes_elsewhere(devices, corpus, settings, eight_devices, tmp_path):
    run_dir = shutil.copytree(eight_devices, tmp_path / "run")
    shutil.rmtree(run_dir / "checkpoints/000000006")
    if devices == 2:
        spmd(2, corpus, run_dir, *settings)
    else:
        train(run_config(corpus, run_dir, *settings, "device=xla" if devices == 1 else "device=cpu"))
    assert "Resuming after update 3" in (run_dir / "train.log").read_text()
    assert_same_training(run_dir, eight_devices)


@pytest.mark.slow
def test_two_gloo_processes_from_our_launcher(corpus, settings, one_device, tmp_path):
    output = finish(
        start_python("-c", LAUNCH, "-m", "w2v_xla.cli.train", *train_arguments(corpus, tmp_path, *settings))
    )
    assert output.count("2 device(s) x 4 accumulation step(s)") == 1
    assert_same_training(tmp_path, one_device)


def test_gradients_are_reduced_once_per_update(corpus, tmp_path, monkeypatch):
    from w2v_xla.backends.peers import Peers

    calls = []
    monkeypatch.setattr(Peers, "sum", lambda self, tensors: calls.append(len(tensors)))
    train(run_config(corpus, tmp_path, "train.batch_seconds=4", "train.max_updates=3"))
    assert len(calls) == 3


def two_nodes(corpus, run_dir, *settings):
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    command = ("-m", "w2v_xla.cli.train", *train_arguments(corpus, run_dir, *settings))
    return [start_python(*torchrun, f"--node-rank={node}", *command) for node in range(2)]


@pytest.mark.slow
def test_two_torchrun_nodes_train_stop_and_resume_together(corpus, settings, tmp_path):
    settings = (*settings, *ENDLESS, "checkpoint.every_updates=0", "train.log_every=2", "optimizer.lr=1e-4")
    nodes = two_nodes(corpus, tmp_path / "two", *settings)
    wait_until(lambda: read_metrics(str(tmp_path / "two")), nodes[0])
    nodes[1].send_signal(signal.SIGTERM)  # To the node that does not write.
    assert "Interrupted, and saved" in finish(nodes[0], 1)  # torchrun turns every other status into 1.
    finish(nodes[1], 1)
    (update,) = saved_updates(str(tmp_path / "two"))
    end = f"train.max_updates={update + 2}"
    for node in two_nodes(corpus, tmp_path / "two", *settings, end):
        finish(node)
    train(run_config(corpus, tmp_path / "one", *settings, end))
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "goes silent"])
def test_when_one_process_is_lost_the_other_exits_with_an_error(corpus, tmp_path, fate):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    settings = (*ENDLESS, "train.peer_timeout_seconds=4")
    first, second = (start_training(corpus, tmp_path, *settings, environment=group | {"RANK": r}) for r in "01")
    try:
        wait_until(lambda: read_metrics(str(tmp_path)), first)
        os.killpg(second.pid, fate)
        output = finish(first, 1, timeout=60)
        assert "Lost contact with another process" in output and "Traceback" not in output
    finally:
        os.killpg(second.pid, signal.SIGKILL)
        second.communicate()


SLOW_SAVE_OF_A_SICK_RUN = """
from w2v_xla.training import run_folder
from w2v_xla.training.monitoring import health
write, health.Health.check = run_folder.write_index, lambda self, *_: setattr(self, "must_stop", True) or ["Ill."]
run_folder.write_index = lambda *arguments: (time.sleep(3), write(*arguments))
"""


@pytest.mark.slow
def test_at_a_health_stop_all_processes_wait_for_the_save(corpus, tmp_path):
    first, second = two_processes(SLOW_SAVE_OF_A_SICK_RUN, corpus, tmp_path, "health.stop=true")
    output = finish(second, 1)
    assert saved_updates(str(tmp_path)) == [2]
    output += finish(first, 1)
    assert output.count("health.stop=false goes on") == 2 and "Lost contact" not in output


ONE_LOSES_ITS_STORAGE = """
from w2v_xla.data.reader import StepReader
from w2v_xla.storage import StorageFault
read, reads = StepReader.read, iter(range(4 * 4 + 2 if os.environ["RANK"] == "1" else 999))
def failing(*arguments):
    if next(reads, None) is None:
        raise StorageFault("the disk of the second")
    return read(*arguments)
StepReader.read = failing
"""


@pytest.mark.slow
def test_an_outage_of_one_process_in_mid_update_stops_all_with_a_checkpoint(corpus, settings, one_device, tmp_path):
    for process in two_processes(
        ONE_LOSES_ITS_STORAGE, corpus, tmp_path, *settings, "train.storage_timeout_seconds=0.2"
    ):
        assert "the disk of the second. The run has stopped, and saved at update 4" in finish(process, 1)
    train(run_config(corpus, tmp_path, *settings))
    assert_same_training(tmp_path, one_device)


@pytest.mark.slow
def test_a_run_that_more_devices_cannot_share_gets_advice_that_works(corpus, tmp_path):
    train(run_config(corpus, tmp_path / "run", "train.device_batch_seconds=null"))
    settings = ("train.device_batch_seconds=null", "train.max_updates=8")
    output, _ = (finish(process, 2) for process in two_processes("", corpus, tmp_path / "run", *settings))
    assert "Continue it on 1 device(s)" in output
    for process in two_processes(
        "", corpus, tmp_path / "run", *settings, *shlex.split(output.partition("adding: ")[2])
    ):
        finish(process)
    assert saved_updates(str(tmp_path / "run-2")) == [8]
