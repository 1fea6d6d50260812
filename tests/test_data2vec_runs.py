"""Runs of data2vec: resuming, layouts, alarms, and what becomes of the result."""

import json

import pytest
import torch
import transformers

from tests.helpers import (
    DEVICES,
    assert_same_run,
    assert_same_training,
    command,
    ctc_config,
    finish,
    needs_xla,
    run_config,
    start_training,
    train_arguments,
    train_until,
    two_processes,
    unseen_model,
    waveform,
    weights_of,
)
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.cli import evaluate, plan, report
from w2v_xla.training.run_folder import read_metrics

DATA2VEC = ("objective=data2vec", "data2vec.masks=2", "data2vec.teacher_decay=[0.5,0.9]", "model.encoder_layers=2")
UNTRAINED = ("optimizer.lr=0", "train.max_updates=1", "data2vec.teacher_decay=[1,1]")


@pytest.fixture(scope="module")
def settings(valid_corpus):
    return (*DATA2VEC, f"data.valid={valid_corpus}", "train.validate_every=2", "optimizer.ema_decay=0.5")


@pytest.fixture(scope="module")
def run(corpus, settings, tmp_path_factory):
    train(run_config(corpus, run_dir := tmp_path_factory.mktemp("data2vec"), *settings))
    return run_dir


def same_part(ours, theirs, prefix, their_prefix=None):
    names = [name.removeprefix(prefix) for name in ours if name.startswith(prefix)]
    return names and all(torch.equal(ours[prefix + name], theirs[(their_prefix or prefix) + name]) for name in names)


def test_it_resumes_exactly_with_its_teacher(corpus, settings, run, tmp_path):
    train_until(3, resumed := run_config(corpus, tmp_path, *settings))
    train(resumed)
    assert_same_run(tmp_path, run)
    assert not same_part(weights := weights_of(run), weights, "teacher.", "encoder.stack.")


@needs_xla
@pytest.mark.slow
def test_on_xla_a_bucket_compiles_once_and_it_trains_as_on_the_cpu(corpus, settings, tmp_path, xla_counters):
    settings = (*settings, unseen_model())
    unbroken, resumed = (run_config(corpus, tmp_path / name, *settings, "device=xla") for name in ("xla", "resumed"))
    train(unbroken)
    assert xla_counters() == (5, 0)  # A step and validation for each of two buckets, and the optimizer.
    train_until(3, resumed)
    train(resumed)
    assert_same_run(tmp_path / "resumed", tmp_path / "xla")
    train(run_config(corpus, tmp_path / "cpu", *settings))
    assert_same_training(tmp_path / "xla", tmp_path / "cpu")


@pytest.mark.slow
@DEVICES
@pytest.mark.parametrize("split", ["false", "true"])
def test_it_trains_the_same_on_two_devices_and_with_split_weights(device, split, corpus, settings, run, tmp_path):
    settings = (*settings, f"device={device}", f"train.shard_weights={split}", f"model.checkpoint_activations={split}")
    if device == "cpu":
        list(map(finish, two_processes("", corpus, tmp_path, *settings)))
    else:
        finish(start_training(corpus, tmp_path, *settings, environment={"CPU_NUM_DEVICES": "2"}))
    assert_same_training(tmp_path, run)


