"""With fairseq's weights, masks, negatives and noise, we compute what fairseq's trainer computed."""

import subprocess

import pytest

from tests.helpers import DEVICES, ROOT, assert_tensors_agree, make_learner, relative_error, snapshot
from tests.reference.load import FOLDER, Recording
from w2v_xla import load_model
from w2v_xla.model.noise import Noise
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.pretraining.loss import Totals
from w2v_xla.training.step import Scorer

TOLERANCE = 1e-4
TRAINED = ["group_norm", "layer_norm"]
OPTIONS = sorted({path.stem for path in FOLDER.glob("*.npz")} - set(TRAINED))


def accumulate(learner, recording, index, schedule, monkeypatch):
    noises = recording.gumbel_noises(index)
    monkeypatch.setattr(Noise, "gumbel", lambda *_: learner.backend.put(next(noises)))
    learner.accumulate(learner.backend.put_batch(recording.batch(index)), schedule)


def assert_losses_agree(totals, logged, config):
    ours, frames = Totals(*totals.tolist()), logged["sample_size"]
    assert (ours.masked_frames, ours.accuracy) == (frames, logged["correct"])
    terms = [ours.contrastive_loss, config.loss.feature_penalty_weight * ours.feature_penalty]
    if config.model.quantize_targets:
        terms.insert(1, config.loss.diversity_weight * ours.diversity_loss)
        for name in ("code_perplexity", "prob_perplexity"):
            assert getattr(ours, name) / frames == pytest.approx(logged[name], rel=TOLERANCE)
    assert terms == pytest.approx([logged[f"loss_{index}"] for index in range(len(terms))], rel=TOLERANCE)
    assert ours.loss == pytest.approx(logged["loss"], rel=TOLERANCE)


def check_first_batch(learner, recording, monkeypatch):
    accumulate(learner, recording, 0, learner.schedule(0), monkeypatch)
    totals, *gradients = learner.backend.fetch([learner.totals, *learner.gradients.values()])
    assert_losses_agree(totals, recording.logged(0), recording.config)
    assert_tensors_agree(dict(zip(learner.state, gradients)), recording.tensors("gradient"), TOLERANCE)


def check_training(recording, device, monkeypatch):
    initial, final = recording.tensors("initial"), recording.tensors("final")
    learner = make_learner(recording.config, device, initial)
    check_first_batch(learner, recording, monkeypatch)
    for index in range(1, 20):
        schedule = learner.schedule(index // 2)
        accumulate(learner, recording, index, schedule, monkeypatch)
        if index % 2:
            learner.update(schedule)
    assert_tensors_agree(snapshot(learner).model, final, TOLERANCE)
    assert relative_error(initial["encoder.mask_embedding"], final["encoder.mask_embedding"]) > 100 * TOLERANCE


@DEVICES
@pytest.mark.parametrize("case", TRAINED)
def test_losses_gradients_and_weights_after_ten_updates(case, device, monkeypatch):
    check_training(Recording(case), device, monkeypatch)


@DEVICES
@pytest.mark.parametrize("case", OPTIONS)
def test_each_option_has_fairseqs_losses_and_gradients(case, device, monkeypatch):
    recording = Recording(case)
    check_first_batch(make_learner(recording.config, device, recording.tensors("initial")), recording, monkeypatch)


def test_a_checkpoint_that_fairseq_trained_gives_its_validation_loss():
    recording, model = Recording("group_norm"), load_model(FOLDER / "trained.pt")
    (totals,) = Scorer(model.module, objective_of(model.config), model._backend).score(recording.batch(20))
    assert_losses_agree(totals, recording.logged(20), model.config)


@pytest.mark.slow
def test_a_fresh_recording_agrees_too(fairseq_python, tmp_path, monkeypatch):
    subprocess.run([fairseq_python, "-m", "tests.reference.record", tmp_path], cwd=ROOT, check=True)
    assert {path.stem for path in tmp_path.glob("*.npz")} == {*TRAINED, *OPTIONS}
    for case in TRAINED:
        check_training(Recording(case, tmp_path), "cpu", monkeypatch)


@pytest.fixture(scope="module")
def base(fairseq_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    subprocess.run([fairseq_python, "-m", "tests.reference.record", folder, "base"], cwd=ROOT, check=True)
    recording = Recording("base", folder)
    (folder / "base.npz").unlink()
    return recording


@pytest.mark.slow
def test_base_at_its_full_size_has_fairseqs_losses_and_gradients(base, monkeypatch):
    learner = make_learner(base.config, "cpu", base.tensors("initial"))
    assert sum(weight.numel() for weight in learner.state.values()) == 95_044_608
    check_first_batch(learner, base, monkeypatch)
