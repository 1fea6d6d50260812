"""Real TorchTPU on XLA's CPU plugin. `scripts/test torch-tpu` runs these.

TorchTPU always runs in a subprocess: its cache, its settings and autograd's list of devices belong to the process.
"""

import collections
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from benchmarks.long_runs import training_numbers
from tests import test_ctc_loss
from tests.helpers import (
    CTC,
    LAYER_NORM,
    ROOT,
    assert_same_run,
    assert_same_training,
    micro,
    run_config,
    train_arguments,
)
from tests.test_fine_tuning import assert_same_fine_tuning
from w2v_xla import W2vError, load_model, train
from w2v_xla.backends import open_backend, select
from w2v_xla.backends.torch_tpu.backend import TorchTpuBackend
from w2v_xla.chips import GIB
from w2v_xla.cli.train import main
from w2v_xla.families.w2v_bert.front_end import as_conv_layers
from w2v_xla.objectives.pretraining import model as pretraining_head
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.step import Learner

pytestmark = pytest.mark.torch_tpu

COMMON = ("checkpoint.keep_every_updates=1", "train.log_every=1", "optimizer.ema_decay=0.5", "train.validate_every=3")
OBJECTIVES = {
    "wav2vec2": (*COMMON, "train.max_updates=10"),
    "ctc": (*COMMON, *CTC, "model.feature_grad_mult=0"),
    "data2vec": (*COMMON, "objective=data2vec", "data2vec.masks=2"),
}
ONE_BUCKET = ("data.num_buckets=1", 'data.valid=""')


def run_python(*arguments, status=0, **environment):
    # As on a new machine, no graphs are in shared memory. The plugin corrupts those that it copies there.
    tier = f"w2v_xla_test_{uuid.uuid4().hex}"
    environment = os.environ | {"TORCH_TPU_TIER2_COMPILATION_CACHE": tier} | environment
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    shutil.rmtree(Path("/dev/shm/torch_tpu_cache", tier), ignore_errors=True)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    # No filter reaches the advice on tcmalloc, which comes at import, or the notices that C++ prints about variables.
    assert not re.findall(r"//TorchTpu/(?!.*(?:TcMalloc|environment variable)).*", result.stderr)
    return result


def get_call_arguments(function):
    """Returns Python's arguments that call a function of this module and exit with its result."""
    return "-c", f"import sys, {__name__} as tests; sys.exit(tests.{function.__name__}())"


def train_on_torch_tpu(data, run_dir, *settings, program=("-m", "w2v_xla.cli.train"), status=0):
    result = run_python(*program, *train_arguments(data, run_dir, "device=xla", *settings), status=status)
    assert "TorchTPU CPU" in result.stderr
    return result


def copy_run_at_update(update, run_dir, copy):
    shutil.copytree(run_dir, copy)
    for path in (copy / "checkpoints").iterdir():
        if path.name.isdigit() and int(path.name) > update:
            shutil.rmtree(path)
    return copy


def get_compilation_counts(run_dir):
    return [line["compilations"] for line in read_metrics(str(run_dir)) if line["split"] == "train"]


def count_compiled_steps(log):
    """Counts the steps that were compiled before the first update, by kind."""
    return collections.Counter(re.findall(r" of \d+ after \d+ s: (?:the )?([a-z ]+?)(?: at .*)?\n", log))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_deferred_run_compiles_only_at_the_start_matches_cpu_and_resumes_exactly(objective, transcribed, tmp_path):
    run, settings = tmp_path / "run", (*OBJECTIVES[objective], f"train.compile_cache={tmp_path / 'cache'}")
    log = train_on_torch_tpu(transcribed, run, *settings).stderr
    assert f"Self-check  passed: conv, positional_conv, attention{', ctc' * (objective == 'ctc')} (" in log
    assert count_compiled_steps(log)["validation"] == 2
    counts = get_compilation_counts(run)
    assert counts == counts[:1] * len(counts) and counts[0] > 0
    train(run_config(transcribed, tmp_path / "cpu", *OBJECTIVES[objective]))
    assert_same_fine_tuning(run, tmp_path / "cpu", 1e-4)

    # Compiling runs the optimizer, which must leave the restored weights, moments, averages and teacher unchanged.
    resumed, cached_files = copy_run_at_update(3, run, tmp_path / "resumed"), set(tmp_path.glob("cache/**"))
    assert "Resuming after update 3" in train_on_torch_tpu(transcribed, resumed, *settings).stderr
    assert_same_run(resumed, run)
    # Every graph was in train.compile_cache. TorchTPU races a compilation against each read, so some still compile.
    assert set(tmp_path.glob("cache/**")) == cached_files and len(cached_files) > counts[0]
    assert get_compilation_counts(resumed)[-1] < counts[0] / 2


