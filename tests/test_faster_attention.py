"""A run uses its backend's faster attention only if that works and agrees, at every bucket."""

import os

import pytest
import torch

from tests.helpers import (
    assert_same_run,
    assert_same_training,
    finish,
    micro,
    needs_xla,
    run_config,
    start_python,
    train_arguments,
)
from w2v_xla import train
from w2v_xla.backends import open_backend
from w2v_xla.backends.cpu.kernels import CpuKernels
from w2v_xla.model.kernels import plain_attention
from w2v_xla.training.step import Learner


@pytest.fixture
def run_with(corpus, valid_corpus, tmp_path, monkeypatch):
    """Gives the log of a run whose faster attention is the plain form, spoilt, and the frames that it trained at."""

    def run(spoil):
        started, frames, start = [], set(), Learner.__init__

        def attention(q, *rest):
            if started:
                assert torch.is_grad_enabled(), "Validation keeps the usual form."
                frames.add(q.shape[1])
            return spoil(plain_attention(q, *rest))

        monkeypatch.setattr(CpuKernels, "faster_attention", staticmethod(attention))
        monkeypatch.setattr(Learner, "__init__", lambda *arguments: started.append(start(*arguments)))
        train(run_config(corpus, tmp_path, f"data.valid={valid_corpus}", "optimizer.ema_decay=0.5"))
        return (tmp_path / "train.log").read_text(), frames

    return run


def refuse(_):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (refuse, "fails (RuntimeError: no such kernel)"),
        (lambda y: 1.01 * y, "differs from the plain form by 1.00%"),
        (lambda y: 2 * y - y.detach(), "differs from the plain form by 100.00%"),
        (lambda y: y if y.shape[1] == 49 else y / 0, "gives NaN or infinity"),
    ],
    ids=["fails", "differs", "its gradient differs", "only the shorter bucket differs"],
)
def test_one_that(spoil, said, run_with, trained_run, tmp_path):
    log, frames = run_with(spoil)
    assert f"the Pallas kernel {said}" in log and not frames
    assert_same_run(tmp_path, trained_run)


def test_a_sound_one_trains_every_bucket(run_with, trained_run, tmp_path):
    log, frames = run_with(lambda y: y)
    assert "passed: the Pallas kernel" in log and len(frames) == 2
    assert_same_training(tmp_path, trained_run)


@needs_xla
@pytest.mark.parametrize(
    "against", [None, "train.precision=fp32", "train.faster_attention=false", "train.compile=false"]
)
def test_a_tpu_chooses_it_by_its_settings(against, monkeypatch):
    assert open_backend("xla", micro("train.precision=bf16").train).kernels.faster_attention is None
    from w2v_xla.backends.xla import backend

    monkeypatch.setattr(backend.xr, "device_type", lambda: "TPU")
    monkeypatch.setattr(backend.xr, "use_spmd", lambda: None)
    monkeypatch.setattr(backend, "set_tpu_precision", lambda _: None)
    kernels = backend.XlaBackend(micro(*filter(None, [against])).train).kernels
    assert (kernels.faster_attention is None) == bool(against)


WITH_THE_REAL_KERNEL = """
import sys
from w2v_xla.backends.xla import kernels, pallas
from w2v_xla.cli.train import main
kernels.XlaKernels.faster_attention = staticmethod(pallas.attention_if_installed(None))
sys.exit(main())
"""


@needs_xla
@pytest.mark.slow
def test_a_compiler_that_refuses_the_real_kernel_costs_a_warning(corpus, tmp_path):
    """XLA's CPU compiler does. With its fusion emitters, whose threads outlive a failure, it would corrupt its heap."""
    flags = {"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_cpu_use_fusion_emitters=false"}
    settings = ("device=xla", "train.precision=bf16", "data.num_buckets=1", "data.num_workers=1")
    output = finish(
        start_python("-c", WITH_THE_REAL_KERNEL, *train_arguments(corpus, tmp_path, *settings), environment=flags)
    )
    assert "the Pallas kernel fails" in output and "tpu_custom_call" in output and "fork" not in output
    assert "Finished at update 6" in output
