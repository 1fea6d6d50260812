"""objective=ctc on the trainer: freezing, resuming, graphs, layouts, the head, and the best checkpoint."""

import functools
import json
import re
import shutil

import jiwer
import pytest
import torch

from benchmarks.long_runs import training_numbers
from benchmarks.processes import LAUNCH
from tests.helpers import (
    CTC,
    DEVICES,
    ROOT,
    assert_same_run,
    assert_tensors_agree,
    command,
    ctc_config,
    finish,
    micro,
    needs_xla,
    run_config,
    saved_state,
    start_python,
    train_arguments,
    train_until,
    unseen_model,
    weights_of,
    write_jsonl,
)
from w2v_xla import W2vError, load_config, load_model, train
from w2v_xla.backends.fused_kernels import FusedKernels
from w2v_xla.checkpoint.contents import Checkpoint, Progress, State
from w2v_xla.checkpoint.series import checkpoint_path
from w2v_xla.cli import convert, evaluate, features, plan, transcribe
from w2v_xla.cli import train as train_command
from w2v_xla.config import with_settings
from w2v_xla.convert.source import FoundModel
from w2v_xla.data.layout import Layout
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.ctc.objective import Ctc
from w2v_xla.plan import tpu
from w2v_xla.plan.dry_run import dry_run
from w2v_xla.plan.slices import find_slice
from w2v_xla.training.optimizer import learning_rate
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.start import starting_point


def validations(run_dir):
    return [line for line in read_metrics(str(run_dir)) if line["split"] == "valid"]


def changed(before, after):
    return {name for name in after if name in before and not torch.equal(before[name], after[name])}


@pytest.mark.slow
@DEVICES
def test_the_encoder_rests_then_learns_and_a_resume_on_either_side_changes_nothing(
    device, transcribed, trained_run, tmp_path
):
    """Each phase has six steps, so on XLA most are replayed. There is weight decay, which must wait too."""
    settings = (f"device={device}", f"init_from={trained_run}", "ctc.freeze_updates=3", "data.num_buckets=1")
    settings += ("checkpoint.keep_every_updates=1", "optimizer.warmup_updates=0", 'data.valid=""')
    unbroken, resumed = (ctc_config(transcribed, tmp_path / name, *settings) for name in ("unbroken", "resumed"))
    train(unbroken)
    weights = [weights_of(trained_run), *(weights_of(checkpoint_path(unbroken.run_dir, n)) for n in range(1, 7))]
    assert not changed(weights[0], weights[3]) and changed(weights[2], weights[3]) == {"head.weight", "head.bias"}
    assert changed(weights[3], weights[4]) == changed(weights[5], weights[6]) == weights[6].keys()
    state = saved_state(unbroken.run_dir).optimizer
    assert (state["steps"], state["unfrozen_steps"]) == (6, 3)
    for update in (2, 3, 4):
        train_until(update, resumed)
    train(resumed)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.slow
@needs_xla
def test_on_xla_a_bucket_compiles_twice_nothing_falls_back_and_the_numbers_are_the_cpus(
    transcribed,
    tmp_path,
    xla_counters,
):
    settings = ("train.max_updates=16", "ctc.freeze_updates=8", "model.feature_grad_mult=0", unseen_model())
    settings += ("model.encoder_embed_dim=14",)  # The frozen optimizer's graph has nothing but the head.
    train(config := ctc_config(transcribed, tmp_path / "xla", *settings, "device=xla"))
    assert read_metrics(config.run_dir)[0]["compilations"] == 2 * (2 + 1) + 2
    assert xla_counters() == (2 * (2 + 1) + 2, 0)
    assert dry_run(config, 1, "fp32")["graphs"] == {"training": 4, "optimizer": 2, "validation": 2}
    train(ctc_config(transcribed, tmp_path / "cpu", *settings))
    assert_same_fine_tuning(tmp_path / "xla", tmp_path / "cpu", 1e-4)


