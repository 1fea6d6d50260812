"""Each family keeps the invariants in training, and works wherever a model is taken."""

import json

import pytest
import torch
import transformers

from benchmarks.processes import LAUNCH
from tests.families import inputs_for, save_recogniser
from tests.helpers import (
    DEVICES,
    assert_same_run,
    assert_same_training,
    command,
    finish,
    needs_xla,
    relative_error,
    saved_state,
    start_python,
    train_until,
    unseen_model,
    waveform,
    weights_of,
)
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.cli import evaluate, plan

EACH_FAMILY = pytest.mark.parametrize("kind", ["hubert, switched", "wavlm", "mms", "w2v-bert", "omnilingual"])
SHORT = ("device=cpu", "data.max_samples=4500", "data.num_buckets=1", "data.num_workers=0", "train.max_updates=4")
SHORT += ("train.batch_seconds=1.2", "train.device_batch_seconds=0.6", "train.log_every=2", "train.on_recompile=error")
FINE_TUNING = (
    "ctc.freeze_fraction=0.25",
    "masking.mask_length=2",
    "masking.mask_channel_length=2",
    "optimizer.lr=1e-3",
)
FINE_TUNING += ("data.max_left_out_fraction=0.9", "model.attention_dropout=0.1", "model.dropout=0.1")
FINE_TUNING += ("optimizer.eps=1e-4",)  # A smaller one makes whole steps of the rounding in a gradient that is truly 0.
CONTINUING = ("data.min_samples=1000", "masking.mask_length=2", "data2vec.masks=2", "optimizer.warmup_updates=1")
PRESETS = {"ctc_1h": FINE_TUNING, "data2vec_continue": CONTINUING}


def settings(preset, source, data, run_dir, *others):
    return [*SHORT, *PRESETS[preset], f"init_from={source}", f"data.train={data}", f"run_dir={run_dir}", *others]


def run(preset, *arguments):
    return train(load_config(preset, settings(preset, *arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
@EACH_FAMILY
def test_it_trains_resumes_exactly_and_exports_what_it_learned(kind, preset, transcribed, tmp_path, capsys):
    theirs = save_recogniser(kind, source := tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    arguments = settings(preset, source, transcribed, tmp_path / "resumed")
    assert plan.main(["--config", preset, *arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["flops_per_update"] > 0
    run(preset, source, transcribed, tmp_path / "unbroken")
    train_until(2, load_config(preset, arguments))
    train(load_config(preset, arguments))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")

    convert_model(tmp_path / "resumed", out := tmp_path / "out", "hf")
    again, clip = transformers.AutoModel.from_pretrained(out), waveform(4_000)
    expected = again(inputs_for(out, clip)).last_hidden_state[0].detach()
    assert type(again) is type(theirs.base_model) and 'license: "mit"' in (out / "README.md").read_text()
    assert relative_error(load_model(tmp_path / "resumed").features(clip), expected) < 1e-5
    assert relative_error(load_model(source).features(clip), expected) > 1e-4


@EACH_FAMILY
def test_its_layers_are_probed(kind, corpus, tmp_path, capsys):
    save_recogniser(kind, tmp_path).base_model.save_pretrained(tmp_path)
    labels = tmp_path / "labels.tsv"
    labels.write_text("".join(f"{clip:02}.wav\t{clip % 2}\n" for clip in range(24)))
    status, text = command(capsys, evaluate, tmp_path, "--data", corpus, "--labels", labels, "--device=cpu")
    assert status == 0 and "layer" in text.lower(), text


@pytest.mark.slow
@needs_xla
@pytest.mark.parametrize("preset", PRESETS)
@EACH_FAMILY
def test_on_xla_a_bucket_compiles_once_and_it_trains_as_on_the_cpu(kind, preset, transcribed, tmp_path, xla_counters):
    save_recogniser(kind, source := tmp_path / "source", intermediate_size=int(unseen_model().partition("=")[2]))
    others = ("model.checkpoint_activations=true", *["ctc.freeze_fraction=0"] * (preset == "ctc_1h"))
    run(preset, source, transcribed, tmp_path / "xla", "device=xla", *others)
    assert xla_counters() == (3, 0)  # The step, the optimizer and validation.
    run(preset, source, transcribed, tmp_path / "cpu", *others)
    assert_same_training(tmp_path / "xla", tmp_path / "cpu")


@pytest.mark.slow
@DEVICES
@pytest.mark.parametrize(
    ("kind", "adapters_only"),
    [("wavlm", False), ("mms", True), ("w2v-bert", False), ("hubert, switched", False), ("omnilingual", False)],
)
def test_it_trains_the_same_on_two_devices_with_split_weights(kind, adapters_only, device, transcribed, tmp_path):
    save_recogniser(kind, source := tmp_path / "source")
    run("ctc_1h", source, transcribed, tmp_path / "one", only := f"ctc.adapters_only={adapters_only}")
    split = (only, f"device={device}", "train.shard_weights=true", "model.checkpoint_activations=true")
    arguments = ["--config", "ctc_1h", *settings("ctc_1h", source, transcribed, tmp_path / "two", *split)]
    starter = ("-m", "w2v_xla.cli.train")
    if device == "cpu":
        finish(start_python("-c", LAUNCH, *starter, *arguments))
    else:
        finish(start_python(*starter, *arguments, environment={"CPU_NUM_DEVICES": "2"}))
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_the_adapters_and_the_head_train_alone_with_no_state_for_the_rest(transcribed, tmp_path):
    save_recogniser("mms", source := tmp_path / "source")
    run("ctc_1h", source, transcribed, tmp_path / "run", "ctc.adapters_only=true")
    before, state = weights_of(source), saved_state(tmp_path / "run")
    trained = {name for name in before if ".adapter." in name or name.startswith("head.")}
    assert {name for name in before if not torch.equal(before[name], state.model[name])} == trained
    assert {key.partition(".")[2] for key in state.optimizer if "moment" in key} == trained
    with pytest.raises(W2vError, match=r"ctc\.adapters_only was True"):
        run("ctc_1h", source, transcribed, tmp_path / "run", "train.max_updates=6")
    save_recogniser("wavlm", tmp_path / "wavlm")
    with pytest.raises(W2vError, match=r"model\.stack=wavlm has none"):
        run("ctc_1h", tmp_path / "wavlm", transcribed, tmp_path / "other", "ctc.adapters_only=true")


@EACH_FAMILY
def test_data2vecs_student_knows_nothing_of_masked_frames(kind, tmp_path):
    save_recogniser(kind, tmp_path)
    stack = load_model(tmp_path).module.encoder.stack
    seen = torch.tensor([[0, 1, 5, 6, 9, -1]])
    selection, x = seen[..., None] == torch.arange(11), torch.randn(1, 11, 16, requires_grad=True)
    (stack.encode_only(x, selection, None, None)[:, :5] * torch.randn(16)).sum().backward()
    assert x.grad[0].any(1).nonzero().flatten().tolist() == [0, 1, 5, 6, 9]
