"""What must hold of the loss, whatever the batch."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import (
    NO_DROPOUT,
    NORM_MODES,
    assert_tensors_agree,
    collate,
    make_learner,
    micro,
    needs_xla,
    relative_error,
    totals_and_gradients,
)
from w2v_xla import index_put, load_config
from w2v_xla.backends import Backend
from w2v_xla.batch import EMPTY_SLOT, concatenate
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights, meta_weights
from w2v_xla.data.collater import Row
from w2v_xla.model.noise import Noise, attention_words, dropout, kept
from w2v_xla.objectives.pretraining.collater import PretrainingCollater, count_draws
from w2v_xla.objectives.pretraining.loss import Totals, info_nce
from w2v_xla.training.step import Learner


@NORM_MODES
def test_padding_changes_neither_features_nor_loss_nor_gradients(mode):
    config = micro(*mode)
    alone, padded = collate(config, [2000]), collate(config, [2000], samples=4000)
    totals, gradients = totals_and_gradients(make_learner(config), alone)
    padded_totals, padded_gradients = totals_and_gradients(make_learner(config), padded)
    torch.testing.assert_close(padded_totals, totals, rtol=1e-5, atol=0)
    assert_tensors_agree(padded_gradients, gradients, 1e-4)
    model = make_learner(config).model
    states = (model.encoder.hidden_states(batch.waveforms, batch.lengths) for batch in (alone, padded))
    for state, padded_state in zip(*states, strict=True):
        assert relative_error(padded_state[:, : state.shape[1]].detach(), state.detach()) < 1e-5


@NORM_MODES
@pytest.mark.parametrize("filling", [3.0, math.nan, math.inf])
def test_what_the_padding_holds_is_never_seen(mode, filling):
    config = micro(*mode)
    batch = collate(config, [1500, 4000])
    expected = totals_and_gradients(make_learner(config), batch)
    batch.waveforms[0, 1500:] = filling * torch.randn(2500)
    torch.testing.assert_close(totals_and_gradients(make_learner(config), batch), expected, rtol=0, atol=0)


def test_short_and_long_clips_are_masked_alike():
    config = load_config("tpu_base")
    collater, shares, spans = PretrainingCollater(config), [], []
    for seed in range(150):
        rngs = [np.random.default_rng((seed, row)) for row in range(2)]
        batch = collater(list(map(Row, [np.zeros(32_000), np.zeros(240_000)], rngs)), 240_000)
        counts = (batch.masked_frames != EMPTY_SLOT).sum(1).numpy()
        shares.append(counts / [config.model.frames(32_000), config.model.frames(240_000)])
        spans.append(counts[1] / (1 + np.count_nonzero(np.diff(batch.masked_frames[1, : counts[1]]) > 1)))
    assert np.mean(shares, axis=0) == pytest.approx([0.49, 0.49], abs=0.02)
    assert np.mean(spans) == pytest.approx(14.7, abs=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_every_negative_is_another_masked_frame_of_the_same_clip(seed):
    config = micro()
    lengths = np.random.default_rng(seed).integers(0, 4000, 4).tolist()
    batch = collate(config, lengths, 4000, seed)
    for length, frames, counts in zip(lengths, batch.masked_frames, batch.negative_counts):
        filled = frames != EMPTY_SLOT
        assert frames.max() < config.model.frames(length)
        assert torch.equal(counts.sum(1), filled * config.model.num_negatives)
        assert not counts[:, ~filled].any() and not counts.diagonal().any()


@pytest.mark.parametrize("option", ["model.cross_sample_negatives=4", "model.negatives_from_everywhere=true"])
def test_wider_pools_of_negatives_hold_neither_padding_nor_the_positive(option):
    config, lengths = micro(option, "model.num_negatives=200"), [1500, 0, 4000]
    batch = collate(config, lengths)
    filled = batch.masked_frames != EMPTY_SLOT
    assert torch.equal(batch.negative_counts.sum(2), filled * config.model.distractors)
    for row, slot in filled.nonzero().tolist():
        counts = batch.negative_counts[row, slot]
        if config.model.cross_sample_negatives:
            assert not counts[~filled.flatten()].any() and not counts.view(filled.shape)[row, slot]
        else:
            assert not counts[config.model.frames(lengths[row]) :].any() and not counts[batch.masked_frames[row, slot]]
    if config.model.cross_sample_negatives:
        assert batch.negative_counts[0, :, -filled.shape[1] :].any()  # The last row's slots.
    else:
        assert (batch.negative_counts[2].sum(0) > 0).sum() > filled[2].sum()  # Unmasked frames too.


@NORM_MODES
def test_every_parameter_has_a_gradient(mode):
    config = micro(*mode, "model.encoder_layerdrop=0")
    _, gradients = totals_and_gradients(make_learner(config), collate(config, [3000, 4000]))
    assert gradients.keys() == initial_weights(config).keys()
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []


def test_the_diversity_term_alone_reaches_the_quantizers_projection():
    config = micro()
    learner = make_learner(config)
    learner.scorer.totals(collate(config, [4000]), temperature=2.0).diversity_loss.backward()
    assert learner.model.quantizer.projection.weight.grad.norm() > 0


def test_a_code_of_probability_zero_leaves_gradients_finite():
    config = micro()
    weights = initial_weights(config)
    weights["quantizer.projection.bias"][0] = -1e4
    _, gradients = totals_and_gradients(make_learner(config, weights=weights), collate(config, [4000]))
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("prob", [0, 0.001, 0.65, 1])
def test_clips_of_0_to_30_frames(prob):
    config = micro(f"masking.mask_prob={prob}", "masking.mask_length=10", "model.num_negatives=100")
    field, hop = config.model.receptive_field, config.model.hop
    batch = collate(config, [0, *(field + hop * (frames - 1) for frames in range(31))])
    totals, gradients = totals_and_gradients(make_learner(config), batch)
    assert totals.isfinite().all() and all(gradient.isfinite().all() for gradient in gradients.values())
    assert (Totals(*totals).masked_frames > 0) == (prob > 0)
    if prob:
        assert batch.negative_counts[3, :2, :2].tolist() == [[0, 100], [100, 0]]


@NORM_MODES
def test_digital_silence_gives_a_finite_loss(mode):
    from w2v_xla.data.transforms import normalize

    config = micro(*mode)
    batch = PretrainingCollater(config)([Row(normalize(np.zeros(3000, np.float32)), np.random.default_rng(0))], 4000)
    totals, gradients = totals_and_gradients(make_learner(config), batch)
    assert totals.isfinite().all() and all(gradient.isfinite().all() for gradient in gradients.values())


@needs_xla
@pytest.mark.parametrize(
    ("frames", "overrides"), [(41, ()), (48, ("model.checkpoint_activations=true", "model.activation_dropout=0.1"))]
)
def test_xla_agrees_with_eager_on_odd_and_even_frame_counts_with_dropout(frames, overrides):
    config = micro(*overrides, "model.encoder_layerdrop=0")
    samples = config.model.receptive_field + config.model.hop * (frames - 1)
    batch = collate(config, [samples, 1700, 0])
    totals, gradients = totals_and_gradients(make_learner(config), batch)
    xla_totals, xla_gradients = totals_and_gradients(make_learner(config, "xla"), batch)
    torch.testing.assert_close(xla_totals, totals, rtol=1e-4, atol=0)
    assert_tensors_agree(xla_gradients, gradients, 1e-4)


def test_counted_negatives_give_the_sampled_loss():
    torch.manual_seed(0)
    positive, logits = torch.randn(1, 6), torch.randn(1, 6, 6)
    drawn, filled = torch.randint(6, (6, 20)), torch.tensor([[True] * 5 + [False]])
    sampled = torch.cat([positive[0, :, None], logits[0].gather(1, drawn)], dim=1)[:5]
    loss, correct = info_nce(positive, logits, torch.from_numpy(count_draws(drawn.numpy(), 6))[None], filled)
    torch.testing.assert_close(loss, F.cross_entropy(sampled, torch.zeros(5, dtype=torch.long), reduction="sum"))
    assert correct == (sampled.argmax(1) == 0).sum()


def test_index_put_equals_assignment_and_lets_no_nan_through():
    x = torch.tensor([[1.0, 2.0], [math.nan, math.inf]], requires_grad=True)
    result = index_put(x, torch.tensor([False, True]), torch.tensor([7.0, 8.0]))
    result.square().sum().backward()
    assert result.tolist() == [[1, 2], [7, 8]] and x.grad.tolist() == [[2, 4], [0, 0]]


@pytest.mark.parametrize("options", [(), ("model.cross_sample_negatives=3",)])
def test_micro_batches_side_by_side_equal_micro_batches_in_turn(options):
    config = micro(*options, "model.encoder_layerdrop=0.5", "model.encoder_layers=3")
    batches = [collate(config, [4000, 1300], seed=1), collate(config, [2500, 3900], 4000, seed=5)]
    assert not torch.equal(batches[0].kept_layers, batches[1].kept_layers)
    in_turn = make_learner(config)
    totals, gradients = [totals_and_gradients(in_turn, batch) for batch in batches][-1]
    together_totals, together_gradients = totals_and_gradients(make_learner(config), concatenate(batches))
    torch.testing.assert_close(together_totals, totals, rtol=1e-5, atol=0)
    assert_tensors_agree(together_gradients, gradients, 1e-4)


def test_a_dropped_layer_has_no_effect_and_no_gradient():
    deep, shallow = micro(*NO_DROPOUT, "model.encoder_layers=2", "model.encoder_layerdrop=0.5"), micro(*NO_DROPOUT)
    weights, batch = initial_weights(deep), collate(shallow, [4000])
    totals, gradients = totals_and_gradients(
        make_learner(deep, weights=weights), dataclasses.replace(batch, kept_layers=torch.tensor([[True, False]]))
    )
    first_layer = {name: weight for name, weight in weights.items() if ".layers.1." not in name}
    torch.testing.assert_close(totals, totals_and_gradients(make_learner(shallow, weights=first_layer), batch)[0])
    assert not any(gradient.any() for name, gradient in gradients.items() if name not in first_layer)


def test_activation_checkpointing_changes_no_gradient():
    batch = collate(micro(), [4000, 2000])
    plain, recomputed = (micro(f"model.checkpoint_activations={on}") for on in (False, True))
    torch.testing.assert_close(
        totals_and_gradients(make_learner(recomputed), batch), totals_and_gradients(make_learner(plain), batch)
    )


def test_hashed_dropout_drops_independently_at_its_rate():
    noise = Noise(torch.arange(4, dtype=torch.int32))
    first, second = (dropout(torch.ones(4, 500, 256), 0.1, noise, branch) for branch in range(2))
    assert first.mean() == pytest.approx(1, abs=0.003)
    dropped, attention = first == 0, ~kept(*attention_words(noise, 2, 400), 0.1)
    pairs = [
        (dropped, second == 0),
        (dropped[1:], dropped[:-1]),
        (dropped[:, 1:], dropped[:, :-1]),
        (dropped[:, :, 1:], dropped[:, :, :-1]),
        (attention[:, 0], attention[:, 1]),
        (attention, attention.transpose(2, 3)),
    ]
    for one, other in pairs:
        assert (one & other).float().mean() == pytest.approx(0.01, abs=0.0007)
    assert dropped.float().sum(2).std() == pytest.approx(math.sqrt(256 * 0.1 * 0.9), rel=0.1)


def test_gumbel_noise_samples_the_softmax():
    probabilities = torch.tensor([0.6, 0.3, 0.09, 0.01])
    noise = Noise(torch.tensor([5, -5], dtype=torch.int32)).gumbel(25_000, 2, 4)
    chosen = (probabilities.log() + noise).argmax(-1).flatten()
    assert noise.isfinite().all()
    torch.testing.assert_close(chosen.bincount() / len(chosen), probabilities, rtol=0, atol=0.005)


@pytest.mark.parametrize(("preset", "parameters"), [("tpu_base", 95_044_608), ("tpu_large", 317_390_592)])
def test_presets_have_the_papers_sizes(preset, parameters):
    assert sum(weight.numel() for weight in meta_weights(load_config(preset)).values()) == parameters


def test_a_whole_update_runs_on_the_meta_device():
    config, backend = micro("optimizer.ema_decay=0.9", "optimizer.clip_norm=1"), Backend(torch.device("meta"))
    learner = Learner(config, backend, State(meta_weights(config)))
    learner.accumulate(backend.put_batch(collate(config, [4000])), learner.schedule(0))
    assert learner.update(learner.schedule(0)).is_meta