def assert_same_fine_tuning(run_dir, expected, tolerance):
    for ours, theirs in zip(training_numbers(run_dir), training_numbers(expected), strict=True):
        for key in theirs.keys() & {"loss", "grad_norm", "clips", "wer", "cer"}:
            assert ours[key] == pytest.approx(theirs[key], rel=tolerance), key
        assert ours.get("examples") == theirs.get("examples")
    assert_tensors_agree(weights_of(run_dir), weights_of(expected), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["processes", "split processes", pytest.param("split xla", marks=needs_xla)])
def test_other_layouts_fine_tune_and_score_alike(layout, transcribed, tmp_path):
    settings = (*CTC, "data.num_buckets=1", "model.feature_grad_mult=0", "train.validate_every=2")
    train(run_config(transcribed, tmp_path / "alone", *settings, f"device={'xla' if 'xla' in layout else 'cpu'}"))
    arguments = train_arguments(transcribed, tmp_path / "run", *settings, f"train.shard_weights={'split' in layout}")
    arguments = ["-m", "w2v_xla.cli.train", *arguments]
    if "xla" in layout:
        finish(start_python(*arguments, "device=xla", environment={"CPU_NUM_DEVICES": "2"}))
    else:
        finish(start_python("-c", LAUNCH, *arguments))
    assert_same_fine_tuning(tmp_path / "run", tmp_path / "alone", 1e-5)


@pytest.mark.slow
@needs_xla
def test_a_tpus_graph_has_no_gather_scatter_or_sort_and_its_loop_exchanges_nothing(tmp_path):
    from jax._src.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    config = load_config("ctc_1h", ["model.encoder_layers=1"])
    (graph,) = tpu.trace_graphs(config, {"step": [2, 16_000]}, find_slice("v5e-8"), "bf16", tmp_path).values()
    with mlir.make_ir_context() as context:
        text = str(stablehlo.deserialize_portable_artifact(context, graph.read_bytes()))
    assert text.count("stablehlo.while") == 1 and not any(word in text for word in ("gather", "scatter", ".sort"))
    tpu._run("Compiling", "benchmarks.cpu_compiler", str(graph), "v5e-8", str(tmp_path / "result"))
    inner, _, entry = graph.with_suffix(".hlo").read_text().partition("\nENTRY ")
    assert not re.search(r" (all-\w+|collective-permute)\(", inner)
    assert re.search(r"f32\[49,2,2,101\].* while\(", entry)  # Frames, directions, a chip's own two rows, states.