@pytest.mark.parametrize(
    ("objective", "expected_steps", "ctc_programs"),
    [
        ("wav2vec2", {"training": 2, "optimizer": 1, "validation": 2}, 0),
        ("data2vec", {"training": 2, "optimizer": 1, "validation": 2}, 0),
        ("ctc", {"training": 1, "optimizer": 1, "frozen training": 2, "frozen optimizer": 1, "validation": 2}, 4),
    ],
    ids=["wav2vec2", "data2vec", "ctc"],
)
def test_torch_compile_lowers_fixed_programs_per_bucket_that_match_cpu(
    objective, expected_steps, ctc_programs, transcribed, tmp_path
):
    """A training bucket has a forward and a backward program, a validation bucket has one, and CTC one per shape."""
    settings = (*OBJECTIVES[objective], f"model.checkpoint_activations={objective == 'ctc'}")
    on_tpu = ("train.compile=true", "train.batches_per_step=2")
    program = ("-m", "tests.torch_tpu_lowered")
    result = train_on_torch_tpu(transcribed, run := tmp_path / "run", *settings, *on_tpu, program=program)
    assert "torch.compile (" in result.stderr and "Going on without" not in result.stderr
    assert count_compiled_steps(result.stderr) == expected_steps

    self_check_count, *later_counts = json.loads(result.stdout.splitlines()[-1])
    training_steps = expected_steps["training"] + expected_steps.get("frozen training", 0)
    assert set(later_counts) == {self_check_count + 2 * training_steps + expected_steps["validation"] + ctc_programs}
    assert len(set(get_compilation_counts(run))) == 1  # These include the deferred graphs, such as the optimizer's.
    train(run_config(transcribed, tmp_path / "cpu", *settings))
    assert_same_fine_tuning(run, tmp_path / "cpu", 1e-4)


def train_with_boolean_indexing():
    penalty = pretraining_head.feature_penalty
    pretraining_head.feature_penalty = lambda x, valid, count: penalty(x, valid, count) + x[valid].sum()
    return main()


def test_data_dependent_shape_is_reported_as_a_recompilation(corpus, tmp_path):
    program = get_call_arguments(train_with_boolean_indexing)
    log = train_on_torch_tpu(corpus, tmp_path, *ONE_BUCKET, program=program, status=1).stderr
    assert "the training step for shape [2, 4000] compiled" in log


def exhaust_device_memory():
    """Returns a scalar on the device whose computation needs more memory than a process can address."""
    indices = torch.arange(2**23, dtype=torch.float32, device="tpu")
    (matrix,) = torch.tpu.ops.optimization_barrier([indices[:, None] + indices])
    return (matrix @ indices).sum()


def train_with_memory_for_two_micro_batches():
    accumulate = Learner._accumulate

    def accumulate_or_fail(learner, frozen, batch, schedule):
        accumulate(learner, frozen, batch, schedule)
        if batch.micro_batches > 2:  # As after a real failure, the sums then hold an error in place of values.
            failed = exhaust_device_memory()
            for total in (learner.totals, *learner.gradients.values()):
                total += failed

    Learner._accumulate, TorchTpuBackend.hbm_bytes = accumulate_or_fail, GIB
    return main()


def test_step_size_is_estimated_and_reduced_when_memory_runs_out(transcribed, tmp_path):
    settings = (*COMMON, "data.num_buckets=1", "train.batch_seconds=2")
    program = get_call_arguments(train_with_memory_for_two_micro_batches)
    log = train_on_torch_tpu(transcribed, tmp_path / "run", *settings, program=program).stderr
    assert "a device takes 4 micro-batches at once" in log
    assert re.findall(r"A step of (\d) x 2 x 4,000 samples .*Out of memory.* Trying (\d)", log) == [("4", "2")]
    assert len(set(get_compilation_counts(tmp_path / "run"))) == 1
    train(run_config(transcribed, tmp_path / "cpu", *settings))
    assert_same_training(tmp_path / "run", tmp_path / "cpu")


