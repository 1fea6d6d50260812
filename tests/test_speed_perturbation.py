"""Clips that are played faster or slower in training."""

import numpy as np
import pytest

from tests.helpers import CTC, assert_same_run, run_config, train_until
from w2v_xla import load_config, train
from w2v_xla.data.transforms import augment
from w2v_xla.training.run_folder import read_metrics

PERTURBED = "data.speed_perturbation=0.1"
TONE = np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000).astype(np.float32)


def draws(preset, room):
    """Returns each result's speed, as its pitch tells it, and its length."""
    config = load_config(preset, [PERTURBED])
    played = [augment(TONE, room, np.random.default_rng(seed), config) for seed in range(60)]
    return np.array([np.abs(np.fft.rfft(x, 160_000)).argmax() / 10_000 for x in played]), np.array([*map(len, played)])


@pytest.mark.parametrize("room", [16_000, 16_500, 20_000])
def test_a_transcribed_clip_is_whole_and_fits_its_bucket(room):
    speeds, lengths = draws("ctc_tiny", room)
    assert lengths.max() <= room and speeds * lengths == pytest.approx(len(TONE), abs=3)
    assert (speeds.min(), speeds.max()) == pytest.approx((max(0.9, len(TONE) / room), 1.1), abs=0.01)


def test_a_crop_without_text_is_slowed_as_much_and_cut():
    speeds, lengths = draws("tiny", len(TONE))
    assert speeds.min() == pytest.approx(0.9, abs=0.01) and lengths.max() == len(TONE)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_validates_on_the_clips_as_they_are(transcribed, tmp_path):
    settings = (*CTC, "optimizer.lr=0")
    train(run_config(transcribed, tmp_path / "plain", *settings))
    train(run_config(transcribed, tmp_path / "unbroken", *settings, PERTURBED))
    train_until(3, resumed := run_config(transcribed, tmp_path / "resumed", *settings, PERTURBED))
    train(resumed)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    lines = list(zip(read_metrics(str(tmp_path / "plain")), read_metrics(str(tmp_path / "unbroken")), strict=True))
    assert {(plain["split"], plain["loss"] == ours["loss"]) for plain, ours in lines} == {
        ("train", False),
        ("valid", True),
    }
