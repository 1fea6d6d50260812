"""The pretraining loss: InfoNCE over masked frames, plus the diversity loss and the feature penalty."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.config import ModelConfig
from w2v_xla.model.ops import index_put, sum_per_micro_batch, without_autocast
from w2v_xla.model.quantizer import Perplexities
from w2v_xla.objectives.pretraining.settings import LossConfig

IGNORE_INDEX = -100
_NEVER = -1e9


class Outputs(NamedTuple):
    """Holds what the head gives the loss. Similarities are cosines."""

    positive: Tensor  # [B, M]: each slot's prediction against its own target
    negatives: Tensor  # [B, M, N]: against each candidate
    counts: Tensor  # [B, M, N]: how often each candidate counts as a negative
    filled: Tensor  # [B, M]: which slots hold a masked frame
    feature_penalty: Tensor  # [G]
    perplexities: Perplexities | None
    # For terms of your own.
    context: Tensor  # [B, T, C]: the transformer's output
    valid: Tensor  # [B, T]: which frames are not padding


class Totals(NamedTuple):
    """Holds scalars, each a sum over masked frames, so that they add up over devices and steps."""

    loss: Tensor
    contrastive_loss: Tensor
    diversity_loss: Tensor  # before its weight
    feature_penalty: Tensor  # before its weight
    accuracy: Tensor
    code_perplexity: Tensor
    prob_perplexity: Tensor
    masked_frames: Tensor


def pretraining_loss(outputs: Outputs, model: ModelConfig, weights: LossConfig) -> Totals:
    contrastive, correct = info_nce(
        outputs.positive / model.logit_temp, outputs.negatives / model.logit_temp, outputs.counts, outputs.filled
    )
    # As in fairseq, a micro-batch's statistics count once for each of its masked frames.
    masked = sum_per_micro_batch(outputs.filled.float(), len(outputs.feature_penalty))
    penalty = (outputs.feature_penalty * masked).sum()
    diversity = code_perplexity = prob_perplexity = torch.zeros_like(penalty)
    if outputs.perplexities is not None:
        code_perplexity, prob_perplexity = ((perplexity * masked).sum() for perplexity in outputs.perplexities)
        diversity = masked.sum() - prob_perplexity / (model.latent_groups * model.latent_vars)
    loss = contrastive + weights.diversity_weight * diversity + weights.feature_penalty_weight * penalty
    return Totals(loss, contrastive, diversity, penalty, correct, code_perplexity, prob_perplexity, masked.sum())


def info_nce(positive: Tensor, negatives: Tensor, counts: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed loss, and how many positives beat all their negatives.

    Takes logits `positive` [B, M] and `negatives` [B, M, N]. A candidate drawn n times (`counts` [B, M, N]) adds
    n exp(logit) to the softmax's denominator, so adding log n to its logit gives the sampled loss with no gather.
    Slots outside `filled` [B, M] are ignored.
    """
    negatives = index_put(negatives, counts == 0, _NEVER)
    logits = torch.cat([positive[..., None], negatives + counts.float().clamp(min=1).log()], dim=-1)
    targets = index_put(torch.zeros_like(filled, dtype=torch.long), ~filled, IGNORE_INDEX)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")
    return loss, ((positive > negatives.amax(-1)) & filled).sum(dtype=torch.float32)


def unit(x: Tensor) -> Tensor:
    """Scales the last dimension to length 1, in fp32. A zero vector stays zero, with a finite gradient."""
    x = x.float()
    return x * x.square().sum(-1, keepdim=True).clamp(min=1e-16).rsqrt()


def all_similarities(predictions: Tensor, candidates: Tensor) -> Tensor:
    """Returns the cosines [B, M, N] between unit vectors [B, M, C] and [B, N, C], in fp32."""
    with without_autocast(predictions):
        return predictions @ candidates.transpose(1, 2)


def feature_penalty(features: Tensor, valid: Tensor, micro_batches: int) -> Tensor:
    """Returns each micro-batch's mean square [G] of the features [B, T, C] at `valid` [B, T] frames."""
    squares = index_put(features.float().square().mean(-1), ~valid, 0.0)
    frames = sum_per_micro_batch(valid.float(), micro_batches).clamp(min=1)
    return sum_per_micro_batch(squares, micro_batches) / frames
