"""The encoder with a recogniser's head, and its loss."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import Linear
from w2v_xla.model.noise import Noise, dropout

BLANK = 0
_FINAL_DROPOUT, _SUBSAMPLING = 1, 5  # Branches of a batch's noise that the encoder leaves free.


@dataclass(frozen=True, kw_only=True)
class CtcBatch(Batch):
    labels: Tensor  # [B, L] int32: the outputs that spell each row's text, then blanks
    label_lengths: Tensor  # [B] int32


class Outputs(NamedTuple):
    logits: Tensor  # [B, T, V]: of the blank, then of each symbol of the alphabet
    valid: Tensor  # [B, T]


class Totals(NamedTuple):
    """Holds sums over the rows."""

    loss: Tensor
    letters: Tensor
    frames: Tensor
    blank_frames: Tensor  # in which the blank is the likeliest output
    clips: Tensor


class Recogniser(Model):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.final_dropout = config.ctc.final_dropout
        self.head = Linear(config.model.encoder_embed_dim, 1 + len(config.ctc.symbols), kernels)
        nn.init.xavier_uniform_(self.head.weight)
        if config.ctc.favour_blank:
            nn.init.constant_(self.head.bias[BLANK], math.log(2 * len(config.ctc.symbols)))
        self.subsampling = nn.ModuleList(self.encoder.stack.new_subsampling())
        if config.ctc.adapters_only:
            if not (adapters := self.encoder.stack.adapters()):
                raise W2vError(
                    f"ctc.adapters_only needs adapters, such as MMS's, and model.stack={config.model.stack} has none. "
                    "To train the head alone, set ctc.freeze_fraction=1 in its place."
                )
            self.encoder.requires_grad_(False)
            nn.ModuleList(adapters).requires_grad_(True)

    def forward(self, batch: Batch, frozen: bool = False) -> Outputs:
        """A `frozen` encoder still masks and drops out, as fairseq's does."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            encoded = self.encoder(batch)
        return self.outputs(encoded.context, encoded.valid, self.encoder.noise(batch))

    def outputs(self, x: Tensor, valid: Tensor, noise: Noise | None = None) -> Outputs:
        """Takes the encoder's last state [B, T, C] with valid [B, T] through the head."""
        for index, layer in enumerate(self.subsampling):
            x, valid = layer(x, valid, noise and noise.fork(_SUBSAMPLING + index))
        return Outputs(self.head(dropout(x, self.final_dropout, noise, _FINAL_DROPOUT)), valid)


def ctc_loss(outputs: Outputs, batch: CtcBatch, kernels: Kernels) -> Totals:
    logits, valid = outputs
    losses = kernels.ctc(logits, valid, batch.labels, batch.label_lengths)
    is_blank = valid & (logits[..., BLANK] >= logits.amax(2))
    return Totals(*(x.float().sum() for x in (losses, batch.label_lengths, valid, is_blank, valid.any(1))))
