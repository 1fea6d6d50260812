"""Conformer layers, with a causal convolution and learned keys for each distance."""

import functools
from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.families.w2v_bert.feed_forward import FeedForward
from w2v_xla.families.w2v_bert.settings import ConformerConfig
from w2v_xla.families.w2v_bert.subsampling import SubsamplingLayer
from w2v_xla.model.encoder import Stack
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import BiasedAttention, LayerNorm
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import along_diagonals, index_put


class RelativeAttention(BiasedAttention):
    def __init__(self, config: ModelConfig, settings: ConformerConfig, kernels: Kernels):
        super().__init__(config, kernels)
        self.left, self.right = settings.left_positions, settings.right_positions
        shape = (self.left + 1 + self.right, config.encoder_embed_dim // self.heads)
        self.distance_keys = nn.Parameter(0.02 * torch.randn(shape))

    def score_bias(self, x: Tensor, q: Tensor, *shared: Tensor) -> Tensor:
        """Each query meets each distance's key once, and the scores are then laid along the diagonals."""
        # Softmax ignores a shift, so the frames further back than `left` can all score 0.
        keys = (self.distance_keys - self.distance_keys[:1]) * q.shape[3] ** -0.5
        scores = torch.einsum("bqhd,pd->bhqp", q, keys.to(q.dtype))
        frames = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
        is_far_ahead = frames - frames[:, None] > self.right
        return torch.where(is_far_ahead, scores[..., -1:], along_diagonals(scores, self.left))


class Convolution(nn.Module):
    def __init__(self, width: int, taps: int, kernels: Kernels):
        super().__init__()
        self.kernels = kernels
        self.norm, self.depthwise_norm = LayerNorm(width, kernels), LayerNorm(width, kernels)
        self.expand, self.contract = (nn.Conv1d(width, outputs, 1, bias=False) for outputs in (2 * width, width))
        self.depthwise = nn.Conv1d(width, width, taps, groups=width, bias=False)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        kernels = self.kernels
        value, gate = kernels.linear(self.norm(x), self.expand.weight.squeeze(2), None).chunk(2, dim=2)
        x = kernels.causal_conv(index_put(value * gate.sigmoid(), ~valid, 0.0), self.depthwise.weight)
        return kernels.linear(F.silu(self.depthwise_norm(x)), self.contract.weight.squeeze(2), None)


class ConformerLayer(nn.Module):
    def __init__(self, config: ModelConfig, settings: ConformerConfig, kernels: Kernels):
        super().__init__()
        self.dropout, width = config.dropout, config.encoder_embed_dim
        self.conv_dropout = settings.get_conv_dropout(config.dropout)
        self.first_feed_forward, self.last_feed_forward = (FeedForward(config, kernels, F.silu) for _ in range(2))
        self.attention_norm, self.norm = LayerNorm(width, kernels), LayerNorm(width, kernels)
        self.attention = RelativeAttention(config, settings, kernels)
        self.convolution = Convolution(width, settings.kernel, kernels)

    def forward(
        self, x: Tensor, valid: Tensor, noise: Noise | None, with_feed_forward: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Maps x [B, T, C] with valid [B, T] to [B, T, C]."""
        x = x + self.first_feed_forward(x, noise and noise.fork(0)) / 2
        x = x + dropout(self.attention(self.attention_norm(x), valid, noise and noise.fork(1)), self.dropout, noise, 2)
        x = x + dropout(self.convolution(x, valid), self.conv_dropout, noise, 3)
        added = self.last_feed_forward(x, noise and noise.fork(4)) / 2
        x = self.norm(x + added)
        return (x, added) if with_feed_forward else x


class Conformer(Stack):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.settings = settings = cast(ConformerConfig, config.section_of("model.stack"))
        self.make_layers(functools.partial(ConformerLayer, config.model, settings, kernels))

    def states(
        self, x: Tensor, valid: Tensor, noise: Noise | None = None, kept_layers: Tensor | None = None
    ) -> Iterator[Tensor]:
        yield (x := dropout(index_put(x, ~valid, 0.0), self.config.dropout, noise, 0))
        for index in range(len(self.layers)):
            yield (x := self.run_layer(index, x, valid, noise, kept_layers))

    def feed_forward_outputs(self, x: Tensor, valid: Tensor) -> Iterator[Tensor]:
        x = next(self.states(x, valid))
        for layer in self.layers:
            x, added = layer(x, valid, None, with_feed_forward=True)
            yield added

    def new_subsampling(self) -> list[nn.Module]:
        probability = self.settings.get_conv_dropout(self.config.dropout)
        return [
            SubsamplingLayer(self.config, probability, self.kernels) for _ in range(self.settings.subsampling_layers)
        ]
