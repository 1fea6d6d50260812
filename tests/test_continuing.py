"""Runs that start from a trained model."""

import json
import re
import shutil

import huggingface_hub
import pytest
import torch

from tests.helpers import (
    LAYER_NORM,
    after_update,
    assert_same_run,
    command,
    relative_error,
    run_config,
    train_until,
    weights_of,
    write_corpus,
)
from tests.reference.load import FOLDER
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.checkpoint.models import meta_weights
from w2v_xla.checkpoint.series import newest_checkpoint, saved_updates
from w2v_xla.cli import evaluate as evaluate_command
from w2v_xla.cli import plan as plan_command
from w2v_xla.cli import report as report_command
from w2v_xla.cli import train as train_command
from w2v_xla.config import differences, with_settings
from w2v_xla.config.build import build_config
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.convert.names import fairseq2_name
from w2v_xla.convert.shapes import _architecture
from w2v_xla.objectives.base import objective_of
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.validation import Validation

SHORT = ("device=cpu", "data.min_samples=1000", "train.batch_seconds=1", "train.device_batch_seconds=1")
SHORT += ("data.num_buckets=1", "data.num_workers=0", "train.max_updates=2", "optimizer.warmup_updates=1")
LARGE_KIND = FOLDER / "fairseq2_large.pt"
HEADS = "model.encoder_attention_heads=16"  # No shape of a fairseq2 file shows them.


@pytest.mark.parametrize(("preset", "kind"), [("continue_base", "base"), ("continue_large", "large")])
def test_a_preset_needs_a_model_takes_its_architecture_and_resumes_without_it(preset, kind, corpus, tmp_path, capsys):
    assert not load_config(preset).stated_keys & set(ARCHITECTURE_KEYS)
    arguments = ("--config", preset, f"data.train={corpus}", f"run_dir={tmp_path}", *SHORT)
    for module in (train_command, plan_command):
        status, printed = command(capsys, module, *arguments)
        assert status == 2 and "Name it with --init-from MODEL" in printed
    for module in (plan_command, train_command):
        status, printed = command(capsys, module, *arguments, HEADS, "--init-from", FOLDER / f"fairseq2_{kind}.pt")
        assert status == 0 and "do not suit" not in printed and "Model       1" in printed
    assert command(capsys, train_command, *arguments, "train.max_updates=3")[0] == 0
    config = newest_checkpoint(str(tmp_path)).config
    assert (config.model.encoder_embed_dim, config.data.normalize) == (32, kind == "large")


def unsuited(preset, like, *overrides, trained_with=None):
    """The keys that are warned of, when `preset` continues a model with the architecture of the preset `like`."""
    source = load_config(like).flat()
    config = with_settings(load_config(preset, overrides), {key: source[key] for key in ARCHITECTURE_KEYS})
    said = " ".join(objective_of(config).warm_start_warnings(trained_with and load_config(trained_with)))
    return [key for key in source if f" {key}=" in said.replace("has train.max_updates", "")]


def test_settings_of_the_other_kind_of_model_are_named():
    for preset, like in {"continue_base": "tpu_base", "continue_large": "tpu_large", "xlsr_2b": "xlsr_2b"}.items():
        assert not unsuited(preset, like)
    assert unsuited("tpu_base", "tpu_large") == ["loss.feature_penalty_weight", "optimizer.lr"]
    assert unsuited("tpu_large", "tpu_base") == [
        "model.feature_grad_mult",
        "loss.feature_penalty_weight",
        "optimizer.lr",
    ]
    assert unsuited("continue_large", "tpu_large", "train.max_updates=500") == ["optimizer.warmup_updates"]
    assert unsuited("tpu_large", "tpu_large") == ["optimizer.lr"]
    assert not unsuited("tpu_large", "tpu_large", trained_with="tpu_large")  # As after a change of batch size.


def test_that_is_said_before_the_first_update_and_by_the_plan(corpus, tmp_path, capsys, monkeypatch):
    arguments = (
        "--config",
        "tpu_base",
        "--init-from",
        LARGE_KIND,
        HEADS,
        f"data.train={corpus}",
        f"run_dir={tmp_path}",
        *SHORT,
    )
    assert "--config continue_large" in command(capsys, plan_command, *arguments)[1]
    seen = []
    after_update(monkeypatch, 1, lambda: seen.append((tmp_path / "train.log").read_text()))
    assert command(capsys, train_command, *arguments)[0] == 0
    assert "do not suit" in seen[0] and "loss.feature_penalty_weight=10" in seen[0]


