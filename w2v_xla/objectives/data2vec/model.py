"""The student, its teacher and the decoder: from a batch to predictions and their targets."""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import NORM_EPS, Kernels
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import for_each_row, index_put, one_hot, pack
from w2v_xla.objectives.data2vec.settings import Data2VecConfig

_COPIES = 1  # A branch of a batch's noise that the encoder leaves free.
_INPUT_DROPOUT, _STACK, _DECODER_DROPOUT = range(3)  # Branches of a copy's noise.


@dataclass(frozen=True, kw_only=True)
class Data2VecBatch(Batch):
    seen_frames: Tensor  # [B, masks, K] int32: the frames that each masked copy keeps, in order, then EMPTY_SLOT


class Outputs(NamedTuple):
    predictions: Tensor  # [B, masks, T, C]
    targets: Tensor  # [B, T, C] float32
    masked: Tensor  # [B, masks, T]
    valid: Tensor  # [B, T]


def settings_of(config: Config) -> Data2VecConfig:
    """Returns `config.data2vec`, which only a config that chooses this objective has."""
    return cast(Data2VecConfig, config.section_of("objective"))


class Data2Vec(Model):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.config, self.settings = config.model, settings_of(config)
        layers = config.model.encoder_layers
        self.target_layers = min(layers, self.settings.target_layers or math.ceil(2 * layers / 3))
        # The student's masked frames are zeros, and so fine-tuning's should start as those.
        nn.init.zeros_(self.encoder.mask_embedding.requires_grad_(False))
        shared = {id(each): each for each in (config, config.model, kernels)}
        self.teacher = copy.deepcopy(self.encoder.stack, shared).requires_grad_(False)
        self.decoder = Decoder(config, kernels)

    def forward(self, batch: Data2VecBatch, teacher_decay: Tensor | None = None) -> Outputs:
        features, valid = self.encoder.front_end(batch.waveforms, batch.lengths)
        x = self.encoder.front_end.project(features, valid, None, batch.micro_batches, 1.0).x
        targets = self._targets(x, valid)

        rows, masks, _ = batch.seen_frames.shape
        copies, noise = rows * masks, self.encoder.noise(batch)
        noise = noise and Noise(noise.fork(_COPIES).words(masks).flatten())
        if batch.channel_mask is not None:
            x = x.masked_fill(batch.channel_mask[:, None], 0.0)
        x = dropout(for_each_row(x, copies), self.config.dropout_input, noise, _INPUT_DROPOUT)
        selection = one_hot(batch.seen_frames.flatten(0, 1), x.shape[1])  # [B x masks, K, T]
        kept_layers = self.encoder.kept_layers(batch, copies)
        seen = self.encoder.stack.encode_only(x, selection, noise and noise.fork(_STACK), kept_layers)

        seen = dropout(seen, self.settings.decoder_dropout, noise, _DECODER_DROPOUT)
        predictions = self.decoder(pack(seen, selection.transpose(1, 2)), for_each_row(valid, copies))
        masked = valid[:, None] & ~selection.any(1).unflatten(0, (rows, masks))
        return Outputs(predictions.unflatten(0, (rows, masks)), targets, masked, valid)

    @torch.no_grad()
    def _targets(self, x: Tensor, valid: Tensor) -> Tensor:
        """Returns the mean [B, T, C] of the teacher's top feed-forward outputs, each normalised over time."""
        outputs = self.teacher.feed_forward_outputs(x, valid)
        total = torch.zeros_like(x, dtype=torch.float32)
        for output in itertools.islice(outputs, self.config.encoder_layers - self.target_layers, None):
            centred, variance = over_time(output, valid)
            total = total + centred * (variance + NORM_EPS).rsqrt()
        return total / self.target_layers


class Decoder(nn.Module):
    """Grouped convolutions spread what the student made of the seen frames into the masked ones."""

    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.kernels = kernels
        settings, width, groups = settings_of(config), config.model.encoder_embed_dim, config.model.conv_pos_groups
        inner = settings.decoder_dim or groups * math.ceil(width / groups / 2)
        inputs = [width] + [inner] * (settings.decoder_layers - 1)
        self.convs = nn.ModuleList(nn.Conv1d(each, inner, settings.decoder_kernel, groups=groups) for each in inputs)
        self.projection = nn.Linear(inner, width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Maps x [B, T, C], which is zero in masked frames and in padding, to predictions [B, T, C]."""
        gain = x.new_ones(self.projection.in_features, dtype=torch.float32)  # These norms learn nothing.
        for conv in cast(list[nn.Conv1d], self.convs):
            y = self.kernels.positional_conv(x, conv.weight, cast(Tensor, conv.bias), conv.groups)
            y = F.gelu(self.kernels.layer_norm(y, gain, torch.zeros_like(gain)))
            x = index_put(x + y if x.shape == y.shape else y, ~valid, 0.0)
        return self.kernels.linear(x, self.projection.weight, self.projection.bias)


def over_time(x: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x [..., T, C] less its mean over the `counted` frames [..., T], and their variance [..., 1, C]."""
    count = counted.float().sum(-1).clamp(min=1)[..., None, None]
    x = index_put(x.float(), ~counted, 0.0)
    centred = index_put(x - x.sum(-2, keepdim=True) / count, ~counted, 0.0)
    return centred, (centred * centred).sum(-2, keepdim=True) / count
