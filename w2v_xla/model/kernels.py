"""The few operations whose best form differs by device, in their plain form. Backends override some."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from w2v_xla.model.noise import Noise, attention_words, kept
from w2v_xla.model.ops import index_put, without_autocast

NORM_EPS = 1e-5
# Finite, so that a row with nothing to attend to gives no NaN, and within fp16's range.
MASKED_SCORE = -3e4

Attention = Callable[[Tensor, Tensor, Tensor, Tensor, float, Noise | None], Tensor]
Function = Callable[[Tensor], Tensor]
Layer = Callable[[Tensor, Tensor, Noise | None], Tensor]


class Kernels:
    draws_attention_dropout = False  # from the device's generator, so that its masks are not the plain form's
    faster_attention: Attention | None = None  # what training uses in place of `attention`

    def using(self, **others: Any) -> "Kernels":
        """Returns a copy that has these attributes in place of its own."""
        kernels = copy.copy(self)
        for name, value in others.items():
            setattr(kernels, name, value)
        return kernels

    def encoder_chunks(self, frames: int) -> int:
        """Returns how many rows the feature encoder cuts each clip into."""
        return 1

    def encoder_passes(self, values: int) -> int:
        """Returns the number of passes that the feature encoder makes, if its first layer gives this many values."""
        return 1

    def layer_drop(self, layer: Layer, x: Tensor, valid: Tensor, noise: Noise | None, kept: Tensor) -> Tensor:
        """Returns the layer's output for the rows in `kept` [B], and x [B, T, C] for the others.

        These are computed and discarded, as skipping them would make a graph for each choice of layers.
        """
        return index_put(x, kept.to(x.device, non_blocking=True), layer(x, valid, noise))

    def self_attention(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        heads: int,
        valid: Tensor,
        dropout: float,
        noise: Noise | None,
    ) -> Tensor:
        """Attends over x [B, T, C], given the weights and biases that make Q, K and V. Returns [B, T, heads, D]."""
        q, k, v = (self.linear(x, weight, bias).unflatten(2, (heads, -1)) for weight, bias in zip(weights, biases))
        faster = None if noise is None else self.faster_attention
        return (faster or self.attention)(q, k, v, valid, dropout, noise)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None) -> Tensor:
        """Attends over q, k and v [B, T, heads, D], for the keys in `valid` [B, T]. Returns [B, T, heads, D]."""
        return plain_attention(q, k, v, valid, dropout, noise)

    def biased_attention(
        self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None, bias: Tensor
    ) -> Tensor:
        """Attends likewise, with `bias` [B, heads, T, T] added to the scores."""
        return plain_attention(q, k, v, valid, dropout, noise, bias)

    def weight_norm(self, direction: Tensor, magnitude: Tensor) -> Tensor:
        """Scales each tap of `direction` [out, in, taps] to the norm that `magnitude` [1, 1, taps] gives."""
        return direction * (magnitude * direction.float().square().sum((0, 1), keepdim=True).rsqrt())

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Normalises the last dimension in fp32, and returns the result in x's type."""
        with without_autocast(x):
            return F.layer_norm(x.float(), weight.shape, weight, bias, NORM_EPS).to(x.dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def after_activation(self, layer: Function, x: Tensor, activation: Function = F.gelu) -> Tensor:
        return layer(activation(x))

    def first_conv(self, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Maps windows [B, chunks, W, K], by each row's weight [B, K, C], to [B x chunks, W, C]."""
        x = torch.einsum("bnwk,bkc->bnwc", windows, weight).flatten(0, 1)
        return x if bias is None else x + bias.to(x.dtype)

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        """Convolves x [B, T, in] to [B, T', out], without padding."""
        return channels_last_conv(x, weight, bias, stride=stride)

    def positional_conv(self, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
        """Convolves x [B, T, C] to [B, T, C], with zeros past both ends."""
        return channels_last_conv(x, weight, bias, padding=weight.shape[2] // 2, groups=groups)[:, : x.shape[1]]

    def causal_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolves each channel of x [B, T, C] with its own taps [C, 1, K], over a frame and those before it."""
        padded, frames, taps = F.pad(x.float(), (0, 0, weight.shape[2] - 1, 0)), x.shape[1], weight.flatten(1).T
        return functools.reduce(torch.add, (padded[:, n : n + frames] * tap for n, tap in enumerate(taps))).to(x.dtype)

    def ctc(self, logits: Tensor, valid: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
        """Returns each row's fp32 loss [B], from logits [B, T, V], valid [B, T], labels [B, L] and their lengths [B].

        The blank is 0. A row whose labels cannot be aligned with its frames has no loss and no gradient.
        """
        scores = logits.float().log_softmax(2).transpose(0, 1)
        losses = F.ctc_loss(scores, labels.long(), valid.sum(1), label_lengths, reduction="none", zero_infinity=True)
        return torch.where(valid.any(1), losses, 0.0)  # TorchTPU gives an empty row the loss of one frame.

    def recompute(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Calls `function(*args)`, and again in the backward pass, so that its intermediate values need not be kept."""
        if not torch.is_grad_enabled():
            return function(*args)
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None, bias: Tensor | None = None
) -> Tensor:
    """Attends over q, k and v [B, T, heads, D], with `bias` [B, heads, T, T] added to the scores."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[3] ** -0.5, k)
    scores = scores if bias is None else scores + bias.to(scores.dtype)
    weights = (scores + padding_bias(valid, scores.dtype)).softmax(-1)
    if words := attention_words(noise if dropout else None, q.shape[2], q.shape[1]):
        weights, v = torch.where(kept(words[0], words[1], dropout), weights, 0.0), v / (1 - dropout)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def padding_bias(valid: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns valid [B, T] into a bias [B, 1, 1, T] to add to attention's scores."""
    return (~valid[:, None, None]).to(dtype) * MASKED_SCORE


def channels_last_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0, groups: int = 1
) -> Tensor:
    """conv1d would copy x into [B, C, T] and back; conv2d takes channels-last memory as it is."""
    y = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight[:, :, None], bias, (1, stride), (0, padding), 1, groups)
    return y.permute(0, 2, 3, 1).squeeze(1)


def positional_conv_by_group(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """Computes Kernels.positional_conv as one convolution for each group."""
    x = F.pad(x, (0, 0, weight.shape[2] // 2, (weight.shape[2] - 1) // 2))
    parts = zip(x.chunk(groups, 2), weight.chunk(groups), bias.chunk(groups))
    return torch.cat([channels_last_conv(*part) for part in parts], dim=2)
