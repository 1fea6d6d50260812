"""A run with a broken kernel or fast path says so, goes on without it, and ends with the right numbers."""

import functools
import logging
import os

import pytest
import torch

from tests.helpers import (
    CTC,
    assert_same_run,
    assert_same_training,
    finish,
    micro,
    needs_xla,
    run_config,
    start_training,
    two_processes,
    unseen_model,
)
from w2v_xla import torch_private, train
from w2v_xla.backends import open_backend
from w2v_xla.backends.cpu.kernels import CpuKernels
from w2v_xla.backends.self_check.kernels import samples
from w2v_xla.backends.self_check.run import self_check
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.run_folder import read_metrics

EVERY_KERNEL = (*CTC, "model.checkpoint_activations=true")


@pytest.fixture(scope="module")
def settings(valid_corpus):
    return (f"data.valid={valid_corpus}", "data.num_buckets=1", "optimizer.ema_decay=0.5")


@pytest.fixture(scope="module")
def sound_run(corpus, settings, tmp_path_factory):
    train(run_config(corpus, run_dir := tmp_path_factory.mktemp("sound"), *settings))
    assert "Self-check  passed: " in (run_dir / "train.log").read_text()
    return run_dir


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def refuse(*_):
    raise RuntimeError("no such operation")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda y: 1.01 * y, "differs from the plain form by 1.00%"),
        (lambda y: 2 * y - y.detach(), "differs from the plain form by 100.00%"),
        (lambda y: y / 0, "gives NaN or infinity"),
        (refuse, "fails (RuntimeError: no such operation)"),
    ],
    ids=["value", "gradient alone", "not finite", "error"],
)
def test_a_broken_kernel(spoil, said, corpus, settings, sound_run, tmp_path, monkeypatch, caplog):
    attention = CpuKernels.attention
    monkeypatch.setattr(CpuKernels, "attention", lambda *arguments: spoil(attention(*arguments)))
    train(run_config(corpus, tmp_path, *settings))
    (warning,) = warnings_in(caplog)
    assert f"the attention kernel {said}. Going on without it" in warning
    assert warning in (tmp_path / "train.log").read_text()
    assert_same_training(tmp_path, sound_run)


def test_a_broken_fused_optimizer(corpus, settings, sound_run, tmp_path, monkeypatch, caplog):
    fused = torch_private.fused_adam
    monkeypatch.setattr(torch_private, "fused_adam", lambda *x, **options: fused(*x, **options | {"found_inf": None}))
    train(run_config(corpus, tmp_path, *settings))
    (warning,) = warnings_in(caplog)
    assert "fused Adam gives NaN or infinity. Going on without it" in warning
    assert_same_training(tmp_path, sound_run)


ONE_HAS_A_BROKEN_KERNEL = """
from w2v_xla.backends.cpu.kernels import CpuKernels
if os.environ["RANK"] == "1":
    CpuKernels.after_activation = lambda _, layer, x: layer(x.relu())
"""


@pytest.mark.slow
def test_what_fails_in_one_process_is_dropped_in_all(corpus, settings, sound_run, tmp_path):
    first, _ = map(finish, two_processes(ONE_HAS_A_BROKEN_KERNEL, corpus, tmp_path, *settings))
    assert "the after_activation kernel differs" in first
    assert_same_training(tmp_path, sound_run)


@pytest.mark.slow
@needs_xla
@pytest.mark.parametrize("fault", ["state is not kept", "error"])
def test_broken_replay(fault, corpus, settings, sound_run, tmp_path, monkeypatch, caplog, xla_counters):
    """The ordinary way that takes over has replay's numbers and its count of compilations."""
    from w2v_xla.backends.xla import private

    if fault == "error":
        for name in ("buffer_handles", "graph_parameters", "set_donor", "compile_pending", "run_compiled", "rebind"):
            monkeypatch.setattr(private, name, refuse)
    else:
        run, results = private.run_compiled, {}
        monkeypatch.setattr(private, "set_donor", lambda *_: None)
        monkeypatch.setattr(private, "run_compiled", lambda key, inputs: results.setdefault(key, run(key, inputs)))
    train(run_config(corpus, tmp_path, *settings, "device=xla"))
    (warning,) = warnings_in(caplog)
    assert f"replay {'fails' if fault == 'error' else 'differs'}" in warning and "Going on without it" in warning
    assert_same_training(tmp_path, sound_run)


