"""HuBERT's front end and stack. With its usual settings they compute what wav2vec 2.0's do."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.families.hubert.settings import HubertConfig
from w2v_xla.families.wav2vec2.front_end import Convolutions
from w2v_xla.families.wav2vec2.transformer import PositionalConv, Transformer
from w2v_xla.model.kernels import NORM_EPS, Kernels
from w2v_xla.model.ops import index_put


class HubertConvolutions(Convolutions):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        if not cast(HubertConfig, config.section_of("model.front_end")).feature_norm:
            self.feature_norm = nn.Identity()


class HubertTransformer(Transformer):
    @staticmethod
    def new_positional_conv(config: Config, kernels: Kernels) -> nn.Module:
        is_normed = cast(HubertConfig, config.section_of("model.stack")).positional_batch_norm
        return (NormedPositionalConv if is_normed else PositionalConv)(config.model, kernels)


class NormedPositionalConv(nn.Module):
    """The batch norm keeps its stored statistics, as a batch's own would make a clip depend on the others."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__()
        self.kernels, width = kernels, config.encoder_embed_dim
        self.conv = nn.Conv1d(width, width, config.conv_pos, groups=config.conv_pos_groups)
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Maps x [B, T, C] with valid [B, T] to its positional embeddings [B, T, C]."""
        normed = (x.float() - self.running_mean) * ((self.running_var + NORM_EPS).rsqrt() * self.gain) + self.shift
        x, conv = index_put(normed, ~valid, 0.0).to(x.dtype), self.conv
        return F.gelu(self.kernels.positional_conv(x, conv.weight, cast(Tensor, conv.bias), conv.groups))
