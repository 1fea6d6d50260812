"""Draws masks and negatives with fairseq's model: $(scripts/fairseq-env) -m tests.reference.draw JOB.json OUT.npz"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from fairseq.models.wav2vec import Wav2Vec2Model

from benchmarks.fairseq_trainer import whole_config
from tests.reference.record import MODEL


def draw(settings, batches, rows, frames):
    model = Wav2Vec2Model(whole_config({"model": MODEL | settings}).model)
    masks, negatives = [], []
    for _ in range(batches):
        _, mask = model.apply_mask(torch.zeros(rows, frames, MODEL["encoder_embed_dim"]), None)
        masks.append(mask.numpy())
        if model.cfg.require_same_masks:  # Without it fairseq cannot go on to the negatives.
            masked = int(mask[0].sum())
            _, indices = model.sample_negatives(torch.zeros(rows, masked, 1), masked)
            within_row = (indices - masked * torch.arange(rows)[:, None]).reshape(rows, masked, -1)
            negatives += [np.pad(row, [(0, frames - masked), (0, 0)], constant_values=-1) for row in within_row.numpy()]
    return np.concatenate(masks), np.array(negatives, np.int16)


if __name__ == "__main__":
    np.random.seed(0)
    torch.manual_seed(0)
    arrays = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        arrays[f"{name}/masks"], arrays[f"{name}/negatives"] = draw(**job)
    np.savez(sys.argv[2], **arrays)