def test_update_0_is_validated_once_and_is_the_models_own_score(trained_run, corpus, valid_corpus, tmp_path, capsys):
    settings = (f"init_from={trained_run}", f"data.valid={valid_corpus}", "train.validate_every=3")
    train(run_config(corpus, tmp_path / "unbroken", *settings))
    config = run_config(corpus, tmp_path / "run", *settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_update(patch, 2, lambda: 1 / 0)  # Before the first save.
        train(config)
    train_until(2, config)
    train(config)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    lines = [line for line in read_metrics(str(tmp_path / "run")) if line["split"] == "valid"]
    assert [line["update"] for line in lines] == [0, 3, 6] and 0 not in saved_updates(str(tmp_path / "run"))
    options = ("--json", "--device=cpu", "--precision=fp32")
    status, printed = command(capsys, evaluate_command, trained_run, "--data", valid_corpus, *options)
    assert status == 0 and lines[0]["loss"] == pytest.approx(json.loads(printed[: printed.rindex("}") + 1])["loss"])
    assert f"Validation began at {lines[0]['loss']:.3f}" in (tmp_path / "run/train.log").read_text()
    assert command(capsys, report_command, tmp_path / "run")[0] == 0


def test_a_run_that_made_its_model_worse_says_so(trained_run, corpus, valid_corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Validation, "run", lambda *args: {"loss": 1.0 + args[-1], "code_perplexity": 9.0})
    settings = (f"init_from={trained_run}", "train.validate_every=3")
    train(run_config(corpus, tmp_path, *settings, f"data.valid={valid_corpus}"))
    assert "No validation has improved" in caplog.text and newest_checkpoint(str(tmp_path)).progress.best_update == 3
    caplog.clear()
    train(
        run_config(
            corpus,
            tmp_path,
            *settings,
            f"data.valid={write_corpus(tmp_path / 'other', 3, seed=2)}",
            "train.max_updates=7",
        )
    )
    assert "No validation has improved" not in caplog.text  # Other clips cannot be compared with update 0.


@pytest.mark.parametrize("kind", ["large", "base"])
@torch.no_grad()
def test_a_model_of_fairseq2_computes_what_it_did_there(kind, tmp_path):
    recorded = torch.load(FOLDER / f"fairseq2_{kind}.pt")["recording"]
    model, waveform = load_model(FOLDER / f"fairseq2_{kind}.pt", overrides=[HEADS]), recorded["waveform"]
    assert not model.missing_parts and relative_error(model.features(waveform[0]), recorded["features"][0]) < 1e-5
    module = model.module
    heard = torch.nn.functional.layer_norm(waveform, waveform.shape) if model.config.data.normalize else waveform
    front_end = module.encoder.front_end
    features, valid = front_end.feature_encoder(heard, torch.tensor([heard.shape[1]]))
    targets = module.target_projection(module.quantizer(front_end.feature_norm(features), valid, 1, 1.0, None).vectors)
    assert relative_error(targets, recorded["targets"]) < 1e-5
    assert relative_error(module.prediction_projection(recorded["features"]), recorded["predictions"]) < 1e-5
    convert_model(FOLDER / f"fairseq2_{kind}.pt", tmp_path / "hf", "hf", overrides=[HEADS])
    torch.testing.assert_close(weights_of(tmp_path / "hf"), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sizes", "parameters"),
    [((24, 1024, 768), 317_390_592), ((48, 1280, 1024), 965_514_752), ((60, 2048, 1024), 3_064_124_672)],
)
def test_omnilinguals_shapes_give_its_architecture_with_nothing_assumed(sizes, parameters):
    layers, width, final = sizes
    overrides = {"encoder_layers": layers, "encoder_embed_dim": width, "encoder_ffn_embed_dim": 4 * width}
    config = load_config("xlsr_1b", [f"model.{k}={v}" for k, v in (overrides | {"final_dim": final}).items()])
    weights = meta_weights(config)
    assert sum(weight.numel() for weight in weights.values()) == parameters
    settings, assumed = _architecture({fairseq2_name(name, config.model): w.shape for name, w in weights.items()})
    assert not assumed and not differences(build_config(("shapes", settings)), config).keys() & set(ARCHITECTURE_KEYS)


def test_heads_that_no_shape_shows_are_asked_for(corpus, tmp_path):
    settings = (f"init_from={LARGE_KIND}", f"data.train={corpus}", f"run_dir={tmp_path}", *SHORT)
    with pytest.raises(W2vError, match=r"does not record model\.encoder_attention_heads"):
        load_model(LARGE_KIND)
    train(load_config("continue_large", [*settings, "model.encoder_attention_heads=4"]))
    assert newest_checkpoint(str(tmp_path)).config.model.encoder_attention_heads == 4


def test_so_may_the_strides_of_unusual_convolutions_but_not_other_shapes(corpus, tmp_path):
    weights = {name: x for name, x in torch.load(LARGE_KIND)["model"].items() if not re.search(r"layers\.[2-6]", name)}
    torch.save({"model": weights}, tmp_path / "short.pt")
    settings = (
        f"init_from={tmp_path / 'short.pt'}",
        f"data.train={corpus}",
        f"run_dir={tmp_path / 'run'}",
        HEADS,
        *SHORT,
    )
    with pytest.raises(W2vError, match=r"layers\.1\.conv\.weight should be \[8, 8, 4\]"):
        train(load_config("continue_large", [*settings, "model.conv_feature_layers=[(8,10,10),(8,4,4)]"]))
    train(load_config("continue_large", [*settings, "model.conv_feature_layers=[(8,10,10),(8,3,3)]"]))
    assert newest_checkpoint(str(tmp_path / "run")).config.model.hop == 30


def test_a_model_without_a_quantizer_is_told_apart(corpus, tmp_path, caplog):
    weights = torch.load(LARGE_KIND)["model"]
    encoder = {f"module.{name}": x.bfloat16() for name, x in weights.items() if name.startswith("encoder")}
    torch.save(encoder | {"module.final_proj.weight": torch.ones(50, 32)}, tmp_path / "ctc.pt")
    settings = (
        f"init_from={tmp_path / 'ctc.pt'}",
        f"data.train={corpus}",
        f"run_dir={tmp_path / 'run'}",
        HEADS,
        *SHORT,
    )
    train(load_config("continue_large", settings))
    assert "quantizer" in caplog.text and "the targets are random at first" in caplog.text
    torch.save({name: x for name, x in weights.items() if "pos_encoder" not in name}, tmp_path / "conformer.pt")
    with pytest.raises(W2vError, match=r"not a plain wav2vec 2\.0: it has no .*pos_encoder"):
        load_model(tmp_path / "conformer.pt")


@pytest.fixture
def hub(tmp_path, corpus, monkeypatch):
    """Stands in for the Hub's client, with one model. It lists the revision and the name of each file that it gives."""
    train(run_config(corpus, tmp_path / "source", *LAYER_NORM, "train.max_updates=1"))
    convert_model(tmp_path / "source", tmp_path / "remote", "hf")
    (tmp_path / "remote/pytorch_model.bin").write_text("the same again")
    (cache := tmp_path / "0123abc").mkdir()
    fetched = []

    def download(name, revision, allow_patterns):
        assert name == "owner/model"
        for path in (path for pattern in allow_patterns for path in (tmp_path / "remote").glob(pattern)):
            fetched.append((revision, path.name))
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return fetched


def test_the_hubs_weights_are_fetched_last_and_of_the_configs_commit(hub, corpus, tmp_path, capsys):
    name = "owner/model@refs/pr/1"
    arguments = ("--config", "continue_large", "--init-from", name, f"data.train={corpus}", f"run_dir={tmp_path}/run")
    assert command(capsys, plan_command, *arguments, *SHORT)[0] == 0
    for slip in ("model.encoder_layers=3", "data.train=nowhere", "data.valid=nowhere", "train.batch_seconds=1.5"):
        assert command(capsys, train_command, *arguments, *SHORT, slip)[0] == 2
    assert set(hub) == {
        ("refs/pr/1", "config.json"),
        ("refs/pr/1", "preprocessor_config.json"),
        ("0123abc", "README.md"),
    }
    assert command(capsys, train_command, *arguments, *SHORT)[0] == 0
    assert [file for file in hub if not file[1].endswith((".json", ".md"))] == [("0123abc", "model.safetensors")]


@pytest.mark.parametrize("answers", [True, False])
def test_a_part_of_a_model_in_the_hubs_cache_is_not_taken_for_the_whole(answers, hub, tmp_path, monkeypatch):
    """Loading only the model with transformers leaves that, and the client falls back on it."""
    whole = shutil.copytree(tmp_path / "remote", tmp_path / "whole")
    (whole / "preprocessor_config.json").write_text('{"do_normalize": false, "sampling_rate": 8000}')
    (tmp_path / "remote/preprocessor_config.json").unlink()

    def download(name, file, revision):
        if not answers:
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        if not (whole / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        shutil.copy(whole / file, tmp_path / revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    if answers:
        assert load_model("owner/model").config.data.sample_rate == 8000
    else:
        with pytest.raises(W2vError, match=r"only part of owner/model: it has no preprocessor_config\.json"):
            load_model("owner/model")


def test_another_kind_of_model_on_the_hub_is_refused_by_its_config(hub, tmp_path):
    (tmp_path / "remote/config.json").write_text('{"model_type": "whisper"}')
    with pytest.raises(W2vError, match="model_type=whisper"):
        load_model("owner/model")
    for folder in ("remote", "0123abc"):
        (tmp_path / folder / "config.json").unlink()
    with pytest.raises(W2vError, match=r"has no config\.json"):
        load_model("owner/model")
    assert all(name.endswith((".json", ".md")) for _, name in hub)
