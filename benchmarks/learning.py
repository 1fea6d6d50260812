"""Whether the model learns as well as fairseq's, and as well in bf16 as in fp32."""

import json
import math
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.processes import SMALL_RECIPE, fairseq_arguments, fairseq_python, our_command, run_logged
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT
from w2v_xla.training.run_folder import read_metrics

SEEDS = (1, 2, 3)
_CURVE_KEYS = ("update", "contrastive_loss", "code_perplexity")


def against_fairseq(folder: Path, manifests: Path) -> dict[str, Any]:
    """On the CPU. The tools take turns, so that a busy spell of the machine falls on both."""
    runs: dict[str, list[dict[str, Any]]] = {"w2v_xla": [], "fairseq": []}
    for seed in SEEDS:
        settings = (f"task.data={manifests}", f"common.seed={seed}")
        ours, theirs = folder / f"w2v_xla-{seed}", folder / f"fairseq-{seed}"
        command = our_command("train", "--config", SMALL_RECIPE, "--device", "cpu", f"run_dir={ours}", *settings)
        seconds = run_logged(command, ours)
        runs["w2v_xla"].append({"seconds": seconds, "curve": _our_curve(ours), **_score(ours, manifests)})

        trainer = fairseq_python().with_name("fairseq-hydra-train")
        seconds = run_logged([trainer, *fairseq_arguments(theirs, *settings, "common.cpu=true")], theirs)
        scores = _score(theirs / "checkpoint_last.pt", manifests)
        runs["fairseq"].append({"seconds": seconds, "curve": _fairseq_curve(theirs), **scores})
    return runs


def bf16_against_fp32(folder: Path, manifests: Path, device: str) -> dict[str, Any]:
    """The tiny preset with one seed, and so with the same clips, masks and noise."""
    runs = {}
    for precision in ("fp32", "bf16"):
        run = folder / precision
        settings = (f"data.train={manifests}", f"train.precision={precision}", f"run_dir={run}")
        command = our_command("train", "--config", "tiny", "--device", device, *settings)
        run_logged(command, run, OFFLINE_ENVIRONMENT if device == "xla" else None)
        runs[precision] = [{"curve": _our_curve(run), **_score(run, manifests)}]
    return runs


def _score(model: Path, manifests: Path) -> dict[str, Any]:
    command = our_command("evaluate", model, "--data", manifests / "valid.tsv", "--device", "cpu", "--json")
    command.append("--precision=fp32")
    return json.loads(subprocess.check_output(command))


def _our_curve(run: Path) -> list[dict[str, float]]:
    return [{key: line[key] for key in _CURVE_KEYS} for line in read_metrics(str(run)) if line["split"] == "train"]


def _fairseq_curve(run: Path) -> list[dict[str, float]]:
    """Its log has loss_0, the contrastive loss, in bits."""
    lines = (run / "output.log").read_text().splitlines()
    records = [json.loads(line[line.index("{") :]) for line in lines if "[train_inner]" in line]
    values = [(int(r["num_updates"]), float(r["loss_0"]) * math.log(2), float(r["code_perplexity"])) for r in records]
    return [dict(zip(_CURVE_KEYS, point)) for point in values]
