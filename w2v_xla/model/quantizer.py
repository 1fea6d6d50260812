"""Product quantization with a straight-through Gumbel softmax."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from w2v_xla.config import ModelConfig
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import index_put, one_hot, sum_per_micro_batch


class Perplexities(NamedTuple):
    """Holds a quantizer's perplexities. Each is [G], summed over the codebooks."""

    code: Tensor  # of the most likely codes
    prob: Tensor  # of the mean distribution: the diversity loss raises it


class Quantized(NamedTuple):
    vectors: Tensor  # [B, N, code_dim]
    codes: Tensor  # [B, N, groups]
    perplexities: Perplexities


class GumbelQuantizer(nn.Module):
    def __init__(self, input_dim: int, code_dim: int, config: ModelConfig):
        super().__init__()
        self.groups, self.codes = config.latent_groups, config.latent_vars
        self.codebook = nn.Parameter(torch.rand(1, self.groups * self.codes, code_dim // self.groups))
        self.projection = nn.Linear(input_dim, self.groups * self.codes)
        nn.init.normal_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(
        self, x: Tensor, counted: Tensor, micro_batches: int, temperature: Tensor | float, noise: Noise | None
    ) -> Quantized:
        """Quantizes x [B, N, C]. Only `counted` [B, N] frames enter perplexities. Without noise, the best code wins."""
        logits = self.projection(x).float().unflatten(2, (self.groups, self.codes))
        codes = logits.argmax(-1).int()
        choice = one_hot(codes, self.codes).float()
        perplexities = Perplexities(
            code=_perplexity(choice, counted, micro_batches),
            prob=_perplexity(logits.softmax(-1), counted, micro_batches),
        )
        if noise is not None:
            noisy = logits + noise.gumbel(*logits.shape[1:])
            codes, soft = noisy.argmax(-1).int(), (noisy / temperature).softmax(-1)
            choice = one_hot(codes, self.codes).float() + (soft - soft.detach())
        return Quantized(self.look_up(choice), codes, perplexities)

    def look_up(self, choice: Tensor) -> Tensor:
        """Maps one-hot choices [..., groups, codes] to their vectors [..., code_dim]."""
        books = self.codebook.reshape(self.groups, self.codes, -1)
        return torch.cat([choice[..., group, :] @ books[group] for group in range(self.groups)], dim=-1)


def _perplexity(probabilities: Tensor, counted: Tensor, micro_batches: int) -> Tensor:
    """Maps probabilities [B, N, groups, codes] to the perplexity [G] of each micro-batch's mean."""
    frames = sum_per_micro_batch(counted.float(), micro_batches).clamp(min=1)
    mean = sum_per_micro_batch(index_put(probabilities, ~counted, 0.0), micro_batches) / frames[:, None, None]
    return (-(mean * (mean + 1e-7).log()).sum(-1)).exp().sum(-1)
