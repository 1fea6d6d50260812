import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import MICRO, ROOT, micro, needs_xla
from w2v_xla import W2vError, load_config
from w2v_xla.chips import GIB
from w2v_xla.cli import plan as plan_command
from w2v_xla.plan import tpu
from w2v_xla.plan.hlo import entry_operations, summarise
from w2v_xla.plan.slices import find_slice
from w2v_xla.training.costs import gathered_bytes, measure_step, state_bytes, step_costs

PLAN = "import sys, w2v_xla.cli.plan as plan; sys.exit(plan.main())"
ON_THE_CPUS_COMPILER = """
import w2v_xla.cli.plan, w2v_xla.plan.tpu as tpu
tpu.require_compiler, run = lambda: None, tpu._run
stand_in = {"w2v_xla.plan.compiler": "benchmarks.cpu_compiler"}
tpu._run = lambda title, module, *rest: run(title, stand_in.get(module, module), *rest)
"""


def test_large_is_planned_without_data_or_weights(capsys):
    assert plan_command.main(["--config", "tpu_large", "--devices", "8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["parameters"], plan["accumulation_steps"], plan["data"]) == (317_390_592, 16, None)
    assert [(bucket["rows"], bucket["samples"]) for bucket in plan["buckets"]] == [(3, 320_000)]
    # Six FLOPs for each weight and frame, and up to half as many again for convolutions and attention.
    assert 1 < plan["flops_per_update"] / (6 * plan["parameters"] * 128 * 3 * 999) < 1.5


def planned(capsys, *arguments):
    assert plan_command.main(["--devices", "8", "--config", *arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("preset", "parameters"), [("xlsr_1b", 965_514_752), ("xlsr_2b", 2_162_932_352)])
def test_the_big_presets_have_the_published_sizes_and_are_counted_to_fit_a_v5e(preset, parameters, capsys):
    plan = json.loads(planned(capsys, preset, "--json"))
    memory = plan["memory_bytes"]
    assert plan["parameters"] == parameters and all(memory.values()) and sum(memory.values()) < 15.2 * GIB
    assert memory["weights"] == memory["gradients"] == memory["optimizer"] / 2 == parameters * 4 / 8


def test_splitting_is_suggested_for_a_state_that_is_too_big_for_the_chip(capsys):
    text = planned(capsys, "xlsr_1b", "train.shard_weights=false")
    assert "The state takes 14.39 GiB" in text and "With train.shard_weights=true it takes 1.80 GiB" in text
    assert "starts from random weights" in text and "shard_weights" not in planned(capsys, "tpu_large")


def test_the_text_shows_buckets_and_their_alternatives(corpus, capsys):
    assert plan_command.main(["--config", str(MICRO), f"data.train={corpus}"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("2 x 4,000", "Other bucket counts", "passes", "2 training", "activations"))
    assert "lower train.max_updates" not in text


def test_far_too_many_passes_are_pointed_out(corpus, capsys):
    assert plan_command.main(["--config", str(MICRO), f"data.train={corpus}", "train.max_updates=400000"]) == 0
    assert "lower train.max_updates" in capsys.readouterr().out


def test_two_layers_tell_the_cost_of_many():
    config = micro("model.encoder_layers=5")
    assert step_costs(config, 2, 4000, "fp32") == measure_step(config, 5, 2, 4000, "fp32")


def test_checkpointing_trades_arithmetic_for_memory():
    plain, recomputed = (
        step_costs(load_config("tpu_base", [f"model.checkpoint_activations={on}"]), 2, 250_000, "bf16")
        for on in (False, True)
    )
    assert recomputed[0] > plain[0] and recomputed[1] < 0.7 * plain[1]


def test_slices_have_gclouds_names():
    assert [find_slice(name).chips for name in ("v4-8", "v5litepod-8", "v5p-16", "v6e-256")] == [4, 8, 8, 256]
    newest = find_slice("TPU7x-8")
    assert (newest.topology, newest.chips, newest.chip.hbm_bytes) == ("2x2x1", 8, 96 * GIB)
    for name, message in (("v5e-7", "Choose from v5e-1, v5e-4"), ("h100", "not a known TPU")):
        with pytest.raises(W2vError, match=message):
            find_slice(name)


def test_without_the_compiler_it_gives_the_install_command(monkeypatch, capsys):
    def missing(package):
        raise importlib.metadata.PackageNotFoundError(package)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    assert plan_command.main(["--config", "tiny", "--tpu", "v5e-8"]) == 2
    assert "scripts/setup plan" in (said := capsys.readouterr().err) and "not been tried" not in said
    assert plan_command.main(["--config", "tiny", "--tpu", "tpu7x-8"]) == 2
    assert "has not been tried for a TPU7x" in capsys.readouterr().err


def plan_with_no_connection(program, arguments, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    # Any attempt to connect is recorded and made to fail, so that not even a broken guard reaches a server.
    calls = "connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "calls", f"--trace={calls},execve"]
    command = [*strace, f"--inject={calls}:error=ENETUNREACH", sys.executable, "-c", program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    recorded = (tmp_path / "calls").read_text()
    assert 'compiler"' in recorded and "AF_INET" not in recorded
    return json.loads(result.stdout)


@pytest.mark.slow
@needs_xla
def test_a_slices_graphs_are_traced_split_judged_and_cached_with_the_cpus_compiler(tmp_path):
    settings = ["train.batch_seconds=4", "optimizer.shard_state=true"]
    arguments = ["--config", str(MICRO), *settings, "--tpu", "v5e-8"]
    plan = plan_with_no_connection(ON_THE_CPUS_COMPILER + PLAN, [*arguments, "--json"], tmp_path)
    step, optimizer = plan["tpu"]["graphs"]
    assert step["collectives"]["all-reduce"] and set(optimizer["collectives"]) == {"all-gather"}
    # A chip does the arithmetic of one micro-batch, and not of all eight.
    assert 0.5 < step["flops"] / plan["buckets"][0]["flops"] < 4
    assert plan["tpu"]["fits"] and plan["tpu"]["hbm_bytes"] > 8 * plan["parameters"] + step["temporary_bytes"]

    # Chips with room for the state, and for a share of what the step needs beside it.
    state = sum(plan["memory_bytes"][part] for part in ("weights", "gradients", "optimizer"))
    for share, advice in ((0.75, "Try train.device_batch_seconds=0.25"), (0.3, "Try train.device_batch_seconds=0.125")):
        small_chip = f"tpu.USABLE_HBM = {(state + share * (plan['tpu']['hbm_bytes'] - state)) / (16 * GIB)}\n"
        again = [sys.executable, "-c", ON_THE_CPUS_COMPILER + small_chip + PLAN, *arguments]
        result = subprocess.run(again, capture_output=True, text=True, cwd=ROOT)
        assert result.returncode == 1 and result.stderr.count("from the cache") == 2
        assert "does not fit" in result.stdout and advice in result.stdout


@pytest.mark.slow
@needs_xla
def test_a_tpus_step_with_split_weights_never_holds_them_all(tmp_path, monkeypatch):
    sizes = ("model.encoder_layers=6", "model.encoder_embed_dim=512", "model.encoder_ffn_embed_dim=2048")
    config = micro(*sizes, "model.checkpoint_activations=true", "train.shard_weights=true")
    (graph,) = tpu.trace_graphs(config, {"step": [1, 1000]}, find_slice("v5e-8"), "bf16", tmp_path).values()
    # By default the CPU's compiler orders operations for its threads, whatever memory that takes.
    monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_cpu_enable_concurrency_optimized_scheduler=false")
    tpu._run("Compiling", "benchmarks.cpu_compiler", str(graph), "v5e-8", str(tmp_path / "result"))
    step = json.loads((tmp_path / "result").read_text())
    assert set(step["collectives"]) == {"all-gather", "all-reduce"}
    assert step["temporary_bytes"] < gathered_bytes(config, 8, "bf16") < state_bytes(config, 1)["weights"]


def test_cycles_are_summed_by_kind_and_shape_over_the_entry_alone():
    def line(name, shape, call, cycles):
        return f'  %{name} = {shape}{{1,0}} {call}, backend_config={{"estimated_cycles":"{cycles}"}}'

    products = [line(f"fusion.{n}", "bf16[4,8]", "fusion(%a), kind=kOutput", 30) for n in range(2)]
    others = [line("fusion.2", "f32[4,8]", "fusion(%a), kind=kLoop", 7), "  ROOT %s = f32[8] all-reduce-start(%a)"]
    hlo = "\n".join(["%inner {", line("add", "f32[1,1]", "add(%a, %b)", 999), "}", "ENTRY %main {", *products, *others])
    summary = summarise(entry_operations(hlo))
    assert (summary["estimated_cycles"], summary["collectives"]) == (67, {"all-reduce": 1})
    assert list(summary["largest_operations"][0].values()) == ["matrix product", "bf16[4,8]", 2, 60]


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.libtpu
def test_tiny_compiles_for_a_whole_v5e_slice_with_no_connection_and_is_then_cached(tmp_path, capsys):
    arguments = ["--config", "tiny", "--tpu", "v5e-8", "--json"]
    result = plan_with_no_connection(PLAN, arguments, tmp_path)["tpu"]
    step, optimizer = result["graphs"]
    assert result["fits"] and 0 < result["hbm_bytes"] < GIB
    assert step["estimated_cycles"] > step["matrix_floor_cycles"] > 0 and step["largest_operations"]
    assert set(step["collectives"]) == {"all-reduce"} and optimizer["bytes_accessed"] > 0
    assert plan_command.main(arguments[:-1]) == 0
    text, progress = capsys.readouterr()
    assert progress.count("from the cache") == 2 and "Not a measurement" in text and ": fits" in text


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.libtpu
def test_an_oversized_batch_does_not_fit(capsys):
    batch = ["train.batch_seconds=40000", "train.device_batch_seconds=40000"]
    assert plan_command.main(["--config", str(MICRO), "--tpu", "v5e-1", "data.max_samples=320000", *batch]) == 1
    text = capsys.readouterr().out
    assert "does not fit" in text and "Try train.device_batch_seconds=" in text
