"""Attention on the CPU with dropout or a learned bias, neither of which its fused kernel takes.

The weights are made a few heads at a time, so that they stay in the cache, and again for the gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from w2v_xla.model.kernels import padding_bias
from w2v_xla.model.noise import Noise, Words, attention_words, kept

_HEADS_AT_ONCE = 4


def attention_in_pieces(
    q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None, bias: Tensor | None = None
) -> Tensor:
    """Computes what plain_attention does."""
    words = attention_words(noise if dropout else None, q.shape[2], q.shape[1])
    q, k, v = (x.transpose(1, 2) for x in (q * q.shape[3] ** -0.5, k, v / (1 - dropout) if words else v))
    return _InPieces.apply(q, k, v, valid, bias, dropout, words).transpose(1, 2)


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, bias: Tensor | None, dropout: float, words: Words
    ) -> Tensor:
        """Maps scaled q and v, and k, all [B, heads, T, D], to [B, heads, T, D]. `words` are those of `kept`."""
        ctx.dropout = dropout
        ctx.save_for_backward(q, k, v, valid, bias, *words)
        output = torch.empty_like(v)
        for piece, _, dropped in _weights(q, k, valid, bias, dropout, *words):
            output[piece] = dropped @ v[piece]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, valid, bias, *words = ctx.saved_tensors
        of_q, of_k, of_v = map(torch.empty_like, (q, k, v))
        of_bias = None if bias is None else torch.empty_like(bias)
        for piece, weights, dropped in _weights(q, k, valid, bias, ctx.dropout, *words):
            of_v[piece] = dropped.mT @ gradient[piece]
            of_scores = (gradient[piece] @ v[piece].mT).mul_(dropped)
            of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)  # Softmax's backward pass.
            of_q[piece], of_k[piece] = of_scores @ k[piece], of_scores.mT @ q[piece]
            if of_bias is not None:
                of_bias[piece] = of_scores
        return of_q, of_k, of_v, None, of_bias, None, None


def _weights(
    q: Tensor, k: Tensor, valid: Tensor, bias: Tensor | None, dropout: float, *words: Tensor
) -> Iterator[tuple[tuple[int, slice], Tensor, Tensor]]:
    """Yields each piece's row and heads, and its weights [heads, T, T] before and after dropout."""
    for row, padding in enumerate(padding_bias(valid, q.dtype)):
        for head in range(0, q.shape[1], _HEADS_AT_ONCE):
            piece = row, slice(head, head + _HEADS_AT_ONCE)
            added = padding if bias is None else padding + bias[piece]
            dropped = weights = torch.baddbmm(added, q[piece], k[piece].mT).softmax(-1)
            if words:
                # By way of bytes, as kernels that read booleans are several times slower. Inductor cannot compile that.
                mask = kept(words[0][piece], words[1][row], dropout)
                mask = mask if torch.compiler.is_compiling() else mask.view(torch.uint8)
                dropped = mask.to(weights.dtype).mul_(weights)
            yield piece, weights, dropped
