"""The regression of the teacher's targets, and the spreads that show a collapse."""

from typing import NamedTuple

import torch
from torch import Tensor

from w2v_xla.model.ops import index_put
from w2v_xla.objectives.data2vec.model import Outputs, over_time


class Totals(NamedTuple):
    """Holds sums over the masked frames of every copy."""

    loss: Tensor  # the squared error over the root of the width, as in fairseq
    target_std: Tensor  # a channel's standard deviation within a clip
    prediction_std: Tensor
    masked_frames: Tensor


def data2vec_loss(outputs: Outputs) -> Totals:
    predictions, targets, masked, valid = outputs
    errors = index_put(predictions.float() - targets[:, None], ~masked, 0.0)
    counts = masked.float().sum((1, 2))
    with torch.no_grad():  # A clip's first copy stands for all of them.
        variances = over_time(targets, valid)[1], over_time(predictions[:, 0], masked[:, 0])[1]
        target_std, prediction_std = ((variance.sqrt().mean((1, 2)) * counts).sum() for variance in variances)
    return Totals((errors * errors).sum() * targets.shape[2] ** -0.5, target_std, prediction_std, counts.sum())
