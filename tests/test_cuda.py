"""CUDA's traps and fast paths, as far as they can be tried without a GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu_form import meta_learner, on_meta
from tests.helpers import (
    assert_same_training,
    assert_tensors_agree,
    collate,
    command,
    micro,
    run_config,
    totals_and_gradients,
    train_arguments,
)
from tests.test_kernels import assert_all_agree, value_and_gradients
from w2v_xla import load_config, train
from w2v_xla.backends import Backend
from w2v_xla.backends.cpu.backend import CpuBackend
from w2v_xla.backends.cuda import backend as cuda
from w2v_xla.backends.cuda import kernels
from w2v_xla.backends.cuda.kernels import CudaKernels, FlashKernels
from w2v_xla.backends.fused_kernels import FusedKernels
from w2v_xla.batch import concatenate
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.cli import train as train_command
from w2v_xla.config import TrainConfig
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.step import Learner


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "no kernels for this V100 (sm_70)"),
        ("CUDA error: uncorrectable ECC error encountered", "GPU 0 does not work (RuntimeError: CUDA error: unc"),
    ],
)
def test_a_gpu_that_is_listed_and_cannot_work_is_refused_at_the_start(failure, said, corpus, tmp_path, capsys):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    listed = {name: mock.Mock(return_value=answer) for name, answer in (answers | {"get_arch_list": ["sm_80"]}).items()}
    with mock.patch.multiple(torch.cuda, **listed), mock.patch.object(torch, "ones", side_effect=RuntimeError(failure)):
        status, output = command(capsys, train_command, *train_arguments(corpus, tmp_path / "run", "device=cuda"))
    assert status == 2 and said in output and not (tmp_path / "run").exists()


@pytest.fixture
def backend(monkeypatch):
    """Gives CUDA's backend, which has touched no GPU and has changed nothing in this process."""
    monkeypatch.setattr(cuda, "require_usable", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    return cuda.CudaBackend(TrainConfig(precision="fp32"), embedded=True)


def test_cudnn_does_not_time_its_convolutions_for_unpadded_clips(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with backend.precise():
        assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("capability", "settings", "form"),
    [
        ((8, 0), {}, FlashKernels),
        ((7, 5), {"precision": "fp16"}, CudaKernels),
        ((9, 0), {"precision": "fp32"}, CudaKernels),
        ((9, 0), {"faster_attention": False}, CudaKernels),
    ],
)
def test_kernels_are_chosen_by_what_the_gpu_can_do(capability, settings, form, backend, monkeypatch):
    answers = {"get_device_capability": capability, "is_bf16_supported": True, "set_device": None}
    monkeypatch.setattr(torch, "backends", mock.Mock())  # Its switches are the whole process's.
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()}):
        assert type(cuda.CudaBackend(TrainConfig(compile=False, **settings)).kernels) is form


@pytest.mark.parametrize("width", [64, 80, 120, 20])
def test_flash_attention_by_lengths_is_the_plain_form(width, flash_on_the_cpu):
    """It takes no heads of 20."""
    valid = torch.arange(37) < torch.tensor([[37], [20], [0], [1]])

    def on_real_frames(kernels, x, weight, bias):
        heads = kernels.self_attention(x, (weight / width).chunk(3), bias.chunk(3), 2, valid, 0.0, None)
        return heads * valid[..., None, None]

    shapes = [(4, 37, 2 * width), (6 * width, 2 * width), (6 * width,)]
    assert_all_agree(*(value_and_gradients(partial(on_real_frames, k), shapes) for k in (FlashKernels(), Kernels())))
    assert flash_on_the_cpu == [[0, 37, 37, 57, 74, 74, 111, 112, 148]] * (width != 20)


def test_an_update_of_cudas_form_reads_nothing_and_has_heads_of_their_own_width():
    """A read of a value, or a shape that depends on one, raises on the meta device."""
    config = load_config("tpu_base", ["model.encoder_layers=2", "optimizer.ema_decay=0.9", "optimizer.clip_norm=1"])
    learner = meta_learner(config, FlashKernels())
    batch = concatenate([learner.objective.collater().empty(2, 32_080)] * 3)
    batch.kept_layers.copy_(torch.tensor([[True, True], [False, True], [True, True]]))
    with mock.patch.object(kernels, "flash_attention", wraps=kernels.flash_attention) as flash:
        learner.accumulate(on_meta(batch), learner.schedule(0))
    assert learner.update(learner.schedule(0)).is_meta
    assert [(call.args[0].shape, call.args[7]) for call in flash.call_args_list] == [
        ((rows * 100, 12, 64), config.model.attention_dropout) for rows in (4, 6)
    ]


def test_fused_attention_never_gets_a_row_with_every_key_masked():
    """An unreadable file makes an empty row."""
    q, valid = torch.randn(3, 5, 2, 4), torch.arange(5) < torch.tensor([[5], [2], [0]])
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as fused:
        FusedKernels().attention(q, q, q, valid, 0.0, None)
    assert (fused.call_args.args[3] == 0).flatten(1).sum(1).tolist() == [5, 2, 5]


def with_kernels(form, config):
    return Learner(config, Backend(torch.device("cpu"), kernels=form), State(initial_weights(config)))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kept", ["1111", "0000", "0110", "1001", "0101", "1000"])
def test_a_dropped_layer_is_skipped_and_trains_as_if_it_were_discarded(kept, recomputes):
    config = micro("model.encoder_layers=2", "model.attention_dropout=0", f"model.checkpoint_activations={recomputes}")
    batch = concatenate([collate(config, [4000, 2500], seed=seed) for seed in range(4)])
    batch.kept_layers.copy_(torch.tensor([[each == "1", True] for each in kept]))
    learner = with_kernels(CudaKernels(), config)
    with FlopCounterMode(display=False) as counter:
        totals, gradients = totals_and_gradients(learner, batch)
    expected_totals, expected = totals_and_gradients(with_kernels(Kernels(), config), batch)
    torch.testing.assert_close(totals, expected_totals, rtol=1e-5, atol=0)
    assert_tensors_agree(gradients, expected, 1e-4)
    if not recomputes:
        counts = counter.get_flop_counts()
        first, second = (counts.get(f"Wav2Vec2.encoder.stack.layers.{n}.expand", {}) for n in range(2))
        assert 4 * first.get(torch.ops.aten.addmm, 0) == kept.count("1") * second[torch.ops.aten.addmm]


@pytest.mark.parametrize(("free", "expected"), [(100, 1), (450, 3), (10_000, 6)])
def test_a_step_takes_what_fits_in_memory_and_trains_the_same(
    free, expected, corpus, valid_corpus, tmp_path, monkeypatch, caplog
):
    settings = (f"data.valid={valid_corpus}", "train.batch_seconds=3", "train.max_updates=2", "optimizer.ema_decay=0.5")
    train(run_config(corpus, tmp_path / "small", *settings))
    monkeypatch.setattr(CpuBackend, "free_memory", lambda self: free)
    monkeypatch.setattr(CpuBackend, "memory_needed", lambda self, work: work() or 100)
    train(run_config(corpus, tmp_path / "fitted", *settings))
    assert f"A step takes {expected} micro-batch" in caplog.text
    assert_same_training(tmp_path / "fitted", tmp_path / "small")