@needs_xla
@pytest.mark.release
def test_the_ordinary_way_has_replays_numbers_and_counts(corpus, valid_corpus, tmp_path, xla_counters):
    settings = ("device=xla", f"data.valid={valid_corpus}", "optimizer.ema_decay=0.5", unseen_model())
    train(run_config(corpus, tmp_path / "plain", *settings, "train.compile=false"))
    assert read_metrics(str(tmp_path / "plain"))[-2]["compilations"] == 2 + 1 and xla_counters() == (2 + 1 + 2, 0)
    train(run_config(corpus, tmp_path / "replayed", *settings))
    assert_same_training(tmp_path / "plain", tmp_path / "replayed")


@needs_xla
@pytest.mark.slow
def test_the_ordinary_way_on_several_devices_with_split_weights(corpus, settings, sound_run, tmp_path):
    plain = ("device=xla", "train.compile=false", "train.shard_weights=true", "model.checkpoint_activations=true")
    finish(start_training(corpus, tmp_path, *settings, *plain, environment={"CPU_NUM_DEVICES": "2"}))
    assert read_metrics(str(tmp_path))[-2]["compilations"] == 1 + 1
    assert_same_training(tmp_path, sound_run)


@needs_xla
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_tpus_kernels_pass(precision):
    from w2v_xla.backends.xla.kernels import TpuKernels

    config = micro(*EVERY_KERNEL, f"train.precision={precision}", "model.encoder_embed_dim=128")
    backend = open_backend("xla", config.train)
    backend.kernels = TpuKernels()
    names = [f"{name} kernel" for name in ("recompute", "linear", "positional_conv", "layer_norm", "attention", "ctc")]
    backend, problems = self_check(backend, config)
    assert problems == dict.fromkeys([*names, "replay"])
    assert backend.compiler.name and backend.compiler.counters() == (0, 0)


def test_every_kernel_that_a_backend_may_replace_is_checked():
    operations = {name for name, value in vars(Kernels).items() if callable(value)} - {"using", "__annotate_func__"}
    all_its_own = type("Own", (Kernels,), dict.fromkeys(operations, refuse))()
    config = micro(*EVERY_KERNEL, "model.stack=conformer")
    assert operations - samples(all_its_own, config).keys() == {"encoder_chunks", "encoder_passes"}


@pytest.mark.slow
def test_without_a_c_compiler_it_says_how_to_get_one(corpus, settings, sound_run, tmp_path):
    compiling = ("train.compile=true", f"train.compile_cache={tmp_path / 'cache'}")
    output = finish(start_training(corpus, tmp_path / "run", *settings, *compiling, environment={"CXX": "no-such-c++"}))
    assert "no-such-c++" in output and "apt-get install g++" in output and "Traceback" not in output
    assert_same_run(tmp_path / "run", sound_run)


@pytest.fixture
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong", "refuses the model"])
def test_a_broken_compiler(fault, corpus, settings, sound_run, tmp_path, fresh_compiler, caplog):
    def compiler(graph, inputs):
        if fault == "wrong":
            return lambda *given: [1.01 * x for x in graph(*given)]
        return refuse() if "conv" in graph.code else graph

    fresh_compiler(compiler)
    train(run_config(corpus, tmp_path, *settings, "train.compile=true"))
    (warning,) = warnings_in(caplog)
    assert f"torch.compile {'differs' if fault == 'wrong' else 'fails'}" in warning
    assert_same_run(tmp_path, sound_run)


@pytest.mark.slow
def test_inductor_passes_and_keeps_its_work_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "elsewhere"))
    torch.compiler.reset()
    config = micro("train.compile=true", f"train.compile_cache={tmp_path / 'cache'}")
    assert self_check(open_backend("cpu", config.train), config)[1]["torch.compile"] is None
    assert list((tmp_path / "cache").rglob("*.so")) and not (tmp_path / "elsewhere").exists()


def test_a_cache_that_torch_compile_cannot_use_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    """The config may have been written for a TPU."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "file").touch()
    for place, cause in (("s3://bucket/cache", "it needs a local folder"), (tmp_path / "file", "File exists")):
        open_backend("cpu", micro("train.compile=true", f"train.compile_cache={place}").train)
        assert f"{place}: {cause}" in caplog.text and os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path)


@needs_xla
def test_torch_xla_warns_that_it_has_no_cache(tmp_path, caplog):
    open_backend("xla", micro(f"train.compile_cache={tmp_path}").train)
    assert "compile_cache has no effect under torch_xla" in caplog.text
