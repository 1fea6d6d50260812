import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import (
    CTC,
    DEVICES,
    collate,
    make_learner,
    micro,
    needs_xla,
    relative_error,
    snapshot,
    totals_and_gradients,
    waveform,
)
from w2v_xla import load_config
from w2v_xla.backends import Backend, adam
from w2v_xla.checkpoint.contents import Checkpoint, Progress, State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.config import Config
from w2v_xla.data.collater import Row
from w2v_xla.data.layout import Layout
from w2v_xla.training.optimizer import Adam, learning_rate
from w2v_xla.training.start import starting_point


def update(learner, batch, updates_done=2):
    schedule = learner.schedule(updates_done)
    learner.accumulate(learner.backend.put_batch(batch), schedule)
    return dict(zip(learner.record_fields, learner.backend.fetch([learner.update(schedule)])[0].tolist()))


def test_epsilon_comes_before_the_bias_correction():
    weight = torch.zeros(1)
    adam = Adam({"weight": weight}, Config(), Backend(torch.device("cpu")), {})
    adam.step({"weight": torch.full((1,), 1e-6)}, torch.tensor(1.0), torch.tensor(1.0))
    assert weight.item() == pytest.approx(-0.124, abs=5e-4)  # torch.optim.AdamW gives -0.5.


def test_warm_up_and_decay():
    config = micro("optimizer.lr=1", "optimizer.warmup_updates=10", "train.max_updates=110", "optimizer.power=2")
    assert [learning_rate(config, done) for done in (0, 5, 10, 60, 110, 200)] == [0, 0.5, 1, 0.25, 0, 0]


@DEVICES
def test_a_non_finite_update_changes_nothing_and_the_next_one_works(device):
    config = micro("optimizer.ema_decay=0.9", "optimizer.clip_norm=1")
    learner, batch = make_learner(config, device), collate(config, [4000])
    assert update(learner, batch)["applied"]
    before = snapshot(learner)
    assert not update(learner, dataclasses.replace(batch, waveforms=batch.waveforms * math.nan))["applied"]
    torch.testing.assert_close(vars(snapshot(learner)), vars(before), rtol=0, atol=0)
    record = update(learner, batch)
    assert record["applied"] and math.isfinite(record["loss"])
    assert not torch.equal(snapshot(learner).model["encoder.mask_embedding"], before.model["encoder.mask_embedding"])


def test_the_moving_average_follows_the_weights():
    config = micro("optimizer.ema_decay=0.75", "optimizer.lr=0.1")
    learner = make_learner(config)
    before = snapshot(learner).model
    update(learner, collate(config, [4000]))
    after = snapshot(learner)
    torch.testing.assert_close(after.ema, {name: 0.75 * before[name] + 0.25 * after.model[name] for name in before})


def test_fp16_scales_the_loss_and_backs_off_on_overflow():
    config = micro("train.precision=fp16")
    learner, batch = make_learner(config), collate(config, [4000])
    learner.optimizer.loss_scale.fill_(2.0**24)
    records = [update(learner, batch, 0) for _ in range(24)]
    skipped = sum(not record["applied"] for record in records)
    assert 0 < skipped < 24 and learner.optimizer.loss_scale == 2.0 ** (24 - skipped)
    assert records[-1]["grad_norm"] == pytest.approx(update(make_learner(micro()), batch, 0)["grad_norm"], rel=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=needs_xla)])
def test_bf16_keeps_fp32_weights_and_stays_near_fp32(device):
    # Continuous targets: a code that flips on a rounding error would move the gradient by a step.
    options = ("model.quantize_targets=false", "model.encoder_layerdrop=0")
    batch = collate(micro(*options), [4000, 2500])
    totals, gradients = totals_and_gradients(make_learner(micro(*options)), batch)
    rounded_totals, rounded = totals_and_gradients(make_learner(micro(*options, "train.precision=bf16"), device), batch)
    assert {gradient.dtype for gradient in rounded.values()} == {torch.float32}
    assert rounded_totals[0].item() == pytest.approx(totals[0].item(), rel=0.01)
    flat = [torch.cat([gradient.flatten() for gradient in each.values()]) for each in (rounded, gradients)]
    assert 1e-4 < relative_error(*flat) < 0.05