def check_ctc_against_float64():
    logits = torch.randn(len(test_ctc_loss.HARD_ROWS), 12, 5, generator=torch.Generator().manual_seed(0))
    for scale in (1, 10):
        test_ctc_loss.assert_agrees("xla", scale * logits, list(test_ctc_loss.HARD_ROWS.values()))
    test_ctc_loss.agrees_on_30_seconds()


def test_ctc_matches_float64_on_edge_cases_and_long_clips():
    run_python(*get_call_arguments(check_ctc_against_float64), XLA_FLAGS="")  # Unoptimised, the loop takes minutes.


def put_ctc_inputs(backend, frames):
    targets = test_ctc_loss.padded([(frames, [1]), (3, [2])], frames)
    return [backend.put(tensor) for tensor in (torch.zeros(2, frames, 5), *targets)]


def check_ctc_does_not_wait():
    """Any read of the inputs, or of a value computed from them, raises their allocation's error."""
    backend = open_backend("xla", micro().train)
    inputs, failed = put_ctc_inputs(backend, 20), exhaust_device_memory()
    logits, *targets = (x + failed.to(x.dtype) for x in inputs)
    backend.kernels.ctc(logits.requires_grad_(), *targets).sum().backward()
    with pytest.raises(RuntimeError, match=r"(?i)out of memory"):
        backend.fetch([logits.grad])


def test_ctc_does_not_wait_for_the_device():
    run_python(*get_call_arguments(check_ctc_does_not_wait))


def check_lowered_ctc():
    backend, programs = open_backend("xla", micro().train), []
    options = {"serializable": False, "debug_callback": lambda debug: programs.extend(debug.stablehlo_forward_text)}
    compiled = torch.compile(backend.kernels.ctc, fullgraph=True, options=options)
    for frames in (20, 700):
        with pytest.raises(RuntimeError, match="GetOutputMemoryKinds"):  # The plugin compiles it, and cannot run it.
            compiled(*put_ctc_inputs(backend, frames))
    short, long = (collections.Counter(re.findall(r"stablehlo\.(\w+)", text)) for text in programs)
    assert short == long and long["while"] == 1
    assert not long.keys() & {"gather", "scatter", "sort", "custom_call", "send", "recv"}


def test_ctc_lowers_to_one_loop_that_does_not_grow_with_the_frames():
    run_python(*get_call_arguments(check_lowered_ctc))


FAMILIES = {
    "w2v-bert": (
        *(
            "model.front_end=filterbanks",
            "model.stack=conformer",
            f"model.conv_feature_layers='{as_conv_layers(80, 2)}'",
        ),
        *("conformer.kernel=5", "conformer.left_positions=4", "conformer.subsampling_layers=1"),
        "masking.mask_length=2",
    ),
    "hubert": (
        *("model.front_end=hubert", "model.stack=hubert", *LAYER_NORM),
        *("hubert.feature_norm=false", "hubert.positional_batch_norm=true"),
    ),
    "wavlm": ("model.stack=wavlm", "wavlm.buckets=12", "wavlm.max_distance=20"),
    "mms": ("model.stack=mms", "mms.adapter_dim=4", *LAYER_NORM),
    "omnilingual": ("model.stack=omnilingual", *LAYER_NORM),
}


@pytest.mark.parametrize(
    "family", [name if name == "w2v-bert" else pytest.param(name, marks=pytest.mark.release) for name in FAMILIES]
)
def test_family_is_fine_tuned_as_on_cpu(family, transcribed, tmp_path):
    """Seven validation clips in batches of two leave an empty row, which must add no loss."""
    settings = (*CTC, *FAMILIES[family], "data.num_buckets=1", "model.encoder_layers=2", "train.max_updates=4")
    settings += ("data.max_left_out_fraction=0.9", "ctc.freeze_updates=0")
    settings += ("optimizer.eps=1e-4",)  # A smaller one makes whole steps of the rounding in a gradient that is 0.
    train_on_torch_tpu(transcribed, tmp_path / "run", *settings)
    train(run_config(transcribed, tmp_path / "cpu", *settings))
    assert_same_training(tmp_path / "run", tmp_path / "cpu")


