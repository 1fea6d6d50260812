import numpy as np
import pytest

from benchmarks.processes import SMALL_RECIPE
from tests.helpers import collate, micro
from w2v_xla import load_config
from w2v_xla.config.data import SPAN_DISTRIBUTIONS
from w2v_xla.data.masking import SpanMasker
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import TableBuilder
from w2v_xla.training.validation import Validation


def runs(mask):
    """Starts and stops."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


@pytest.mark.parametrize(
    ("selection", "other", "mean", "deviation"),
    [("static", 0, 10, 0), ("uniform", 4, 12, 4.9), ("normal", 2, 10, 2), ("poisson", 0, 10, 3.16)],
)
def test_spans_kept_apart_have_their_distribution_and_their_space(selection, other, mean, deviation):
    masker = SpanMasker(0.2, 10, selection, other, no_overlap=True, min_space=3, min_spans=2)
    lengths = []
    for seed in range(40):
        starts, stops = runs(masker.draw(2000, np.random.default_rng(seed)))
        assert (starts[1:] - stops[:-1]).min() >= 3
        lengths += list(stops - starts)
    assert (np.mean(lengths), np.std(lengths)) == pytest.approx((mean, deviation), abs=0.3)


@pytest.mark.parametrize("selection", SPAN_DISTRIBUTIONS)
@pytest.mark.parametrize("no_overlap", [False, True])
def test_a_mask_always_fits_its_slots(selection, no_overlap):
    rng = np.random.default_rng(0)
    for _ in range(300):
        size, length = rng.integers(60), rng.integers(1, 12)
        masker = SpanMasker(rng.choice([0.001, 0.3, 0.65, 1]), length, selection, 1, no_overlap, rng.integers(3), 2)
        mask = masker.draw(size, rng)
        assert mask.shape == (size,) and mask.sum() <= masker.most_masked(size) <= masker.most_masked(size + 7)


def test_rows_have_channel_masks_of_their_own():
    config = micro("masking.mask_channel_prob=0.3", "masking.mask_channel_length=2")
    masks = collate(config, [2000] * 50).channel_mask
    assert masks.float().mean() == pytest.approx(0.28, abs=0.04) and len(masks.unique(dim=0)) > 40


def test_require_same_masks_thins_each_row_to_the_fewest_and_spares_validation():
    lengths, thinning = [4000, 4000, 0, 4000, 4000], micro("masking.require_same_masks=true")
    whole, thinned = (collate(config, lengths).masked_frames for config in (micro(), thinning))
    counts = (whole >= 0).sum(1)[[0, 1, 3, 4]]
    assert counts.min() < counts.max()
    assert (thinned >= 0).sum(1).tolist() == [counts.min().item() if length else 0 for length in lengths]
    assert all(set(few[few >= 0].tolist()) <= set(many.tolist()) for few, many in zip(thinned, whole))

    builder = TableBuilder("one clip", "/")
    builder.add("a.wav", 4000)
    assert not Validation(Mixture([builder.build()]), thinning, 1).reader.collater.thins


def test_only_recipes_that_crop_thin_their_masks():
    assert load_config(SMALL_RECIPE).masking.require_same_masks
    for override in ("task.enable_padding=true", "model.require_same_masks=false"):
        assert not load_config(SMALL_RECIPE, [override]).masking.require_same_masks