@pytest.mark.slow
def test_the_cuda_step_compiles_twice_a_bucket_and_the_encoder_wakes(transcribed, trained_run, tmp_path, monkeypatch):
    """With CUDA's kernels and autocast, on the CPU."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr("w2v_xla.backends.cpu.backend.CpuKernels", FusedKernels)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    settings = ("train.compile=true", "train.precision=bf16", "data.num_buckets=1", "optimizer.weight_decay=0")
    train(ctc_config(transcribed, tmp_path, *settings, f"init_from={trained_run}", 'data.valid=""'))
    assert read_metrics(str(tmp_path))[-1]["compilations"] == 2
    assert "encoder.stack.norm.weight" in changed(weights_of(trained_run), weights_of(tmp_path))


def test_the_rate_has_fairseqs_three_stages():
    config = load_config("ctc_1h")
    shares = [learning_rate(config, done) / 5e-5 for done in (0, 650, 1300, 6500, 9750, 13_000, 14_000)]
    assert shares == pytest.approx([0.01, 0.505, 1, 1, 0.05**0.5, 0.05, 0.05])


@pytest.mark.parametrize("preset", ["ctc_tiny", "ctc_small", "ctc_10m", "ctc_1h", "ctc_10h", "ctc_100h"])
def test_a_preset_takes_its_architecture_from_the_model(preset, transcribed, trained_run, tmp_path, capsys):
    arguments = ["--config", preset, "--device=cpu", f"data.train={transcribed}", f"run_dir={tmp_path}"]
    arguments += ["train.max_updates=1", "train.batch_seconds=1", "train.device_batch_seconds=1", "data.num_workers=0"]
    if preset not in ("ctc_tiny", "ctc_small"):
        status, printed = command(capsys, train_command, *arguments)
        assert status == 2 and "--init-from MODEL" in printed
    status, printed = command(capsys, train_command, *arguments, "--init-from", trained_run)
    assert status == 0 and "The head is new" in printed and load_model(tmp_path).config.model.encoder_embed_dim == 16
    assert command(capsys, train_command, *arguments, "train.max_updates=2")[0] == 0


def test_a_preset_suits_a_large_model_but_yields_to_the_user_and_to_a_stored_run(tmp_path, monkeypatch):
    def settled(*overrides, width=1024, kind="transformer", change=None, checkpoint=None):
        source = micro(f"model.encoder_embed_dim={width}", f"model.stack={kind}")
        monkeypatch.setattr("w2v_xla.training.start.find_model", lambda *_, **__: FoundModel(source, None))
        config = with_settings(load_config("ctc_1h", [f"init_from={tmp_path}", *overrides]), change or {})
        return starting_point(config, checkpoint, Layout(), only_planned=True)[0]

    def recipe(*overrides, **how):
        config = settled(*overrides, **how)
        return config.optimizer.lr, config.masking.mask_prob

    assert recipe() == recipe(width=1280) == recipe(kind="wavlm") == (3e-4, 0.75)
    assert recipe(width=768) == recipe(kind="conformer") == (5e-5, 0.65)
    assert recipe("optimizer.lr=5e-5") == (5e-5, 0.75) and recipe(change={"optimizer.lr": 1e-5}) == (1e-5, 0.75)
    for began in ((), ("optimizer.lr=5e-5", "masking.mask_prob=0.65")):
        assert recipe(checkpoint=Checkpoint("", settled(*began), Progress(1), State({}))) == recipe(*began)


@pytest.mark.parametrize("symbols", [2, 28, 3000])
def test_a_new_head_favours_the_blank_so_that_no_letter_takes_its_place(symbols):
    config = micro("objective=ctc")
    config.ctc.alphabet = [chr(0x4E00 + index) for index in range(symbols)]
    chances = objective_of(config).model(Kernels()).head.bias.softmax(0)
    assert chances[0].item() == pytest.approx(2 / 3, abs=0.03)


@pytest.mark.parametrize(("overrides", "warns"), [([], True), (["ctc.freeze_updates=500"], False)])
def test_a_rate_for_the_tiny_model_is_pointed_out_before_it_meets_base(overrides, warns):
    config = load_config("ctc_tiny", ["model.encoder_embed_dim=768", *overrides])
    assert bool(objective_of(config).warm_start_warnings(None)) == warns
    assert not objective_of(load_config("ctc_1h")).warm_start_warnings(None)


def test_it_is_planned_with_its_alphabet_and_without_data(transcribed, recogniser, tmp_path, capsys):
    assert plan.main([*train_arguments(transcribed, tmp_path, *CTC), "--json"]) == 0
    planned, ran = json.loads(capsys.readouterr().out), json.loads((recogniser / "run.json").read_text())
    assert planned["parameters"] == ran["parameters"] and planned["data"]["clips"] == ran["data"]["clips"]
    assert command(capsys, plan, "--config", "ctc_1h", "--init-from", recogniser)[0] == 0


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_head_is_kept_unless_a_new_one_is_asked_for(is_kept, recogniser, corpus, tmp_path):
    manifest = write_jsonl(tmp_path / "all.jsonl", corpus, ["ab"] * 4)
    train(
        ctc_config(
            manifest, tmp_path / "run", f"init_from={recogniser}", "optimizer.lr=0", f"ctc.new_head={not is_kept}"
        )
    )
    assert changed(weights_of(recogniser), weights_of(tmp_path / "run")) - {"head.weight", "head.bias"} == set()
    assert torch.equal(weights_of(recogniser)["head.weight"], weights_of(tmp_path / "run")["head.weight"]) == is_kept
    alphabet = load_model(recogniser).config.ctc.alphabet if is_kept else [" ", "a", "b"]
    assert load_model(tmp_path / "run").config.ctc.alphabet == alphabet


def test_pretraining_can_go_on_from_a_recogniser(recogniser, corpus, tmp_path, caplog):
    train(run_config(corpus, tmp_path, f"init_from={recogniser}", "train.max_updates=1"))
    assert "as is usual after fine-tuning" in caplog.text and not changed(weights_of(recogniser), weights_of(tmp_path))


def test_error_rates_are_jiwers_in_validation_and_in_eval_and_for_each_corpus(recogniser, transcribed, capsys):
    model, expected = load_model(recogniser), {}
    for split in ("valid", "train"):
        rows = list(map(json.loads, (transcribed / f"{split}.jsonl").read_text().splitlines()))
        expected[split] = [row["text"] for row in rows], [model.transcribe_file(r["audio_filepath"]).text for r in rows]
    expected["both"] = [first + second for first, second in zip(*expected.values())]
    data = f"[{transcribed}/valid.jsonl,{transcribed}/train.jsonl]"
    assert evaluate.main([str(recogniser), "--data", data, "--json", "--precision=fp32"]) == 0
    results, last = json.loads(capsys.readouterr().out), validations(recogniser)[-1]
    found = [last, *results["corpora"].values(), results]
    for figures, split in zip(found, ("valid", "valid", "train", "both"), strict=True):
        assert (figures["wer"], figures["cer"]) == (jiwer.wer(*expected[split]), jiwer.cer(*expected[split]))
    assert {(each["reference"], each["transcript"]) for each in last["examples"]} <= set(zip(*expected["valid"]))
    assert (
        f"WER {results['wer']:.2%}, CER {results['cer']:.2%}"
        in command(capsys, evaluate, recogniser, "--data", data, "--precision=fp32")[1]
    )


def test_the_lowest_wer_is_the_best_and_cer_settles_a_tie():
    lines = [(0.5, 0.3, 9), (0.5, 0.2, 8), (0.6, 0.1, 7), (0.7, 0.4, 1)]
    for best_by, expected in {"wer": 1, "cer": 2, "loss": 3}.items():
        score = objective_of(micro(*CTC, f"ctc.best_by={best_by}")).score
        scores = [score(dict(zip(("wer", "cer", "loss"), line))) for line in lines]
        assert scores.index(min(scores)) == expected


def test_every_command_that_takes_ema_takes_best(transcribed, valid_corpus, tmp_path, capsys, monkeypatch):
    scores, run = iter([3, 1, 2]), tmp_path / "run"
    monkeypatch.setattr(Ctc, "score", lambda *_: next(scores))
    settings = ("train.validate_every=2", "checkpoint.keep_last=1", "optimizer.lr=0.005", "optimizer.ema_decay=0.5")
    train(ctc_config(transcribed, run, *settings))
    best, clip = checkpoint_path(str(run), 4), valid_corpus / "00.wav"

    def outcomes(name, *model):
        out = tmp_path / name
        assert features.main([*map(str, model), str(clip), "--out", str(out)]) == 0
        assert convert.main([*map(str, model), str(out / "hf"), "--to", "hf"]) == 0
        capsys.readouterr()
        found = [(out / file).read_bytes() for file in ("00.npy", "hf/model.safetensors", "hf/README.md")]
        for module, arguments in ((evaluate, ["--data", transcribed]), (transcribe, [valid_corpus])):
            assert module.main(list(map(str, [*model, *arguments, "--json"]))) == 0
            found.append(capsys.readouterr().out)
        return found

    chosen = outcomes("best", run, "--best")
    assert chosen == outcomes("named", best) and all(a != b for a, b in zip(chosen, outcomes("newest", run)))
    assert outcomes("both", run, "--best", "--ema") == outcomes("averaged", best, "--ema") != chosen
    for source, message in ((best, "give its run folder"), (ROOT / "tests/reference/trained.pt", "--best is for runs")):
        with pytest.raises(W2vError, match=message):
            load_model(source, best=True)
    shutil.rmtree(best)
    with pytest.raises(W2vError, match="of update 4, is gone"):
        load_model(run, best=True)


def test_a_run_without_validation_has_no_best_and_one_of_blanks_says_so(transcribed, tmp_path, caplog):
    settings = ("optimizer.lr=0.1", "train.max_updates=12", "health.chance_updates=2", 'data.valid=""')
    train(ctc_config(transcribed, tmp_path, *settings))
    assert "almost nothing but blanks for 2 updates" in caplog.text
    with pytest.raises(W2vError, match="has no best checkpoint"):
        load_model(tmp_path, best=True)