def test_checkpoint_moves_from_cpu_and_back(transcribed, tmp_path):
    settings = (*COMMON, *ONE_BUCKET)
    train(run_config(transcribed, expected := tmp_path / "cpu", *settings))
    train_on_torch_tpu(transcribed, moved := copy_run_at_update(2, expected, tmp_path / "moved"), *settings)
    train(run_config(transcribed, back := copy_run_at_update(4, moved, tmp_path / "back"), *settings))
    assert all(f"Resuming after update {update}" in (back / "train.log").read_text() for update in (2, 4))
    assert_same_fine_tuning(back, expected, 1e-4)


def test_bf16_run_drops_the_torch_compile_that_the_plugin_cannot_run(transcribed, tmp_path):
    settings = (*COMMON, *ONE_BUCKET, "train.max_updates=2", "train.precision=bf16")
    log = train_on_torch_tpu(transcribed, tmp_path / "run", *settings, "train.compile=true").stderr
    assert "Self-check: torch.compile fails" in log and "positional_conv, attention (" in log
    train(run_config(transcribed, tmp_path / "cpu", *settings))
    actual, expected = ([line["loss"] for line in training_numbers(tmp_path / name)] for name in ("run", "cpu"))
    assert actual == pytest.approx(expected, rel=2e-2)


def test_transcription_matches_cpu(recogniser, valid_corpus):
    clip = valid_corpus / "00.wav"
    result = run_python("-m", "w2v_xla.cli.transcribe", recogniser, clip, "--json", "--device=xla")
    assert json.loads(result.stdout.splitlines()[-1])["text"] == load_model(recogniser).transcribe_file(clip).text != ""


TRAIN_ON_GENERATION = """
import os, sys
from w2v_xla.backends import select
from w2v_xla.cli.train import main
generation = sys.argv.pop(1)
select.tpu_generation = lambda: generation or None
os.environ.pop("TPU_LIBRARY_PATH")
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("generation", "device", "expected"),
    [("v5e", "tpu", "/dev/vfio"), ("v4", "tpu", "`scripts/setup xla`"), ("", "xla", "--device cpu")],
)
def test_missing_or_unsupported_chip_is_a_clear_error(generation, device, expected, corpus, tmp_path):
    """`generation` is what the PCI bus would list. TorchTPU itself finds no chip."""
    arguments = train_arguments(corpus, tmp_path, f"device={device}")
    assert expected in run_python("-c", TRAIN_ON_GENERATION, generation, *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, ("`scripts/setup xla`", "`xla` extra", "3.12")),
        ("v4", ("`scripts/setup xla`", "`tpu` extra", "3.12")),
        ("v5e", ("`scripts/setup`", "`torch-tpu` extra")),
        ("tpu7x", ("`scripts/setup`", "`torch-tpu` extra")),
    ],
)
def test_missing_runtime_error_names_the_command_and_python_for_the_chip(generation, expected, monkeypatch):
    monkeypatch.setattr(select, "tpu_generation", lambda: generation)
    with pytest.raises(W2vError) as error:
        select.import_torch_xla(on_tpu=generation is not None)
    assert all(text in str(error.value) for text in expected)


PRINT_RANKS = """
import json, sys
from w2v_xla.backends import launch, select
from w2v_xla.cli.common import command
launch.register_torch_tpu = lambda on_tpu: select.register_torch_tpu(on_tpu=False)
sys.exit(command(lambda _: print(json.dumps(launch.local_ranks("tpu"))))([]))
"""


def test_pod_host_gets_a_rank_per_device_or_an_error_that_names_the_variables():
    """No process is started: the plugin has no collectives."""
    pod = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2", "TORCH_TPU_DEVICES_PER_HOST": "4", "NODE_RANK": "1"}
    ranks = json.loads(run_python("-c", PRINT_RANKS, **pod).stdout.splitlines()[-1])
    keys = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
    assert [[rank[key] for key in keys] for rank in ranks] == [[f"{4 + n}", f"{n}", "8", "127.0.0.1"] for n in range(4)]
    del pod["NODE_RANK"]
    assert "On a pod, set TPU_WORKER_HOSTNAMES" in run_python("-c", PRINT_RANKS, status=2, **pod).stderr
