"""The transformer whose positional convolution has a plain weight."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.families.wav2vec2.transformer import Transformer
from w2v_xla.model.kernels import Kernels


class PlainPositionalConv(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__()
        self.kernels, width = kernels, config.encoder_embed_dim
        self.conv = nn.Conv1d(width, width, config.conv_pos, groups=config.conv_pos_groups)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Maps x [B, T, C], which is zero outside `valid` [B, T], to its positional embeddings [B, T, C]."""
        conv = self.conv
        return F.gelu(self.kernels.positional_conv(x, conv.weight, cast(Tensor, conv.bias), conv.groups))


class OmnilingualTransformer(Transformer):
    @staticmethod
    def new_positional_conv(config: Config, kernels: Kernels) -> nn.Module:
        return PlainPositionalConv(config.model, kernels)
