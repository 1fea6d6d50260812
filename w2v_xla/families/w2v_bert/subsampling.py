"""What transformers calls the adapter: layers before a recogniser's head, each of which halves the frames."""

import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import ModelConfig
from w2v_xla.families.w2v_bert.feed_forward import FeedForward
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import LayerNorm, SelfAttention
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import index_put


class Halving(nn.Module):
    def __init__(self, width: int, kernels: Kernels):
        super().__init__()
        self.kernels, self.norm, self.conv = kernels, LayerNorm(width, kernels), nn.Conv1d(width, 2 * width, 3)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Maps x [B, T, C] with valid [B, T] to [B, T / 2, C], rounded up."""
        padded = F.pad(index_put(self.norm(x), ~valid, 0.0), (0, 0, 1, 1))
        value, gate = self.kernels.conv(padded, self.conv.weight, self.conv.bias, 2).chunk(2, dim=2)
        return value * gate.sigmoid()


class SubsamplingLayer(nn.Module):
    def __init__(self, config: ModelConfig, dropout_probability: float, kernels: Kernels):
        super().__init__()
        self.dropout, width = dropout_probability, config.encoder_embed_dim
        self.residual, self.before_attention = Halving(width, kernels), Halving(width, kernels)
        self.attention, self.feed_forward = SelfAttention(config, kernels), FeedForward(config, kernels, F.relu)

    def forward(self, x: Tensor, valid: Tensor, noise: Noise | None) -> tuple[Tensor, Tensor]:
        """Returns x [B, T, C] and valid [B, T] with half the frames."""
        halved = valid[:, ::2]
        attended = self.attention(self.before_attention(x, valid), halved, noise and noise.fork(0))
        x = self.residual(x, valid) + dropout(attended, self.dropout, noise, 1)
        return x + self.feed_forward(x, noise and noise.fork(2)), halved
