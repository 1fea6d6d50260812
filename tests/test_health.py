import math

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from tests.helpers import run_config, waveform
from w2v_xla import load_config, train
from w2v_xla.checkpoint.format import read_checkpoint
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.silence import silent_fraction
from w2v_xla.data.sources import open_corpus
from w2v_xla.errors import RunFailed
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.pretraining.health import batch_size_warning
from w2v_xla.report.page import render_report
from w2v_xla.training.monitoring.health import Health
from w2v_xla.training.run_folder import read_metrics

CHANCE = math.log(101)


def warnings_of(lines):
    """Each (loss, perplexity) covers 100 updates of Base."""
    config = load_config("tpu_base")
    health = Health(config.health, objective_of(config).alarms(), {})
    return [
        text
        for loss, codes in lines
        for text in health.check({"loss": loss, "contrastive_loss": loss, "code_perplexity": codes}, 100)
    ]


def start_from(monkeypatch, name, change):
    def changed(config):
        weights = initial_weights(config)
        return weights | {name: change(weights[name])}

    monkeypatch.setattr("w2v_xla.training.start.lazy_initial_weights", changed)


def test_a_healthy_start_raises_no_alarm():
    at_chance = [(CHANCE, 2 * codes) for codes in (45, 20, 7, 7, 7, 7, 7, 12, 30, 45)] * 3
    assert warnings_of(at_chance + [(CHANCE - 0.2 - step / 100, 14) for step in range(100)]) == []


def test_a_loss_flat_at_chance_is_reported_as_not_learning():
    (warning,) = warnings_of([(CHANCE - 0.01, 400)] * 50)
    assert warning.startswith("Not learning") and "4.615" in warning and "Try" in warning


def test_a_collapsed_run_is_reported_stopped_and_never_the_best(corpus, valid_corpus, tmp_path, monkeypatch):
    start_from(monkeypatch, "quantizer.projection.bias", lambda bias: 1e3 * (torch.arange(12) % 6 == 0))
    settings = (f"data.valid={valid_corpus}", "train.validate_every=2", "health.collapse_updates=4")
    with pytest.raises(RunFailed, match=r"Stopped at update 4.*Codebook collapse"):
        train(run_config(corpus, tmp_path, *settings))
    assert {line["accuracy"] for line in read_metrics(str(tmp_path))} == {1}
    assert read_checkpoint(str(tmp_path / "checkpoints/000000004")).progress.best_update is None
    assert train(run_config(corpus, tmp_path, *settings, "health.stop=false", "train.max_updates=10")).finished


def test_skipped_updates_are_counted_and_many_in_a_row_stop_the_run(corpus, tmp_path, monkeypatch):
    start_from(monkeypatch, "encoder.mask_embedding", lambda weight: weight * math.inf)
    with pytest.raises(RunFailed, match="5 updates in a row had an infinite or NaN gradient"):
        train(run_config(corpus, tmp_path, "health.max_skipped_in_a_row=5", "checkpoint.every_updates=3"))
    assert [(line["skipped_updates"], line["loss"]) for line in read_metrics(str(tmp_path))] == [(2, None), (4, None)]
    assert saved_updates(str(tmp_path)) == [3]
    saved = safetensors.torch.load_file(tmp_path / "checkpoints/000000003/optimizer.safetensors")
    assert not any(tensor.any() for tensor in saved.values())


def test_a_few_clips_with_the_papers_learning_rate_get_a_warning():
    assert "1.6 hours" in batch_size_warning(load_config("tpu_base", ["train.batch_seconds=87.5"]))
    assert not any(batch_size_warning(load_config(preset)) for preset in ("tiny", "tpu_base", "tpu_large"))


def recordings(folder, speech_share):
    """Speech, then equal parts of digital silence, hum and music."""
    rng, length = np.random.default_rng(0), 480_000
    part = int(length * (1 - speech_share) / 3)
    for clip in range(4):
        notes = np.repeat(rng.uniform(0.05, 0.5, part // 3000 + 1), 3000)[:part]
        hum = np.convolve(rng.standard_normal(part + 19), np.ones(20) / 500, "valid") if part else []
        parts = [waveform(length - 3 * part, clip), np.zeros(part), hum, 0.2 * np.sin(notes.cumsum())]
        soundfile.write(folder / f"{clip}.wav", np.concatenate(parts), 16_000)
    return folder


@pytest.mark.parametrize(("speech_share", "warns"), [(0.38, True), (1, False)])
def test_a_corpus_with_much_silence_gets_a_warning(speech_share, warns, tmp_path, caplog):
    train(run_config(recordings(tmp_path, speech_share), tmp_path / "run", "train.max_updates=1"))
    for text in (caplog.text, render_report(str(tmp_path / "run"))):
        assert ("is silence or steady noise" in text) == warns


def test_real_speech_does_not_pass_for_silence(speech):
    config = load_config("tiny")
    for split in ("train", "valid"):
        corpus = Mixture([open_corpus(str(speech / split), split, config.data)])
        assert silent_fraction(corpus, make_buckets(corpus, config, 2), config) < 0.05


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("silent", [slice(None), slice(8_000, 24_000)], ids=["all of it", "its middle"])
def test_digital_silence_makes_no_spike_in_the_gradient(silent, normalize, tmp_path):
    settings = ["device=cpu", "train.max_updates=1", "train.batch_seconds=8", f"data.normalize={normalize}"]
    norms = []
    for name in ("sound", "silent"):
        for clip in range(4):
            samples = waveform(32_000, clip)
            samples[silent] *= name == "sound" or clip > 0
            soundfile.write(tmp_path / f"{clip}.wav", samples, 16_000)
        train(load_config("tiny", [*settings, f"data.train={tmp_path}", f"run_dir={tmp_path}/.{name}"]))
        norms.append(read_metrics(f"{tmp_path}/.{name}")[0]["grad_norm"])
    assert norms[1] < 3 * norms[0]
