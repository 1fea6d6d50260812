"""w2v-check. test_end_to_end.py runs it from a wheel."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, command, contents, finish, free_port, needs_xla, start_python
from w2v_xla.check.report import anonymous
from w2v_xla.cli import check

CHECKS = ["devices", "self-check", "collectives", "pretraining", "save and resume", "fine-tuning"]
CHECKS += ["compilations", "speed"]


def checked(*arguments, status=0, **environment):
    """The report, and its checks by name. Nothing else may be on stdout."""
    line = [sys.executable, "-m", "w2v_xla.cli.check", "--json", *arguments]
    result = subprocess.run(line, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
    report = json.loads(result.stdout)
    return report, {each["name"]: each for each in report["checks"]}


def with_fault(tmp_path, code):
    """An environment in which every process starts with `code`."""
    imports = "import os\nfrom w2v_xla.backends import peers\nfrom w2v_xla.backends.cpu import backend, kernels"
    (tmp_path / "sitecustomize.py").write_text(f"{imports}\n{code}")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.slow
def test_a_sound_machine_is_ready_and_the_report_gives_nothing_away(trained_run):
    before = contents(trained_run)
    report, checks = checked("--device", "cpu", f"run_dir={trained_run}", AWS_SECRET_ACCESS_KEY="hunter2")
    assert report["verdict"] == "ready" and list(checks) == CHECKS and {"python", "torch"} < report["versions"].keys()
    assert [name for name in CHECKS if checks[name]["status"] != "passed"] == ["collectives"]
    assert checks["save and resume"]["detail"].endswith("equal bit for bit")
    assert checks["speed"]["figures"]["audio_seconds_per_second"] > 0
    assert not any(secret in json.dumps(report) for secret in ("hunter2", str(trained_run)))
    assert contents(trained_run) == before and not list(trained_run.glob("w2v-check*"))


def test_an_error_is_made_fit_to_paste():
    error = f"{socket.gethostname()} cannot open gs://lab/run/x or {Path.home()}/.cache"
    assert anonymous({"checks": [error]}, "gs://lab/run") == {"checks": ["HOST cannot open gs://RUN_DIR/x or ~/.cache"]}


@needs_xla
@pytest.mark.release
def test_two_xla_devices_in_bf16_with_a_bucket(s3):
    _, checks = checked("--device=xla", "train.precision=bf16", "run_dir=s3://speech/checked", CPU_NUM_DEVICES="2")
    assert {each["status"] for each in checks.values()} == {"passed"}
    assert checks["collectives"]["detail"] == "The sum over 2 devices is 3"
    assert checks["compilations"]["figures"] == {"compilations": (2 + 1 + 2) + (1 + 1 + 1), "fallbacks": 0}


@pytest.mark.release
def test_two_machines_each_get_the_verdict(tmp_path):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    line = ("-m", "w2v_xla.cli.check", "--device=cpu", f"run_dir={tmp_path}/new/run", "train.shard_weights=true")
    for process in [start_python(*line, environment=group | {"RANK": rank}) for rank in "01"]:
        assert "Ready to train on 2 x CPU in 2 process(es)" in finish(process)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict", "unsound"),
    [
        ("kernels.CpuKernels.after_activation = lambda _, layer, x: layer(x)", "slow", ["self-check"]),
        (
            "class Negating(peers.Peers): sum_gradients = lambda _, gradients, totals: [x.neg_() for x in gradients]\n"
            "backend.CpuBackend.peers = property(lambda _: Negating(), lambda *_: None)",
            "failed",
            ["pretraining", "fine-tuning"],
        ),
        ("backend.CpuBackend.put_batch = lambda *_: os.abort()", "failed", ["pretraining"]),
    ],
    ids=["a kernel", "wrong gradients", "a crash"],
)
def test_a_fault_decides_the_verdict(fault, verdict, unsound, tmp_path):
    report, checks = checked("--device=cpu", f"run_dir={tmp_path}/run", status=1, **with_fault(tmp_path, fault))
    assert report["verdict"] == verdict
    assert [name for name, each in checks.items() if each["status"] in ("failed", "dropped")] == unsound


def test_a_missing_device_is_a_finding_and_a_slip_is_an_error(capsys, monkeypatch):
    monkeypatch.setattr("w2v_xla.backends.select.has_tpu", lambda: False)
    status, output = command(capsys, check, "--device=tpu")
    assert status == 1 and "Versions" in output and "These checks failed: devices" in output
    for slip, said in (("data.train=mine", "Leave out data.train"), ("train.precison=fp32", "train.precision")):
        status, output = command(capsys, check, slip)
        assert status == 2 and said in output
