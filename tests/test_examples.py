"""Applies the changes that docs/development.md shows to a copy of the package, and trains with it."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import MICRO, ROOT, needs_xla, run_config
from w2v_xla import train
from w2v_xla.training.run_folder import read_metrics

TRAIN_EACH = """
import sys, w2v_xla
for overrides in sys.argv[2:]:
    w2v_xla.train(w2v_xla.load_config(sys.argv[1], overrides.split()))
"""


def apply_example(title, folder):
    """The example is a diff of one file, whose hunks are found by their content."""
    section = (ROOT / "docs/development.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    [(name, diff)] = re.findall(r"```diff\n--- (\S+)\n(.*?)```", section, re.DOTALL)
    shutil.copytree(ROOT / "w2v_xla", folder / "w2v_xla")
    source = (folder / name).read_text()
    for hunk in diff.split("@@\n")[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / name).write_text(source)


def train_with_example(title, folder, settings, *variants):
    """The metrics of a run without the example, then of one with it for each variant."""
    apply_example(title, folder)
    train(run_config(None, folder / "plain", *settings))
    runs = [" ".join([*settings, variant, f"run_dir={index}"]) for index, variant in enumerate(variants)]
    subprocess.run([sys.executable, "-c", TRAIN_EACH, MICRO, *runs], cwd=folder, check=True)
    return [read_metrics(str(folder / str(name))) for name in ("plain", *range(len(variants)))]


@pytest.mark.slow
@needs_xla
def test_a_loss_term(corpus, tmp_path):
    settings = [f"data.train={corpus}", "data.num_buckets=1", "train.log_every=1"]
    plain, eager, xla = train_with_example("Adding a loss term", tmp_path, settings, "device=cpu", "device=xla")
    assert eager[0]["context_penalty"] > 0.1 and eager[0]["contrastive_loss"] == plain[0]["contrastive_loss"]
    assert eager[0]["loss"] == pytest.approx(plain[0]["loss"] + 0.5 * eager[0]["context_penalty"])
    assert eager[-1]["contrastive_loss"] != plain[-1]["contrastive_loss"]  # Its gradient reached the weights.
    assert [line["loss"] for line in xla] == pytest.approx([line["loss"] for line in eager], rel=1e-5)
    assert (xla[-1]["compilations"], xla[-1]["fallbacks"]) == (2, 0)


@pytest.mark.slow
def test_a_waveform_transform(corpus, valid_corpus, tmp_path):
    settings = [f"data.train={corpus}", f"data.valid={valid_corpus}", "optimizer.lr=0"]
    variants = ("data.num_workers=0", "data.num_workers=2")
    plain, alone, in_workers = train_with_example("Adding a waveform transform", tmp_path, settings, *variants)
    assert [line["split"] for line in plain] == ["train"] * 3 + ["valid"]
    assert [line["loss"] for line in alone] == [line["loss"] for line in in_workers]
    assert [line["masked_frames"] for line in alone] == [line["masked_frames"] for line in plain]
    assert all(ours["loss"] != theirs["loss"] for ours, theirs in zip(alone[:3], plain)) and alone[3] == plain[3]
