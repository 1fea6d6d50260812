"""The encoder with pretraining's head: from a batch to the similarities that loss.py scores."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from w2v_xla.batch import EMPTY_SLOT, Batch
from w2v_xla.config import Config
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import for_each_row, index_put, one_hot, pack, without_autocast
from w2v_xla.model.quantizer import GumbelQuantizer, Perplexities
from w2v_xla.objectives.pretraining.loss import Outputs, all_similarities, feature_penalty, unit

# Branches of a batch's noise that the encoder leaves free.
_TARGET_DROPOUT, _TARGET_GUMBEL = 1, 3


@dataclass(frozen=True, kw_only=True)
class PretrainingBatch(Batch):
    negative_counts: Tensor  # [B, M, N]: how often each candidate was drawn as a negative of each slot
    codebook_negatives: Tensor | None = None  # [B, M, codebook_negatives, latent_groups] int32


class Targets(NamedTuple):
    vectors: Tensor  # [B, N, final_dim], of length 1
    identities: Tensor  # [B, N, few]: equal exactly where the vectors are
    perplexities: Perplexities | None


class Wav2Vec2(Model):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.config = model = config.model
        channels, width, final = model.conv_layers[-1].channels, model.encoder_embed_dim, model.target_dim
        self.prediction_projection = nn.Linear(width, final)
        self.quantizer = GumbelQuantizer(channels, model.code_dim, model) if model.quantize_targets else None
        self.target_projection = nn.Linear(model.code_dim if model.quantize_targets else channels, final)
        self.target_glu = nn.Linear(final, 2 * final) if model.target_glu else None

    def forward(self, batch: PretrainingBatch, temperature: Tensor | float = 1.0) -> Outputs:
        config, micro_batches, noise = self.config, batch.micro_batches, self.encoder.noise(batch)
        features, valid = self.encoder.front_end(batch.waveforms, batch.lengths)
        penalty = feature_penalty(features, valid, micro_batches)

        selection = one_hot(batch.masked_frames, features.shape[1])  # [B, M, T]
        filled = batch.masked_frames != EMPTY_SLOT

        encoded = self.encoder.contextualise(features, valid, selection.any(1), batch, temperature)
        predictions = unit(self.prediction_projection(pack(encoded.context, selection)))

        features = dropout(encoded.projected.features, config.dropout_features, noise, _TARGET_DROPOUT)
        if config.negatives_from_everywhere:
            candidates = self._targets(features, valid, micro_batches, temperature, noise)
            targets = _pick(candidates, batch.masked_frames, selection)
        else:
            targets = candidates = self._targets(pack(features, selection), filled, micro_batches, temperature, noise)

        negatives, counts = self._score_negatives(predictions, targets, candidates, batch)
        positive = (predictions * targets.vectors).sum(-1)
        perplexities = targets.perplexities or encoded.projected.perplexities
        return Outputs(positive, negatives, counts, filled, penalty, perplexities, encoded.context, valid)

    def _targets(
        self, features: Tensor, counted: Tensor, micro_batches: int, temperature: Tensor | float, noise: Noise | None
    ) -> Targets:
        if self.quantizer is None:
            vectors = self._project_targets(features)
            return Targets(vectors, vectors.detach()[..., :8], None)
        quantized = self.quantizer(features, counted, micro_batches, temperature, noise and noise.fork(_TARGET_GUMBEL))
        return Targets(self._project_targets(quantized.vectors), quantized.codes, quantized.perplexities)

    def _project_targets(self, x: Tensor) -> Tensor:
        x = self.target_projection(x)
        if self.target_glu is None:
            return unit(x)
        value, gate = self.target_glu(x).chunk(2, dim=-1)  # F.glu's backward pass has no XLA lowering.
        return unit(value * gate.sigmoid())

    def _score_negatives(
        self, predictions: Tensor, targets: Targets, candidates: Targets, batch: PretrainingBatch
    ) -> tuple[Tensor, Tensor]:
        """Returns similarities and counts, both [B, M, N]. A negative that equals the positive is not counted."""
        vectors, identities = candidates.vectors, candidates.identities
        if self.config.cross_sample_negatives:
            vectors, identities = (_pool_rows(x, batch.micro_batches) for x in (vectors, identities))
        similarities = all_similarities(predictions, vectors)
        counts = index_put(batch.negative_counts, _same(targets.identities[:, :, None], identities[:, None]), 0)
        if batch.codebook_negatives is None or self.quantizer is None:
            return similarities, counts
        drawn = self.quantizer.look_up(one_hot(batch.codebook_negatives, self.quantizer.codes).float())
        drawn_similarities = (predictions[:, :, None] * self._project_targets(drawn)).sum(-1)
        drawn_counts = (~_same(targets.identities[:, :, None], batch.codebook_negatives)).to(counts.dtype)
        return torch.cat([similarities, drawn_similarities], dim=-1), torch.cat([counts, drawn_counts], dim=-1)


def _same(first: Tensor, second: Tensor) -> Tensor:
    """Computes (first == second).all(-1), without a large tensor whose last dimension is tiny."""
    same = first[..., 0] == second[..., 0]
    for index in range(1, first.shape[-1]):
        same = same & (first[..., index] == second[..., index])
    return same


def _pool_rows(x: Tensor, micro_batches: int) -> Tensor:
    """Maps [B, N, C] to [B, rows of a micro-batch x N, C], so that each row sees its whole micro-batch."""
    return for_each_row(x.reshape(micro_batches, -1, x.shape[2]), len(x))


def _pick(frames: Targets, masked_frames: Tensor, selection: Tensor) -> Targets:
    """Picks the targets of the masked frames, from those of all frames."""
    with without_autocast(selection):
        vectors = pack(frames.vectors, selection)
    # Gathered, as a TPU's product would round them.
    index = masked_frames.clamp(min=0).long()[..., None].expand(-1, -1, frames.identities.shape[2])
    return Targets(vectors, frames.identities.gather(1, index), frames.perplexities)
