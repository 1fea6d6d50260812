"""Weights in from fairseq and transformers, and out again."""

import argparse
import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import (
    LAYER_NORM,
    MICRO,
    ROOT,
    loaded,
    micro,
    relative_error,
    run_config,
    saved_state,
    waveform,
    weights_of,
)
from tests.reference.load import FOLDER, Recording
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.cli import convert as convert_command
from w2v_xla.convert import inert_pickle
from w2v_xla.training.run_folder import read_metrics

SHAPES = {
    "group_norm": (),
    "layer_norm": (*LAYER_NORM, "data.normalize=true"),
    "equal_widths": ("model.encoder_embed_dim=12",),
}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, overrides in SHAPES.items():
        train(run_config(corpus, folder / name, "optimizer.lr=0.05", "model.encoder_layers=2", *overrides))
    return folder


@pytest.fixture
def exported(trained_run, tmp_path):
    convert_model(trained_run, tmp_path / "hf", "hf")
    return tmp_path / "hf"


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_loads_an_export_whole_gives_our_features_and_fine_tunes_it(runs, shape, tmp_path):
    import transformers

    assert convert_command.main([str(runs / shape), str(tmp_path / "hf"), "--to", "hf"]) == 0
    theirs, info = transformers.Wav2Vec2ForPreTraining.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(info.values())
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(tmp_path / "hf")
    # transformers normalises with an epsilon of 1e-7 and fairseq with 1e-5. On a loud waveform neither counts.
    loud = 100 * waveform(3000)
    inputs = extractor(loud, sampling_rate=16_000, return_tensors="pt").input_values
    expected = theirs.eval().wav2vec2(inputs).last_hidden_state[0].detach()
    assert relative_error(load_model(runs / shape).features(loud), expected) < 1e-5
    assert_same_weights(weights_of(tmp_path / "hf"), weights_of(runs / shape))

    recogniser = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "hf", vocab_size=5, layerdrop=0.0).train()
    recogniser(inputs, labels=torch.tensor([[1, 2, 3]])).loss.backward()
    assert recogniser.wav2vec2.encoder.layers[0].attention.q_proj.weight.grad.norm() > 0


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_fairseq_loads_an_export_for_features_and_for_fine_tuning(runs, shape, fairseq_python, tmp_path):
    convert_model(runs / shape, tmp_path / "model.pt", "fairseq")
    np.save(tmp_path / "waveform.npy", waveform(3000))
    subprocess.run([fairseq_python, ROOT / "tests/reference/use_export.py", tmp_path], check=True)
    assert relative_error(load_model(runs / shape).features(waveform(3000)), np.load(tmp_path / "features.npy")) < 1e-5


