"""For a machine with a GPU or a TPU: scripts/test -m hardware -n 0"""

import os
import re
import signal
from unittest import mock

import pytest
import torch

from tests.conftest import REAL_ENVIRONMENT
from tests.helpers import (
    assert_same_run,
    assert_tensors_agree,
    finish,
    run_config,
    saved_state,
    start_python,
    start_training,
    training_numbers,
    wait_until,
)
from w2v_xla import train
from w2v_xla.backends.select import has_tpu
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.training.run_folder import read_metrics

# 24 micro-batches can be shared by 1, 2, 3, 4, 6 or 8 devices.
SETTINGS = ("train.batch_seconds=12", "train.log_every=1", "data.num_workers=1")
HAS_FLASH = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
TPU = pytest.param("tpu", marks=pytest.mark.skipif(not has_tpu(), reason="needs a TPU"))
pytestmark = [pytest.mark.hardware, pytest.mark.parametrize("device", [CUDA, TPU])]


@pytest.fixture(autouse=True)
def real_environment():
    with mock.patch.dict(os.environ, REAL_ENVIRONMENT, clear=True):
        yield


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_w2v_check_finds_it_ready(device, precision, tmp_path):
    settings = (f"device={device}", f"run_dir={tmp_path}", f"train.precision={precision}")
    print(output := finish(start_python("-m", "w2v_xla.cli.check", *settings), timeout=1800))
    assert "As the plain forms" in output


@pytest.mark.parametrize("split", [False, True])
def test_fp32_on_every_local_device_equals_the_cpu(device, split, corpus, valid_corpus, tmp_path):
    settings = (*SETTINGS, f"data.valid={valid_corpus}", "train.precision=fp32", "model.encoder_layers=2")
    settings += ("model.attention_dropout=0",) * (device == "cuda")  # Its fused attention draws its own.
    settings += (f"train.shard_weights={split}", f"model.checkpoint_activations={split}")
    finish(start_training(corpus, tmp_path / device, *settings, f"device={device}"))
    train(run_config(corpus, tmp_path / "cpu", *settings))
    for line, expected in zip(training_numbers(tmp_path / device), training_numbers(tmp_path / "cpu"), strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert_tensors_agree(*(saved_state(tmp_path / name).model for name in (device, "cpu")), 1e-2)


def test_the_tiny_preset_learns_in_the_default_precision_without_recompiling(device, tmp_path):
    settings = (f"device={device}", f"run_dir={tmp_path}", "train.on_recompile=error", "train.batch_seconds=48")
    finish(start_python("-m", "w2v_xla.cli.train", "--config", "tiny", *settings), timeout=1800)
    *_, last, valid = read_metrics(str(tmp_path))
    assert valid["accuracy"] > 3 / 21 and last["fallbacks"] == 0


def test_ctc_tiny_learns_in_the_default_precision_without_recompiling(device, tmp_path):
    settings = (f"device={device}", f"run_dir={tmp_path}", "train.on_recompile=error", "train.batch_seconds=48")
    finish(start_python("-m", "w2v_xla.cli.train", "--config", "ctc_tiny", *settings), timeout=1800)
    *_, last, valid = read_metrics(str(tmp_path))
    assert valid["cer"] < 0.15 and last["fallbacks"] == 0


def test_the_faster_attention_compiles_and_agrees_at_bases_shapes(device, tmp_path):
    if device == "tpu":
        pytest.importorskip("jax")
    elif not HAS_FLASH:
        pytest.skip("needs Ampere or newer")
    settings = ("data.train=synthetic", "model.encoder_layers=1", "train.max_updates=3", "train.profile_at=1")
    settings += ("train.batches_per_step=1",) * (device == "cuda")  # Other tests share its memory.
    arguments = ("--config", "tpu_base", f"device={device}", f"run_dir={tmp_path}", "data.num_buckets=1", *settings)
    print(output := finish(start_python("-m", "w2v_xla.cli.train", *arguments), timeout=1800))
    assert re.search({"cuda": "passed: .*self_attention", "tpu": "passed: the Pallas kernel"}[device], output)
    assert "Going on with" not in output and list((tmp_path / "profiles").rglob("*trace.json.gz"))


def test_a_signal_saves_and_the_run_resumes(device, corpus, tmp_path):
    settings = (*SETTINGS, f"device={device}", "data.num_buckets=1", "optimizer.decay_updates=100000")
    settings += ("optimizer.shard_state=true",)
    process = start_training(corpus, tmp_path / "broken", *settings, "train.max_updates=100000")
    wait_until(lambda: read_metrics(str(tmp_path / "broken")), process, timeout=900)
    process.send_signal(signal.SIGTERM)
    finish(process, 75)
    end = saved_updates(str(tmp_path / "broken"))[-1] + 3
    for name in ("broken", "unbroken"):
        finish(start_training(corpus, tmp_path / name, *settings, f"train.max_updates={end}"))
    if device == "tpu":
        assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    else:  # Some CUDA kernels add in no fixed order.
        losses = [[line["loss"] for line in training_numbers(tmp_path / name)] for name in ("broken", "unbroken")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-2)
