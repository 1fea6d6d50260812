"""Turns a recording of fairseq into our config, weights and batches."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.config.build import build_config
from w2v_xla.config.fairseq import recipe
from w2v_xla.config.fairseq.keys import FAIRSEQ_DEFAULTS
from w2v_xla.config.schema import flatten
from w2v_xla.convert.names import fairseq_name, import_weights
from w2v_xla.lazy import read
from w2v_xla.objectives.pretraining.collater import count_draws
from w2v_xla.objectives.pretraining.model import PretrainingBatch

FOLDER = Path(__file__).parent


class Recording:
    def __init__(self, name, folder=FOLDER):
        self.arrays = dict(np.load(folder / f"{name}.npz"))
        settings = recipe.read_recipe(flatten(json.loads(str(self.arrays["recipe"]))), name)[0]
        self.config = build_config((name, FAIRSEQ_DEFAULTS | settings))

    def part(self, prefix):
        return {key.partition("/")[2]: value for key, value in self.arrays.items() if key.startswith(f"{prefix}/")}

    def tensors(self, prefix):
        theirs = {name: torch.from_numpy(value) for name, value in self.part(prefix).items()}
        ours = import_weights(prefix, self.config, theirs, lambda name: fairseq_name(name, self.config.model)).weights
        assert len(ours) == len(theirs)
        return {name: read(weight) for name, weight in ours.items()}

    def logged(self, index):
        return json.loads(str(self.part(f"batch_{index}")["logged"]))

    def batch(self, index):
        """With a slot for every frame, so that all batches have one shape."""
        notes, model = self.part(f"batch_{index}"), self.config.model
        rows, frames = notes["mask"].shape
        masked = notes["mask"].nonzero()[1].reshape(rows, -1)
        filled = masked.shape[1]

        def in_slots(array, empty=0):
            padding = [(0, 0), (0, frames - filled)] + [(0, 0)] * (array.ndim - 2)
            return torch.from_numpy(np.pad(array, padding, constant_values=empty).astype(np.int32))

        pool = frames if model.negatives_from_everywhere else filled
        row, column = np.divmod(notes["negatives"].reshape(rows * filled, -1), pool)
        if model.cross_sample_negatives:
            counts = count_draws(row * frames + column, rows * frames)
        else:
            counts = count_draws(column, frames)
        codes = None
        if model.codebook_negatives:
            drawn = notes["codebook_negatives"].reshape(-1, rows, filled).transpose(1, 2, 0)
            codes = in_slots(np.stack(np.divmod(drawn, model.latent_vars), axis=-1))
        return PretrainingBatch(
            waveforms=torch.from_numpy(notes["waveforms"]) / 128,
            lengths=torch.full((rows,), notes["waveforms"].shape[1], dtype=torch.int32),
            masked_frames=in_slots(masked, EMPTY_SLOT),
            negative_counts=in_slots(counts.reshape(rows, filled, -1)),
            noise_keys=torch.zeros(rows, dtype=torch.int32),
            kept_layers=torch.ones(1, model.encoder_layers, dtype=torch.bool),
            channel_mask=torch.from_numpy(notes["channel_mask"]) if self.config.masking.mask_channel_prob else None,
            codebook_negatives=codes,
        )

    def gumbel_noises(self, index):
        """In the order that the quantizers ask for them."""
        notes, model = self.part(f"batch_{index}"), self.config.model
        rows, frames = notes["mask"].shape
        for key in sorted(key for key in notes if key.startswith("gumbel")):
            noise = torch.from_numpy(notes[key]).reshape(rows, -1, model.latent_groups, model.latent_vars)
            yield F.pad(noise, (0, 0, 0, 0, 0, frames - noise.shape[1]))