def test_it_is_logged_reported_evaluated_and_planned(corpus, valid_corpus, settings, run, tmp_path, capsys):
    training, valid = ([x for x in read_metrics(str(run)) if x["split"] == split] for split in ("train", "valid"))
    assert [line["teacher_decay"] for line in training] == pytest.approx([0.5 + 0.4 * n / 6 for n in (2, 4, 6)])
    assert command(capsys, report, run, "--out", tmp_path / "report.html")[0] == 0
    assert 'aria-label="Spread of the targets' in (tmp_path / "report.html").read_text()

    arguments = (run, "--data", valid_corpus, "--device=cpu", "--precision=fp32")
    status, text = command(capsys, evaluate, *arguments)
    assert status == 0 and f"loss{valid[-1]['loss']:>23.4f}" in text and "ranks no models" in text
    with pytest.raises(W2vError, match=r"no best checkpoint.*data2vec"):
        load_model(run, best=True)

    assert plan.main([*train_arguments(corpus, tmp_path / "new", *settings), "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory_bytes"]
    teacher = sum(weight.nbytes for name, weight in weights_of(run).items() if name.startswith("teacher."))
    assert memory["weights"] - memory["gradients"] == teacher + 4 * 16  # The mask embedding rests too.


@pytest.mark.parametrize("to", ["hf", "fairseq"])
def test_its_export_is_the_students_encoder(to, run, tmp_path):
    convert_model(run, out := tmp_path / "out", to)
    ours = load_model(run).features(clip := waveform(3000))
    torch.testing.assert_close(load_model(out).features(clip), ours)
    if to == "hf":
        assert json.loads((out / "config.json").read_text())["architectures"] == ["Wav2Vec2Model"]
        theirs = transformers.Wav2Vec2Model.from_pretrained(out).eval()(torch.from_numpy(clip)[None])
        torch.testing.assert_close(theirs.last_hidden_state[0], torch.from_numpy(ours), rtol=0, atol=1e-5)


def test_it_is_fine_tuned_and_the_recogniser_is_continued(corpus, transcribed, run, tmp_path):
    train(ctc_config(transcribed, asr := tmp_path / "asr", f"init_from={run}", DATA2VEC[-1], "ctc.freeze_fraction=1"))
    assert same_part(weights_of(asr), weights_of(run), "encoder.")
    assert {name.partition(".")[0] for name in weights_of(asr)} == {"encoder", "head"}

    small = ("device=cpu", "data.min_samples=1000", "data.max_samples=4000", "data.num_buckets=1", "data.num_workers=0")
    small += ("train.batch_seconds=1", "train.device_batch_seconds=1", f"data.train={corpus}", f"init_from={asr}")
    train(load_config("data2vec_continue", [*small, *UNTRAINED, f"run_dir={tmp_path / 'on'}"]))
    ours, theirs = weights_of(tmp_path / "on"), weights_of(asr)
    assert same_part(ours, theirs, "encoder.") and same_part(ours, theirs, "teacher.", "encoder.stack.")


@pytest.mark.parametrize("decoder_layers", [4, 2])
def test_a_start_from_its_own_run_keeps_the_teacher_and_a_decoder_that_fits(decoder_layers, corpus, run, tmp_path):
    decoder = f"data2vec.decoder_layers={decoder_layers}"
    train(run_config(corpus, tmp_path, *DATA2VEC, *UNTRAINED, f"init_from={run}", decoder))
    ours, theirs = weights_of(tmp_path), weights_of(run)
    assert same_part(ours, theirs, "encoder.") and same_part(ours, theirs, "teacher.")
    assert same_part(ours, theirs, "decoder.") == (decoder_layers == 4)


def test_a_model_that_quantizes_its_input_is_continued(corpus, tmp_path):
    quantizes = ("model.quantize_input=true", "train.max_updates=2")
    train(run_config(corpus, source := tmp_path / "source", *quantizes))
    train(run_config(corpus, on := tmp_path / "on", *quantizes, "objective=data2vec", f"init_from={source}"))
    assert not same_part(weights_of(on), weights_of(source), "encoder.stack.")


def test_targets_that_collapse_stop_the_run(corpus, tmp_path):
    # So strong a decay shrinks every weight to nothing.
    shrinking = ("optimizer.lr=0.1", "optimizer.weight_decay=9", "data2vec.teacher_decay=[0,0]", "train.max_updates=40")
    config = run_config(corpus, tmp_path, *DATA2VEC, *shrinking, "health.collapse_updates=4")
    with pytest.raises(W2vError, match="Collapse: the targets"):
        train(config)
    assert (last := read_metrics(str(tmp_path))[-1])["update"] < 40 and last["target_std"] < 0.1
