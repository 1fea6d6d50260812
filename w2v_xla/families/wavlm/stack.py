"""One table gives every layer a bias for each distance. Each layer scales it by a gate on the query's frame."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.families.wav2vec2.transformer import Transformer, TransformerLayer
from w2v_xla.families.wavlm.settings import WavLmConfig
from w2v_xla.model.encoder import Stack
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import BiasedAttention, Linear
from w2v_xla.model.ops import along_diagonals, one_hot


class GatedAttention(BiasedAttention):
    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__(config, kernels)
        self.gates = Linear(config.encoder_embed_dim // self.heads, 8, kernels)
        self.gate_scale = nn.Parameter(torch.ones(1, self.heads, 1, 1))

    def score_bias(self, x: Tensor, q: Tensor, *shared: Tensor) -> Tensor:
        (by_distance,) = shared  # [1, heads, T, T]
        logits = self.gates(x.reshape(len(x), -1, self.gates.in_features)).unflatten(1, (-1, self.heads))
        first, second = logits.float().unflatten(3, (2, 4)).sum(4).sigmoid().transpose(1, 2).chunk(2, dim=3)
        return (first * (second * self.gate_scale - 1) + 2) * by_distance


class WavLmTransformer(Transformer):
    encode_only = Stack.encode_only  # Packing the frames would change their distances.

    def __init__(self, config: Config, kernels: Kernels):
        super().__init__(config, kernels)
        self.settings = cast(WavLmConfig, config.section_of("model.stack"))
        self.distance_bias = nn.Parameter(torch.randn(self.settings.buckets, config.model.encoder_attention_heads))

    @staticmethod
    def new_layer(config: Config, kernels: Kernels) -> TransformerLayer:
        return TransformerLayer(config.model, kernels, GatedAttention)

    def shared(self, x: Tensor) -> tuple[Tensor, ...]:
        frames = x.shape[1]
        groups = self._groups(torch.arange(1 - frames, frames, dtype=torch.int32, device=x.device))
        # A sum, as XLA would gather, and a TPU's product would round.
        biases = (one_hot(groups, self.settings.buckets) * self.distance_bias.T[:, None]).sum(2)
        return (along_diagonals(biases[None, :, None].expand(-1, -1, frames, -1), frames - 1),)

    def _groups(self, distances: Tensor) -> Tensor:
        """Each direction has half of the groups: half of those for one distance each, and the rest ever wider."""
        each_way = self.settings.buckets // 2
        exact, size = each_way // 2, distances.abs()
        share = (size.clamp(min=exact).float() / exact).log() / math.log(self.settings.max_distance / exact)
        wide = (exact + share * (each_way - exact)).int().clamp(max=each_way - 1)
        return torch.where(size < exact, size, wide) + (distances > 0).int() * each_way
