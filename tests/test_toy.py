"""The toys of toy.py do all that the package's own objectives and stacks do, with no change to the package."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
import transformers

from tests import toy
from tests.helpers import (
    DEVICES,
    assert_same_run,
    assert_same_training,
    collate,
    command,
    ctc_config,
    finish,
    loaded,
    make_learner,
    micro,
    needs_xla,
    run_config,
    saved_state,
    snapshot,
    start_python,
    train_arguments,
    train_until,
    two_processes,
    unseen_model,
    waveform,
    weights_of,
)
from w2v_xla import W2vError, convert_model, load_model, train
from w2v_xla.checkpoint.models import initial_weights, lazy_initial_weights
from w2v_xla.cli import evaluate, plan, report
from w2v_xla.config.parts import OBJECTIVES, Part
from w2v_xla.config.setting import Section
from w2v_xla.lazy import LazyTensor
from w2v_xla.objectives.base import Objective
from w2v_xla.objectives.pretraining.objective import Pretraining
from w2v_xla.training.run_folder import read_metrics

BOTH = ("objective=distil", "model.stack=alibi", "model.encoder_layers=2")
REGISTER = "import tests.toy; tests.toy.register()"


@pytest.fixture(autouse=True, scope="module")
def toys():
    with pytest.MonkeyPatch.context() as patch:
        toy.register(patch.setitem)
        yield


@pytest.fixture(scope="module")
def settings(valid_corpus):
    validation = (f"data.valid={valid_corpus}", "train.validate_every=2", "data.num_buckets=1")
    return (*BOTH, *validation, "optimizer.ema_decay=0.5", "distil.freeze_updates=2", "train.on_recompile=error")


@pytest.fixture(scope="module")
def toy_run(corpus, settings, tmp_path_factory):
    train(run_config(corpus, run_dir := tmp_path_factory.mktemp("toy"), *settings))
    return run_dir


@pytest.mark.slow
@DEVICES
def test_it_resumes_exactly_and_never_compiles_again(device, corpus, settings, toy_run, tmp_path, request):
    counters = request.getfixturevalue("xla_counters") if device == "xla" else None
    settings = (*settings, f"device={device}", *[unseen_model()] * (device == "xla"))
    unbroken, resumed = (run_config(corpus, tmp_path / name, *settings) for name in ("unbroken", "resumed"))
    train(unbroken)
    # A step and an optimizer for each phase, and validation.
    assert not counters or counters() == (5, 0)
    train_until(3, resumed)
    train(resumed)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    unbroken.device, unbroken.run_dir = "cpu", str(tmp_path / "cpu")
    train(unbroken)
    assert_same_training(tmp_path / "resumed", tmp_path / "cpu")
    state = saved_state(tmp_path / "resumed")
    assert state.model["encoder.stack.updates"] == state.ema["teacher.stack.updates"] == 6


def test_the_teacher_follows_the_student_and_a_skipped_update_leaves_it():
    learner = make_learner(config := micro(*BOTH, "distil.freeze_updates=1"))
    batch, name = collate(config, [3000, 2000]), "stack.layers.1.expand.weight"
    for frozen, scale in ((True, 1), (False, 1), (False, torch.nan)):
        before = snapshot(learner).model
        learner.freeze(frozen)
        learner.accumulate(dataclasses.replace(batch, waveforms=scale * batch.waveforms), learner.schedule(3))
        learner.update(learner.schedule(3))
        after = snapshot(learner).model
        changed = {key for key in after if not torch.equal(before[key], after[key])}
        if scale != 1:
            assert not changed
            continue
        assert any(key.startswith("encoder.front_end.") for key in changed) != frozen and f"encoder.{name}" in changed
        expected = torch.lerp(before[f"teacher.{name}"], after[f"encoder.{name}"], 1 / 8)
        torch.testing.assert_close(after[f"teacher.{name}"], expected, rtol=1e-6, atol=0)
    assert not [key for key in learner.optimizer.state if "teacher" in key or "slopes" in key]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=needs_xla)])
def test_it_trains_the_same_with_split_weights(device, corpus, settings, toy_run, tmp_path):
    settings = (*settings, f"device={device}", "train.shard_weights=true", "model.checkpoint_activations=true")
    if device == "cpu":
        list(map(finish, two_processes(REGISTER, corpus, tmp_path, *settings)))
    else:
        program = f"{REGISTER}; from w2v_xla.cli.train import main; raise SystemExit(main())"
        arguments = train_arguments(corpus, tmp_path, *settings)
        finish(start_python("-c", program, *arguments, environment={"CPU_NUM_DEVICES": "2"}))
    assert_same_training(tmp_path, toy_run)


def test_its_metrics_are_logged_reported_and_evaluated(toy_run, valid_corpus, tmp_path, capsys):
    training, valid = ([x for x in read_metrics(str(toy_run)) if x["split"] == split] for split in ("train", "valid"))
    assert [line["decay"] for line in training] == pytest.approx([3 / 4, 7 / 8, 11 / 12])
    assert [line["warnings"] for line in training[:2]] == [[], ["Inexact for 4."]]
    assert valid[0].keys() == {"update", "split", "loss", "miss", "frames", "clips", "missing_clips", "corpora"}
    index = json.loads((toy_run / "checkpoints/000000006/checkpoint.json").read_text())
    assert index["progress"]["best_update"] == max(valid, key=lambda line: line["miss"])["update"]

    assert command(capsys, report, toy_run, "--out", tmp_path / "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert 'aria-label="Mean miss' in page and "Contrastive" not in page and "perplexity" not in page

    arguments = (toy_run, "--data", valid_corpus, "--device=cpu", "--precision=fp32", "data.min_samples=1000")
    status, text = command(capsys, evaluate, *arguments)
    assert status == 0 and f"miss{valid[-1]['miss']:>23.4f}" in text and "distil.decay=0.5" in text
    assert load_model(toy_run, ema=True).features(np.ones(800, np.float32)).shape[1] == 16


def test_it_is_planned(corpus, tmp_path, capsys):
    assert plan.main([*train_arguments(corpus, tmp_path, *BOTH), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["parameters"] == sum(weight.numel() for weight in make_learner(micro(*BOTH)).model.parameters())
    assert planned["flops_per_update"] > 0 and planned["memory_bytes"]["gradients"] < planned["memory_bytes"]["weights"]


def test_its_export_is_the_teacher_that_it_asks_for(corpus, trained_run, tmp_path):
    train(run_config(corpus, run := tmp_path / "run", "objective=distil", f"init_from={trained_run}"))
    convert_model(run, tmp_path / "hf", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["architectures"] == ["Wav2Vec2Model"]
    model, clip = load_model(run).module, torch.from_numpy(waveform(3000))[None]
    theirs = transformers.Wav2Vec2Model.from_pretrained(tmp_path / "hf").eval()(clip).last_hidden_state
    teacher, student = ([*x.hidden_states(clip, torch.tensor([3000]))][-1] for x in (model.teacher, model.encoder))
    torch.testing.assert_close(theirs, teacher, rtol=0, atol=1e-5)
    assert (theirs - student).abs().max() > 1e-3


@pytest.mark.parametrize("to", ["hf", "fairseq"])
def test_an_export_that_would_be_another_model_is_refused(to, corpus, toy_run, tmp_path, monkeypatch):
    with pytest.raises(W2vError, match=r"model\.stack=alibi has no export"):
        convert_model(toy_run, tmp_path / "out", to)
    train(run_config(corpus, run := tmp_path / "run", "objective=distil", "train.max_updates=1"))
    for export, said in ((Objective.export, "distil has no export"), (lambda _, x: ("pretrain", x), "no place for")):
        monkeypatch.setattr(toy.Distil, "export", export)
        with pytest.raises(W2vError, match=said):
            convert_model(run, tmp_path / "out", to)
    assert not (tmp_path / "out").exists()


def test_its_encoder_is_fine_tuned_with_its_own_settings_and_buffers(corpus, transcribed, tmp_path):
    train(run_config(corpus, source := tmp_path / "source", *BOTH, "alibi.steepness=2", "train.max_updates=2"))
    head_alone = ("model.encoder_layers=2", "ctc.freeze_fraction=1")
    train(ctc_config(transcribed, tmp_path / "asr", f"init_from={source}", *head_alone))
    ours, theirs = weights_of(tmp_path / "asr"), weights_of(source)
    assert [name for name in ours if not name.startswith("encoder.")] == ["head.weight", "head.bias"]
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if name.startswith("encoder."))
    model = load_model(tmp_path / "asr")
    assert model.config.alibi.steepness == 2 and model.emissions([waveform(3000)])[0].shape[1] == len(model.symbols)


def test_its_settings_are_checked_like_any_others(corpus, settings, toy_run):
    for overrides, said in {
        (*BOTH, "distil.decay=2"): "distil.decay must be from 0 to 1",
        (*BOTH, "distil.decay=fast"): "distil.decay must be a number",
        (*BOTH, "distil.decai=1"): "nearest valid one is distil.decay",
        ("distil.decay=1",): "unknown key distil.decay",
    }.items():
        with pytest.raises(W2vError, match=said):
            micro(*overrides)
    for change in ("alibi.steepness=1", "distil.decay=0.9"):
        with pytest.raises(W2vError, match=f"{change.partition('=')[0]} was 0.5"):
            train(run_config(corpus, toy_run, *settings, change))
    config = micro(*BOTH, "distil.decay=0.9")
    assert pickle.loads(pickle.dumps(config)) == dataclasses.replace(config) == config != micro(*BOTH)


@pytest.mark.parametrize("change", ["add_", "add"])
def test_a_forward_pass_that_changes_a_buffer_is_refused(change, corpus, tmp_path, monkeypatch):
    def counting(stack, *arguments, states=toy.Alibi.states):
        stack.updates = getattr(stack.updates, change)(1)
        return states(stack, *arguments)

    monkeypatch.setattr(toy.Alibi, "states", counting)
    with pytest.raises(W2vError, match=r"changed the buffer encoder\.stack\.updates"):
        train(run_config(corpus, tmp_path, *BOTH))


@pytest.mark.parametrize("inits_lazily", [False, True])
def test_first_weights_are_made_when_read_only_for_parts_that_allow_it(inits_lazily, monkeypatch):
    def scaling(model, *arguments, start=toy.StudentAndTeacher.__init__):
        start(model, *arguments)
        model.teacher.stack.layers[1].expand.weight.data.mul_(1 if inits_lazily else 2)

    monkeypatch.setattr(toy.StudentAndTeacher, "__init__", scaling)
    monkeypatch.setitem(OBJECTIVES, "distil", OBJECTIVES["distil"]._replace(inits_lazily=inits_lazily))
    lazy = lazy_initial_weights(config := micro("objective=distil", "model.encoder_layers=2"))
    assert isinstance(lazy["teacher.stack.layers.1.expand.weight"], LazyTensor) == inits_lazily
    torch.testing.assert_close(loaded(lazy), initial_weights(config), rtol=0, atol=0)


def test_a_hook_runs_for_a_model_whose_weights_all_train(monkeypatch):
    monkeypatch.setattr(Pretraining, "after_update", lambda _, state, *__, **___: state["quantizer.codebook"].zero_())
    learner = make_learner(micro())
    learner.update(learner.schedule(1))
    assert not learner.state["quantizer.codebook"].any()


def test_a_section_cannot_take_anothers_name(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "distil", Part("tests.toy:Distil", type("Own", (Section,), {"section": "loss"})))
    with pytest.raises(W2vError, match="has a loss already"):
        micro("objective=distil")


def test_the_encoder_gives_as_many_layers_as_are_asked_for():
    config = micro(*BOTH, "masking.mask_prob=0")
    encoder, batch = make_learner(config).model.encoder.eval(), collate(config, [3000, 2000])
    _, *every = encoder.hidden_states(batch.waveforms, batch.lengths)
    torch.testing.assert_close([encoder(batch, 2).states, encoder(batch).states], [every, every[1:]], rtol=0, atol=0)


def test_the_data_loader_pins_every_tensor_of_a_heads_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # Pinning itself needs a GPU.
    [pinned] = torch.utils.data._utils.pin_memory.pin_memory([collate(micro(), [2000, 1000])])
    assert "negative_counts" in pinned.tensors() and all(tensor.is_meta for tensor in pinned.tensors().values())
