"""The forms of the model's kernels that suit a TPU, under either runtime.

Attention moves as few [B, heads, T, T] tensors through the memory as it can. A product is cheaper than reading its
result back, so the scores are computed three times and never stored. The barriers keep the compiler from merging the
three, and name the only tensors of that size that it should write.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from w2v_xla.model.kernels import Kernels, padding_bias
from w2v_xla.model.noise import Noise, Words, attention_words, kept

# Gives copies that the compiler cannot see through.
Barrier = Callable[..., list[Tensor]]


class TpuForms(Kernels):
    barrier: Barrier

    def encoder_chunks(self, frames: int) -> int:
        """A TPU's convolution fills its registers along the batch, which a few long rows would leave mostly empty."""
        return 16

    def attention(self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None) -> Tensor:
        _, frames, heads, width = q.shape
        words = attention_words(noise if dropout else None, heads, frames)
        return RecomputedAttention.apply(self.barrier, q * width**-0.5, k, v, valid, dropout if words else 0.0, words)


def _scores(q: Tensor, k: Tensor, valid: Tensor) -> Tensor:
    """Returns attention's scores [B, heads, T, T] in fp32."""
    return torch.einsum("bqhd,bkhd->bhqk", q, k).float() + padding_bias(valid, torch.float32)


def _by_frame(x: Tensor) -> Tensor:
    """Turns [B, heads, T, 1] into [B, T, heads, 1], or back."""
    return x.transpose(1, 2)


class RecomputedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, barrier: Barrier, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, words: Words
    ) -> Tensor:
        """Maps scaled q, k and v, all [B, T, heads, D], to [B, T, heads, D]. `words` are those of `kept`, or none."""
        peak, q = barrier(_scores(q, k, valid).amax(-1, keepdim=True), q)
        weights = (_scores(q, k, valid) - peak).exp()
        total = weights.sum(-1, keepdim=True)
        if words:
            weights = weights.masked_fill(~kept(words[0], words[1], dropout), 0.0)
        weights, total = barrier(weights.to(v.dtype), total)
        # Normalised after the product, where there are D values to divide and not T.
        output = torch.einsum("bhqk,bkhd->bqhd", weights, v) * _by_frame(1 / ((1 - dropout) * total))
        output = output.to(v.dtype)
        ctx.barrier, ctx.dropout = barrier, dropout
        ctx.save_for_backward(q, k, v, valid, output, peak, total, *words)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, valid, output, peak, total, *words = ctx.saved_tensors
        barrier = ctx.barrier
        gradient, q, *words = barrier(gradient, q, *words)
        weights = (_scores(q, k, valid) - (peak + total.log())).exp()
        if words:  # The sign carries the dropout mask, so that one tensor holds both.
            weights = torch.where(kept(words[0], words[1], ctx.dropout), weights, -weights)
        (weights,) = barrier(weights.to(v.dtype))
        # Softmax's backward pass needs the sum of weights x their gradient, which equals this smaller sum.
        mean = _by_frame((gradient.float() * output.float()).sum(-1, keepdim=True))
        gradient = gradient * (1 / (1 - ctx.dropout))
        of_weights = torch.einsum("bqhd,bkhd->bhqk", gradient, v).float()
        (of_scores,) = barrier((weights * torch.where(weights > 0, of_weights - mean, mean)).to(v.dtype))
        return (
            None,
            torch.einsum("bhqk,bkhd->bqhd", of_scores, k),
            torch.einsum("bhqk,bqhd->bkhd", of_scores, q),
            torch.einsum("bhqk,bqhd->bkhd", weights.relu(), gradient),
            *[None] * 3,
        )
