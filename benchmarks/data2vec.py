"""data2vec beside fairseq's own code, which is in no release: the numbers of a step, and the speed of an update."""

import dataclasses
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.processes import fairseq_python, run_logged, run_sides
from benchmarks.speed import waveforms
from w2v_xla import Config, load_config
from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.contents import State
from w2v_xla.data.collater import Row
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT
from w2v_xla.training.step import Learner

# Each tool draws its noise in its own way, so the numbers are compared without any.
NO_NOISE = (
    *(f"model.{name}=0" for name in ("dropout", "attention_dropout", "dropout_input", "encoder_layerdrop")),
    "data2vec.decoder_dropout=0",
)


def against_fairseq(folder: Path, layers: int, fairseq_source: Path) -> dict[str, Any]:
    """Compares Base's step in eager mode, and times its updates of one clip of 5 s on XLA's CPU device."""
    python, environment = fairseq_python(), OFFLINE_ENVIRONMENT | {"PYTHONPATH": str(fairseq_source.resolve())}
    subprocess.run([python, "-m", "pip", "install", "-q", "timm", "torchvision==0.24.0", "scikit-learn"], check=True)
    run_logged([python, "-m", "tests.reference.record_data2vec", folder / "step.pt", "base"], folder, environment)
    config = load_config("data2vec_base", [*NO_NOISE, "train.precision=fp32"])
    errors = step_errors(torch.load(folder / "step.pt", weights_only=True), config, "cpu")
    (folder / "step.pt").unlink()  # It takes over a gigabyte.
    job = {"task": "data2vec", "device": "xla", "layers": layers, "precision": "fp32", "warm_up": 3, "updates": 5}
    results = run_sides(["w2v_xla", "fairseq"], folder, waveforms(1, 80_000), environment, **job)
    return results | {"w2v_xla": results["w2v_xla"] | errors}


def learner_as_recorded(recorded: dict[str, Any], config: Config, device: str) -> Learner:
    weights = recorded["weights"] | {"encoder.mask_embedding": torch.zeros(config.model.encoder_embed_dim)}
    return Learner(config, open_backend(device, config.train), State({name: x.clone() for name, x in weights.items()}))


def step_errors(recorded: dict[str, Any], config: Config, device: str) -> dict[str, float]:
    """Returns our count of masked frames, the relative error of our loss, and the largest of any gradient."""
    learner, clips = learner_as_recorded(recorded, config, device), recorded["waveforms"].numpy()
    batch = learner.objective.collater()([Row(clip, np.random.default_rng(0)) for clip in clips], clips.shape[1])
    seen = (~recorded["masked"]).nonzero()[:, 2].reshape(*recorded["masked"].shape[:2], -1).int()
    learner.accumulate(learner.backend.put_batch(dataclasses.replace(batch, seen_frames=seen)), learner.schedule(0))
    (loss, *_, count), *gradients = learner.backend.fetch([learner.totals, *learner.gradients.values()])
    ours, theirs = dict(zip(learner.gradients, gradients)), recorded["gradients"]

    def error(name: str) -> Tensor:
        """Softmax ignores a shift, so the keys' bias gets rounding noise alone. The queries' gives the scale."""
        return (ours[name] - theirs[name]).norm() / theirs[name.replace("key.bias", "query.bias")].norm()

    return {
        "masked_frames": float(count),
        "loss_error": abs(float(loss / count / (recorded["loss"] / recorded["masked_frames"])) - 1),
        "gradient_error": float(torch.stack([error(name) for name in ours.keys() | theirs.keys()]).max()),
    }
