"""The context network: a positional convolution and a stack of transformer layers."""

import collections
import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.model.encoder import Stack
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import LayerNorm, Linear, SelfAttention
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import index_put, pack


class PositionalConv(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__()
        self.kernels, self.groups = kernels, config.conv_pos_groups
        width, taps = config.encoder_embed_dim, config.conv_pos
        direction = torch.randn(width, width // self.groups, taps) * math.sqrt(4 / (taps * width))
        self.direction = nn.Parameter(direction)
        self.magnitude = nn.Parameter(direction.square().sum((0, 1), keepdim=True).sqrt())
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Maps x [B, T, C], which is zero outside `valid` [B, T], to its positional embeddings [B, T, C]."""
        weight = self.kernels.weight_norm(self.direction, self.magnitude)
        return F.gelu(self.kernels.positional_conv(x, weight, self.bias, self.groups))


class TransformerLayer(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        attention: type[SelfAttention] = SelfAttention,
        adapter: nn.Module | None = None,
    ):
        super().__init__()
        self.config, self.kernels = config, kernels
        width = config.encoder_embed_dim
        self.attention = attention(config, kernels)
        self.attention_norm = LayerNorm(width, kernels)
        self.expand = Linear(width, config.encoder_ffn_embed_dim, kernels)
        self.contract = Linear(config.encoder_ffn_embed_dim, width, kernels)
        self.feed_forward_norm = LayerNorm(width, kernels)
        self.adapter = adapter

    def forward(
        self, x: Tensor, valid: Tensor, noise: Noise | None, *shared: Tensor, with_feed_forward: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Maps x [B, T, C] with valid [B, T] to [B, T, C]. Attention gets what the stack has `shared`."""
        if self.config.layer_norm_first:
            x = x + self._attend(self.attention_norm(x), valid, noise, *shared)
            added = self._feed_forward(self.feed_forward_norm(x), noise)
            x = x + added
        else:
            x = self.attention_norm(x + self._attend(x, valid, noise, *shared))
            added = self._feed_forward(x, noise)
            x = self.feed_forward_norm(x + added)
        x = x if self.adapter is None else self.adapter(x)
        return (x, added) if with_feed_forward else x

    def _attend(self, x: Tensor, valid: Tensor, noise: Noise | None, *shared: Tensor) -> Tensor:
        return dropout(self.attention(x, valid, noise and noise.fork(0), *shared), self.config.dropout, noise, 1)

    def _feed_forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        def contract(hidden: Tensor) -> Tensor:
            return self.contract(dropout(hidden, self.config.activation_dropout, noise, 2))

        return dropout(self.kernels.after_activation(contract, self.expand(x)), self.config.dropout, noise, 3)


class Transformer(Stack):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.positional_conv = self.new_positional_conv(config, kernels)
        self.norm = LayerNorm(config.model.encoder_embed_dim, kernels)
        self.make_layers(functools.partial(self.new_layer, config, kernels))

    @staticmethod
    def new_positional_conv(config: Config, kernels: Kernels) -> nn.Module:
        return PositionalConv(config.model, kernels)

    @staticmethod
    def new_layer(config: Config, kernels: Kernels) -> TransformerLayer:
        return TransformerLayer(config.model, kernels)

    def shared(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns what every layer gets beside its input [B, T, C]: nothing, or a bias for attention."""
        return ()

    def states(
        self, x: Tensor, valid: Tensor, noise: Noise | None = None, kept_layers: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yields the states as Stack.states does. The last has a pre-norm model's closing norm."""
        return self._through_layers(self._with_positions(x, valid), valid, noise, kept_layers)

    def encode_only(self, x: Tensor, selection: Tensor, noise: Noise | None, kept_layers: Tensor | None) -> Tensor:
        x = pack(self._with_positions(x, selection.any(1)), selection)
        return collections.deque(self._through_layers(x, selection.any(2), noise, kept_layers), maxlen=1).pop()

    def feed_forward_outputs(self, x: Tensor, valid: Tensor) -> Iterator[Tensor]:
        x, shared = next(self.states(x, valid)), self.shared(x)
        for layer in self.layers:
            x, added = layer(x, valid, None, *shared, with_feed_forward=True)
            yield added

    def _with_positions(self, x: Tensor, valid: Tensor) -> Tensor:
        x = index_put(x, ~valid, 0.0)
        return x + self.positional_conv(x, valid)

    def _through_layers(
        self, x: Tensor, valid: Tensor, noise: Noise | None, kept_layers: Tensor | None
    ) -> Iterator[Tensor]:
        config, shared = self.config, self.shared(x)
        x = dropout(x if config.layer_norm_first else self.norm(x), config.dropout, noise, 0)
        for index in range(len(self.layers)):
            yield x
            x = self.run_layer(index, x, valid, noise, kept_layers, *shared)
        yield self.norm(x) if config.layer_norm_first else x