@pytest.mark.parametrize("settings", [(), ("optimizer.weight_decay=0", "optimizer.clip_norm=0.1", *CTC)])
def test_the_fused_form_equals_the_plain_one(settings):
    config, results = micro("optimizer.lr=0.1", *settings), []
    for form in (adam.fused, adam.in_passes):
        torch.manual_seed(0)
        backend, weights = Backend(torch.device("cpu")), {"early": torch.randn(40, 3), "late": torch.randn(5)}
        backend.adam = form
        optimizer = Adam(weights, config, backend, {}, ["early"] * bool(settings))
        for step in range(6):
            gradients = {name: torch.randn_like(weights[name]) * 10.0**-step for name in optimizer.trained(step < 2)}
            optimizer.step(gradients, torch.tensor(3.0), torch.tensor(0.02 * step))
        results.append(weights | optimizer.state)
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-9)


def test_weights_that_came_in_another_order_in_memory_train_the_same():
    config = micro()
    weights = initial_weights(config)
    turned = {name: weight.mT.contiguous().mT if weight.dim() > 1 else weight for name, weight in weights.items()}
    learners = [make_learner(config, weights=each) for each in (weights, turned)]
    for learner in learners:
        update(learner, collate(config, [4000]))
    torch.testing.assert_close(*(snapshot(learner).model for learner in learners), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_work_is_done_for_frozen_weights(frozen):
    """It gets no gradient, and no operation of the update takes or gives a tensor of its shape."""
    config = micro(*CTC, "model.feature_grad_mult=0", "optimizer.ema_decay=0.5", "ctc.alphabet=[a,b,' ']")
    learner, shapes = make_learner(config), set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes.update(x.shape for x in tree_leaves([args, result]) if isinstance(x, torch.Tensor))
            return result

    learner.freeze(frozen)
    batch = learner.objective.collater()([Row(waveform(4000), np.random.default_rng(0), "ab")], 4000)
    learner.accumulate(batch, learner.schedule(1))
    graded = {name for name, weight in learner.state.items() if weight.grad is not None}
    with Shapes():
        learner.update(learner.schedule(1))
    names = ("encoder.front_end.feature_encoder.convs.1.weight", "encoder.stack.layers.0.expand.weight", "head.weight")
    assert [learner.state[name].shape in shapes for name in names] == [False, not frozen, True]
    assert [name in graded for name in names] == [False, not frozen, True]


@pytest.mark.parametrize(("preset", "expected_bias"), [("data2vec_base", 0.99), ("data2vec_large", 1.0)])
def test_only_data2vec_large_exempts_vectors_from_weight_decay(preset, expected_bias):
    parameters = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    adam = Adam(parameters, load_config(preset), Backend(torch.device("cpu")), {})
    adam.step({name: torch.zeros_like(x) for name, x in parameters.items()}, torch.tensor(1.0), torch.tensor(1.0))
    assert [x.mean().item() for x in parameters.values()] == pytest.approx([0.99, expected_bias])
    assert adam.state["steps"].item() == 1


@pytest.mark.parametrize(("release", "expected"), [(3, True), (4, False)])
def test_stored_data2vec_run_keeps_its_weight_decay(release, expected):
    stored = load_config("data2vec_large", ["optimizer.decay_biases_and_norms=true"])
    checkpoint = Checkpoint("", stored, Progress(release=release), State({}))
    config, _ = starting_point(load_config("data2vec_large"), checkpoint, Layout())
    assert config.optimizer.decay_biases_and_norms is expected
