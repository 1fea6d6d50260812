"""data2vec's step: its numbers against fairseq's, its masks, its padding and its cost."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.data2vec import NO_NOISE, learner_as_recorded, step_errors
from tests.helpers import (
    DEVICES,
    LAYER_NORM,
    NORM_MODES,
    ROOT,
    assert_tensors_agree,
    collate,
    loaded,
    make_learner,
    micro,
    relative_error,
    snapshot,
    totals_and_gradients,
)
from w2v_xla import W2vError
from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.checkpoint.models import initial_weights, lazy_initial_weights
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.data2vec.collater import draw_seen
from w2v_xla.training.costs import step_flops

AS_RECORDED = (
    *(*NO_NOISE, "model.extractor_mode=layer_norm", "model.feature_grad_mult=1"),
    *("model.encoder_layers=3", "data2vec.teacher_decay=[0.5,0.9]", "data2vec.teacher_decay_updates=4"),
)


@pytest.fixture(scope="module")
def recorded():
    return torch.load(ROOT / "tests/reference/data2vec.pt", weights_only=True)


def data2vec(*overrides):
    return micro("objective=data2vec", "data2vec.masks=3", "masking.mask_prob=0.5", *overrides)


@DEVICES
def test_loss_and_gradients_match_fairseq(recorded, device):
    errors = step_errors(recorded, data2vec(*AS_RECORDED), device)
    assert errors["masked_frames"] == recorded["masked_frames"]
    assert errors["loss_error"] < 1e-4 and errors["gradient_error"] < 1e-4


@DEVICES
def test_the_teacher_follows_as_fairseqs_does(recorded, device):
    learner = learner_as_recorded(recorded, data2vec(*AS_RECORDED, "optimizer.lr=0"), device)
    learner.update(learner.schedule(0))
    teacher = {name: weight for name, weight in snapshot(learner).model.items() if name.startswith("teacher.")}
    assert_tensors_agree(teacher, recorded["next_teacher"], 1e-6)


@NORM_MODES
def test_padding_and_empty_rows_are_invisible(mode):
    config = data2vec(*mode, "model.encoder_layers=2", "model.encoder_layerdrop=0", "masking.mask_channel_prob=0.2")
    totals, gradients = totals_and_gradients(make_learner(config), collate(config, [2500]))
    padded = collate(config, [2500, 0], 4000)
    padded.waveforms[0, 2500:] = padded.waveforms[1] = torch.nan
    padded_totals, padded_gradients = totals_and_gradients(make_learner(config), padded)
    torch.testing.assert_close(padded_totals, totals, rtol=1e-5, atol=0)
    assert_tensors_agree(padded_gradients, gradients, 1e-4)


def test_the_student_knows_nothing_of_masked_frames_and_the_teacher_sees_them():
    config = data2vec(*LAYER_NORM, "data2vec.masks=1")
    model, batch = make_learner(config).model.eval(), collate(config, [4000])
    before = model(batch)
    model.encoder.front_end.feature_encoder.register_forward_hook(
        lambda _, __, result: (torch.where(before.masked[:, 0, :, None], -result[0], result[0]), result[1])
    )
    after = model(batch)
    assert torch.equal(after.predictions, before.predictions) and relative_error(after.targets, before.targets) > 0.1


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_each_copy_has_its_own_mask_of_the_share_that_is_asked_for(share):
    config = data2vec(f"masking.mask_prob={share}")
    lengths = [4000, *np.random.default_rng(0).integers(config.model.shortest_clip, 4000, 20)]
    batch = collate(config, lengths)
    assert batch.seen_frames.shape == objective_of(config).collater().empty(21, 4000).seen_frames.shape
    for length, copies in zip(lengths, batch.seen_frames):
        frames = config.model.frames(length)
        for seen in (copy[copy != EMPTY_SLOT].tolist() for copy in copies):
            assert seen == sorted(set(seen)) and 0 < len(seen) < frames and seen[-1] < frames
            assert abs(len(seen) - (1 - share) * frames) <= 1
    assert share != 0.5 or len(batch.seen_frames[0].unique(dim=0)) == 3


def test_masks_are_spans_that_fall_as_often_on_the_ends_as_on_the_middle():
    rng, masked = np.random.default_rng(0), np.ones((2000, 100), bool)
    for row in masked:
        row[draw_seen(100, 50, 5, rng)] = False
    assert np.abs(masked.mean(0) - 0.5).max() < 0.05
    for row in masked[:100]:
        edges = np.flatnonzero(np.diff(np.r_[False, [True] * 5, row, [True] * 5, False]))
        assert (edges[1::2] - edges[::2] < 5).sum() <= 1  # The last one is cut short.


def test_masked_frames_cost_no_layer_and_the_teacher_and_front_end_run_once():
    def of_a_layer(*settings):
        one, two = (data2vec(*settings, f"model.encoder_layers={layers}") for layers in (1, 2))
        return step_flops(two, 2, 4000, False) - step_flops(one, 2, 4000, False)

    config = data2vec("data2vec.masks=4")
    model, shapes = make_learner(config).model, {}
    parts = {"front end": model.encoder.front_end, "teacher": model.teacher.layers[0]}
    for name, part in (parts | {"student": model.encoder.stack.layers[0]}).items():
        part.register_forward_pre_hook(lambda _, x, name=name: shapes.setdefault(name, []).append(x[0].shape[:2]))
    model.eval()(collate(config, [4000, 4000]))
    assert shapes == {"front end": [(2, 4000)], "teacher": [(2, 49)], "student": [(8, 24)]}
    assert of_a_layer("masking.mask_prob=0.75") < 0.6 * of_a_layer("masking.mask_prob=0.5")


def test_a_skipped_update_leaves_the_teacher():
    learner = make_learner(config := data2vec("data2vec.teacher_decay=[0.5,0.5]"))
    batch = collate(config, [3000, 2000])
    for scale in (1, torch.nan):
        before = snapshot(learner).model
        learner.accumulate(dataclasses.replace(batch, waveforms=scale * batch.waveforms), learner.schedule(3))
        learner.update(learner.schedule(3))
        changed = [name for name, x in snapshot(learner).model.items() if not torch.equal(before[name], x)]
        assert "teacher.norm.weight" in changed if scale == 1 else not changed


def test_the_teacher_starts_as_the_student_also_when_weights_are_made_late():
    weights = initial_weights(config := data2vec("model.encoder_layers=2"))
    torch.testing.assert_close(loaded(lazy_initial_weights(config)), weights, rtol=0, atol=0)
    stack = {name: weight for name, weight in weights.items() if name.startswith("encoder.stack.")}
    assert all(torch.equal(weight, weights[name.replace("encoder.stack", "teacher")]) for name, weight in stack.items())


@pytest.mark.parametrize(
    "setting",
    [
        *("masking.mask_selection=poisson", "masking.no_mask_overlap=true", "masking.mask_prob=0"),
        *("masking.mask_prob=1", "data2vec.decoder_dim=7", "data2vec.masks=0", "data2vec.masks=1000"),
        *("data2vec.teacher_decay=[0.9]", "data2vec.teacher_decay=[0.9,2]", "data2vec.target_layers=0"),
    ],
)
def test_a_setting_that_it_cannot_follow_is_refused_by_name(setting):
    with pytest.raises(W2vError, match=setting.partition("=")[0]):
        objective_of(data2vec(setting))
