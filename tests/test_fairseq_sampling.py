"""Our collater's masks and negatives against those that real fairseq draws, as distributions."""

import json
import subprocess

import numpy as np
import pytest

from tests.helpers import ROOT, micro
from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.data.collater import Row
from w2v_xla.objectives.pretraining.collater import PretrainingCollater

pytestmark = pytest.mark.slow
BATCHES, ROWS, FRAMES, NEGATIVES = 1500, 4, 149, 20
# In standard errors. Of the thousand or so figures that are compared, chance alone takes none this far.
LIMIT = 5
BASE = {"mask_prob": 0.65, "mask_length": 10, "require_same_masks": False}
CASES = {
    "base": BASE,
    "thinned": BASE | {"require_same_masks": True},
    "uniform": BASE | {"mask_selection": "uniform", "mask_other": 1},
    "normal": BASE | {"mask_selection": "normal", "mask_other": 3},
    "poisson": BASE | {"mask_selection": "poisson"},
}


@pytest.fixture(scope="module")
def fairseqs(fairseq_python, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("draws"), {"batches": BATCHES, "rows": ROWS, "frames": FRAMES}
    jobs = {name: {"settings": case | {"num_negatives": NEGATIVES}, **sizes} for name, case in CASES.items()}
    (folder / "job.json").write_text(json.dumps(jobs))
    command = [fairseq_python, "-m", "tests.reference.draw", folder / "job.json", folder / "out.npz"]
    subprocess.run(command, cwd=ROOT, check=True)
    return dict(np.load(folder / "out.npz"))


def ours(case):
    """Masks [rows, FRAMES], and for each row how often each masked frame is a negative of each."""
    config = micro(f"model.num_negatives={NEGATIVES}", *(f"masking.{key}={value}" for key, value in case.items()))
    samples = config.model.receptive_field + (FRAMES - 1) * config.model.hop
    collater, masks, counts = PretrainingCollater(config), [], []
    for number in range(BATCHES):
        rngs = [np.random.default_rng((number, row)) for row in range(ROWS)]
        batch = collater([Row(np.zeros(samples), rng) for rng in rngs], samples)
        for frames, drawn in zip(batch.masked_frames.numpy(), batch.negative_counts.numpy()):
            masked = np.count_nonzero(frames != EMPTY_SLOT)
            masks.append(np.isin(np.arange(FRAMES), frames))
            counts.append(drawn[:masked, :masked])
    return np.array(masks), counts


def of_masks(masks):
    """For each row: which frames are masked, whether their count passes each of some marks, and its runs by length."""
    figures = []
    for mask in masks:
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        runs = np.bincount((edges[1::2] - edges[::2]).clip(max=25), minlength=26)
        figures.append([*mask, mask.sum(), *(mask.sum() > np.arange(50, 100, 5)), *runs])
    return np.array(figures, float)


def of_negatives(counts):
    """For each row, the shares of its draws: by how often they repeat, by tenth of the row, and by their distance."""
    figures = []
    for drawn in counts:
        places, total = np.arange(len(drawn)), drawn.sum()
        by_repeats = np.bincount(drawn.ravel().clip(max=4), drawn.ravel(), 5)
        by_tenth = np.bincount(places * 10 // len(drawn), drawn.sum(0), 10)
        by_distance = np.bincount((places - places[:, None]).clip(-3, 3).ravel() + 3, drawn.ravel(), 7)
        figures.append([total / len(drawn), *np.concatenate([by_repeats, by_tenth, by_distance]) / total])
    return np.array(figures)


def distance(first, second):
    """The largest difference of means, in standard errors. Rows of one batch are averaged, as thinning ties them."""
    first, second = (figures.reshape(BATCHES, ROWS, -1).mean(1) for figures in (first, second))
    error = np.sqrt((first.var(0) + second.var(0)) / BATCHES) + 1e-9
    return (np.abs(first.mean(0) - second.mean(0)) / error).max()


@pytest.mark.parametrize("name", CASES)
def test_masks(name, fairseqs):
    theirs = of_masks(fairseqs[f"{name}/masks"])
    assert distance(of_masks(ours(CASES[name])[0]), theirs) < LIMIT
    assert distance(of_masks(ours(CASES[name] | {"mask_prob": 0.63})[0]), theirs) > LIMIT  # It can tell.


def test_negatives(fairseqs):
    rows = [row[row[:, 0] >= 0] for row in fairseqs["thinned/negatives"]]
    theirs = of_negatives([np.array([np.bincount(drawn, minlength=len(row)) for drawn in row]) for row in rows])
    counts = ours(CASES["thinned"])[1]
    assert distance(of_negatives(counts), theirs) < LIMIT
    assert distance(of_negatives([np.roll(drawn, 1, axis=1) for drawn in counts]), theirs) > LIMIT