def test_a_model_of_transformers_with_equal_widths_keeps_its_projection(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    convs = {"conv_dim": [8, 16], "conv_kernel": [10, 4], "conv_stride": [5, 4], "num_conv_pos_embedding_groups": 2}
    theirs = transformers.Wav2Vec2ForPreTraining(transformers.Wav2Vec2Config(**sizes, **convs)).eval()
    theirs.save_pretrained(tmp_path / "hf")
    expected = theirs.wav2vec2(torch.from_numpy(waveform(2000))[None]).last_hidden_state[0].detach()
    assert relative_error(load_model(tmp_path / "hf").features(waveform(2000)), expected) < 1e-5
    with pytest.raises(W2vError, match=r"fairseq cannot express model\.project_equal_widths"):
        convert_model(tmp_path / "hf", tmp_path / "model.pt", "fairseq")


@pytest.mark.parametrize("to", ["hf", "fairseq"])
def test_ema_exports_the_averaged_weights_and_nothing_is_overwritten(trained_run, tmp_path, to):
    convert_model(trained_run, tmp_path / "out", to, ema=True)
    state = saved_state(trained_run)
    assert_same_weights(weights_of(tmp_path / "out"), state.ema)
    assert not torch.equal(state.ema["encoder.mask_embedding"], state.model["encoder.mask_embedding"])
    with pytest.raises(W2vError, match="already exists"):
        convert_model(trained_run, tmp_path / "out", to)


@pytest.mark.parametrize("option", ["quantize_targets=false", "quantize_input=true", "target_glu=true"])
def test_what_transformers_cannot_express_is_refused_by_name(corpus, tmp_path, option):
    train(run_config(corpus, tmp_path / "run", f"model.{option}", "train.max_updates=1"))
    with pytest.raises(W2vError, match=f"cannot express model.{option}"):
        convert_model(tmp_path / "run", tmp_path / "hf", "hf")
    assert not (tmp_path / "hf").exists()
    convert_model(tmp_path / "run", tmp_path / "model.pt", "fairseq")
    assert_same_weights(weights_of(tmp_path / "model.pt"), weights_of(tmp_path / "run"))


def test_both_spellings_of_weight_norm_load(exported, trained_run):
    weights = safetensors.torch.load_file(exported / "model.safetensors")
    for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
        weights = {name.replace(old, f"parametrizations.weight.{new}"): tensor for name, tensor in weights.items()}
    torch.save(weights, exported / "pytorch_model.bin")
    (exported / "model.safetensors").unlink()
    assert_same_weights(weights_of(exported), weights_of(trained_run))


def fairseq_parts():
    saved = inert_pickle.load(str(FOLDER / "trained.pt"))
    return inert_pickle.plain(saved["cfg"]), loaded(saved["model"])


class CreatesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_old_args_with_forgotten_keys_load_and_pickled_code_does_not_run(tmp_path, zipped):
    cfg, weights = fairseq_parts()
    args = argparse.Namespace(**cfg["task"] | cfg["criterion"] | cfg["model"] | {"_name": None, "arch": "wav2vec2"})
    args.latent_temp, args.long_forgotten, args.hook = "(2,0.5,0.9)", 3, CreatesAFile(tmp_path / "ran")
    torch.save({"args": args, "model": weights}, tmp_path / "old.pt", _use_new_zipfile_serialization=zipped)
    assert_same_weights(weights_of(tmp_path / "old.pt"), Recording("group_norm").tensors("final"))
    assert not (tmp_path / "ran").exists()


def test_a_fine_tuned_checkpoint_gives_its_encoder_and_the_new_parts_are_listed(corpus, tmp_path, caplog):
    from omegaconf import OmegaConf

    cfg, weights = fairseq_parts()
    encoder = {
        f"w2v_encoder.w2v_model.{k}": v for k, v in weights.items() if not k.startswith(("quant", "pro", "final"))
    }
    origin = OmegaConf.create({section: cfg[section] for section in ("model", "task", "criterion")})
    tuned = {"cfg": {"model": {"_name": "wav2vec_ctc", "w2v_args": origin}}, "model": encoder}
    torch.save(tuned, tmp_path / "tuned.pt")
    expected = load_model(FOLDER / "trained.pt").features(waveform(2000))
    np.testing.assert_array_equal(load_model(tmp_path / "tuned.pt").features(waveform(2000)), expected)
    train(run_config(corpus, tmp_path / "run", f"init_from={tmp_path / 'tuned.pt'}", "model.encoder_layers=2"))
    assert "has no prediction_projection, quantizer, target_projection" in caplog.text


def test_init_from_brings_weights_architecture_and_normalisation_but_starts_at_update_0(runs, corpus, tmp_path, caplog):
    convert_model(runs / "layer_norm", tmp_path / "start.pt", "fairseq")
    settings = [
        "device=cpu",
        f"data.train={corpus}",
        f"run_dir={tmp_path / 'run'}",
        f"init_from={tmp_path / 'start.pt'}",
    ]
    settings += ["data.min_samples=1000", "train.batch_seconds=1", "train.device_batch_seconds=1"]
    settings += ["model.latent_temp=[0.7, 0.5, 0.9]"]
    train(load_config("tpu_base", [*settings, "train.max_updates=1"]))
    saved, (line,) = newest_checkpoint(str(tmp_path / "run")), read_metrics(str(tmp_path / "run"))
    assert_same_weights(loaded(saved.state.model), weights_of(runs / "layer_norm"))  # The first rate is 0.
    assert saved.config.data.normalize and loaded(saved.state.optimizer)["steps"] == 1
    assert line["temperature"] == 0.7 and "temperature starts at 0.7" in caplog.text
    (tmp_path / "start.pt").unlink()
    assert train(load_config("tpu_base", [*settings, "train.max_updates=2"])).update == 2


@pytest.mark.parametrize("stated", ["model.encoder_layers=12", "data.normalize=true"])
def test_a_config_that_contradicts_init_from_names_the_key(trained_run, corpus, tmp_path, stated):
    with pytest.raises(W2vError, match=f"{stated.partition('=')[0]} is .* in the config but"):
        train(micro(f"data.train={corpus}", f"run_dir={tmp_path}", f"init_from={trained_run}", stated))


def test_what_is_not_a_usable_model_gets_a_message(exported, tmp_path):
    (tmp_path / "cut.pt").write_bytes((FOLDER / "trained.pt").read_bytes()[:5000])
    cases = {MICRO: "not a PyTorch checkpoint", tmp_path / "cut.pt": "damaged", tmp_path: "holds no checkpoint"}
    cases |= {exported / name: f"only a part of a model.*Give its folder, {exported}" for name in os.listdir(exported)}
    for path, message in (cases | {tmp_path / "none.pt": "There is no"}).items():
        with pytest.raises(W2vError, match=message):
            load_model(path)
    config = json.loads((exported / "config.json").read_text())
    for change, message in (({"model_type": "sew"}, "model_type=sew.*HuBERT"), ({"hidden_size": 32}, "should be")):
        (exported / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(W2vError, match=message):
            load_model(exported)
