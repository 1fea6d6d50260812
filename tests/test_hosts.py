"""Several machines: two XLA hosts, a folder that they do not share, and a network of two nodes."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from tests.helpers import (
    ROOT,
    assert_same_training,
    finish,
    free_port,
    micro,
    needs_xla,
    run_config,
    start_python,
    train_arguments,
    two_processes,
    wait_until,
)
from tests.test_resume import ENDLESS
from w2v_xla import train
from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.training.run_folder import read_metrics

FOUR_DEVICES = ("train.batch_seconds=4", "data.num_buckets=1", "optimizer.ema_decay=0.5")


def two_xla_hosts(corpus, run_dir, *settings):
    """gcloud's worker 0 is the second process, as it may be on a pod."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "CPU_NUM_DEVICES": "2"}
    command = ("-m", "tests.xla_host", *train_arguments(corpus, run_dir, "device=xla", *settings))
    hosts = [shared | {"HOST_INDEX": str(host), "TPU_WORKER_ID": str(1 - host)} for host in range(2)]
    return [start_python(*command, environment=host) for host in hosts]


@needs_xla
@pytest.mark.release
def test_two_xla_hosts_stop_together_resume_and_have_one_devices_numbers(corpus, valid_corpus, tmp_path):
    settings = (*FOUR_DEVICES, *ENDLESS, f"data.valid={valid_corpus}", "train.log_every=2", "optimizer.lr=1e-4")
    first, second = two_xla_hosts(corpus, tmp_path / "two", *settings)
    wait_until(lambda: read_metrics(str(tmp_path / "two")), first)
    second.send_signal(signal.SIGTERM)
    writer, other = finish(first, 75), finish(second, 75)
    assert "(worker 1), by this process" in writer and "4 device(s) x 2 accumulation" in writer
    assert "(worker 1), by another process" in other and "accumulation" not in other
    (update,) = saved_updates(str(tmp_path / "two"))
    end = f"train.max_updates={update + 4}"
    for host in two_xla_hosts(corpus, tmp_path / "two", *settings, end):
        finish(host)
    train(run_config(corpus, tmp_path / "one", *settings, end))
    assert_same_training(tmp_path / "two", tmp_path / "one")


@needs_xla
@pytest.mark.slow
def test_when_an_xla_host_dies_the_other_exits_with_an_error(corpus, tmp_path):
    first, second = two_xla_hosts(corpus, tmp_path, *FOUR_DEVICES, *ENDLESS, "train.peer_timeout_seconds=10")
    wait_until(lambda: read_metrics(str(tmp_path)), first)
    os.killpg(second.pid, signal.SIGKILL)
    second.communicate()
    output = finish(first, 1, timeout=60)
    assert "Lost contact with another process" in output and "Traceback" not in output


@needs_xla
@pytest.mark.parametrize(("chip", "most_queued"), [("CPU", 1), ("TPU", 31)])
def test_a_host_waits_for_its_device_before_a_replay_would_block_with_the_gil(chip, most_queued, monkeypatch):
    """A replay blocks once 32 runs are queued, and on the CPU also behind a run whose result it writes over."""
    import torch_xla.core.xla_model as xm

    from w2v_xla.backends.xla import graph, private

    monkeypatch.setitem(graph._RUNS_BETWEEN_WAITS, "CPU", graph._RUNS_BETWEEN_WAITS[chip])
    backend = open_backend("xla", micro().train)
    x, calls = backend.put(torch.zeros(2)), []
    add_one = backend.compiler.graph(lambda: [x.add_(1), None][1], writes=[x])
    for _ in range(3):  # Tracing has waits of its own.
        add_one()
    wait, replay = xm.wait_device_ops, private.run_compiled
    monkeypatch.setattr(xm, "wait_device_ops", lambda: [calls.append(" "), wait()][1])
    monkeypatch.setattr(private, "run_compiled", lambda *arguments: [calls.append("r"), replay(*arguments)][1])
    for _ in range(100):
        add_one()
    queued = list(map(len, "".join(calls).split()))
    assert sum(queued) == 100 and x.tolist() == [103, 103]
    assert most_queued / 2 < max(queued) <= most_queued  # With many more waits, a TPU would stand idle.


ONE_IS_STUCK_WITH_THE_GIL = """
import ctypes
from w2v_xla.training.step import Learner
if os.environ["RANK"] == "1":
    Learner._update = lambda *_: ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.slow
def test_a_process_that_is_stuck_with_the_gil_still_ends(corpus, tmp_path):
    first, second = two_processes(ONE_IS_STUCK_WITH_THE_GIL, corpus, tmp_path, "train.peer_timeout_seconds=3")
    assert "Timeout" in finish(second, 1, timeout=120) and "Lost contact" in finish(first, 1)


ONE_HAS_ITS_OWN_DISK = """
from w2v_xla.training import hosts
hosts._TIMEOUT_SECONDS = 0.1
os.chdir({!r} + os.environ["RANK"])
"""


@pytest.mark.slow
def test_a_run_dir_that_the_machines_do_not_share_is_refused(corpus, tmp_path):
    for rank in "01":
        (tmp_path / f"disk{rank}").mkdir()
    for process in two_processes(ONE_HAS_ITS_OWN_DISK.format(str(tmp_path / "disk")), corpus, "run"):
        output = finish(process, 2)
        assert f"cannot be seen by a process on {socket.gethostname()}" in output and "Traceback" not in output
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {".lock"}


# Two networks of this test's own, with a cable between them and no way out. Both nodes are called localhost.
TWO_NODES = """
hostname localhost
unshare --net sleep 300 & far=$!
trap 'kill $far' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add near type veth peer name far netns $far
ip link set lo up; ip address add 192.0.2.1/24 dev near; ip link set near up
nsenter --target $far --net sh -ec 'ip link set lo up; ip address add 192.0.2.2/24 dev far; ip link set far up'
export MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1
RANK=1 nsenter --target $far --net "$@" & second=$!
RANK=0 "$@"
wait $second
"""


@pytest.mark.slow
def test_nodes_whose_names_lead_to_loopback_find_each_other(corpus, tmp_path):
    private = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    if subprocess.run([*private, "ip link add near type veth peer name far"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and network namespaces")
    command = [*private, TWO_NODES, "sh", sys.executable, "-m", "w2v_xla.cli.train", *train_arguments(corpus, tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "so gloo uses near" in result.stderr and saved_updates(str(tmp_path)) == [6]
