"""Modules that stacks and heads share. Each runs in the form that the device's kernels give it."""

from torch import Tensor, nn

from w2v_xla.config import ModelConfig
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise


class Linear(nn.Linear):
    """This linear layer has BERT's initialisation."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels):
        super().__init__(inputs, outputs)
        self.kernels = kernels

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def __init__(self, channels: int, kernels: Kernels):
        super().__init__(channels)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.weight, self.bias)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__()
        self.kernels, self.heads, self.dropout = kernels, config.encoder_attention_heads, config.attention_dropout
        width = config.encoder_embed_dim
        self.query, self.key, self.value, self.output = (Linear(width, width, kernels) for _ in range(4))

    def forward(self, x: Tensor, valid: Tensor, noise: Noise | None) -> Tensor:
        """Maps x [B, T, C] to [B, T, C]."""
        weights, biases = zip(*((part.weight, part.bias) for part in (self.query, self.key, self.value)))
        heads = self.kernels.self_attention(x, weights, biases, self.heads, valid, self.dropout, noise)
        return self.output(heads.flatten(2))


class BiasedAttention(SelfAttention):
    """It adds `score_bias` to the scores: the bias that the stack shares, unless a subclass makes another."""

    def forward(self, x: Tensor, valid: Tensor, noise: Noise | None, *shared: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(2, (self.heads, -1)) for part in (self.query, self.key, self.value))
        heads = self.kernels.biased_attention(q, k, v, valid, self.dropout, noise, self.score_bias(x, q, *shared))
        return self.output(heads.flatten(2))

    def score_bias(self, x: Tensor, q: Tensor, *shared: Tensor) -> Tensor:
        """Returns [B, heads, T, T], from x [B, T, C], its queries [B, T, heads, D] and what the stack shares."""
        (bias,) = shared
        return bias.expand(len(x), self.heads, -1, -1)
