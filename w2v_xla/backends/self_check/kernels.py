"""A small piece of work for each kernel and for Adam, in awkward sizes and with padding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from w2v_xla.backends.adam import Rates
from w2v_xla.backends.base import DTYPES, Backend
from w2v_xla.config import Config
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import length_mask

_FRAMES = 37
_LENGTHS = torch.tensor([_FRAMES, 20, 0], dtype=torch.int32)  # An unreadable file makes an empty row.
_STRETCH = 4  # To span several of a GPU's blocks.
_WIDE = 256  # The CPU has forms of its own only from here on.


class _Plain(Kernels):
    def recompute(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """PyTorch's checkpointing does not run on every device that has its own."""
        return function(*args)


@dataclass
class Sample:
    call: Callable[..., Tensor]  # of the kernels, and then of all the tensors below
    activations: Sequence[tuple[int, ...]] = ()  # Shapes. These are in the run's precision.
    weights: Sequence[tuple[int, ...]] = ()  # These are in fp32.
    constants: Sequence[Tensor] = ()

    def run(self, backend: Backend, kernels: Kernels) -> list[Tensor]:
        """Returns the value and the gradients, on the host."""
        generator = torch.Generator().manual_seed(0)
        inputs = [backend.put(torch.randn(shape, generator=generator)) for shape in (*self.activations, *self.weights)]

        def work(*constants: Tensor) -> tuple[Tensor, ...]:
            leaves, count = [x.requires_grad_() for x in inputs], len(self.activations)
            with backend.autocast():
                activations = [x.to(DTYPES[backend.precision]) for x in leaves[:count]]
                value = self.call(kernels, *activations, *leaves[count:], *constants).float()
            value.backward(backend.put(torch.randn(value.shape, generator=generator)))
            return value.detach(), *(cast(Tensor, x.grad) for x in leaves)

        return backend.fetch(backend.compiler.plain().graph(work)(*map(backend.put, self.constants)))

    def run_plainly(self, backend: Backend) -> list[Tensor]:
        """Runs the plain form, on the host if the device cannot: that may be why it has another."""
        try:
            return self.run(backend, _Plain())
        except RuntimeError:
            return self.run(Backend(torch.device("cpu")), _Plain())


def samples(kernels: Kernels, config: Config) -> dict[str, Sample]:
    """Returns a sample for each kernel in use that is not the plain one. A kernel follows those that it may call."""
    model, rows = config.model, (len(_LENGTHS), _FRAMES)
    width = 2 * model.encoder_embed_dim // model.encoder_attention_heads
    heads = [(*rows, 2, width // 2)] * 3
    shared_dropout = 0.0 if kernels.draws_attention_dropout else model.attention_dropout
    labels = torch.tensor([[1, 2, 2, 5, 1], [3, 4, 0, 0, 0], [0] * 5], dtype=torch.int32)
    every = {
        "recompute": Sample(lambda k, x, w: k.recompute(lambda y: (y @ w / 4).tanh(), x), [(*rows, 16)], [(16, 8)]),
        "conv": Sample(lambda k, *x: k.conv(*x, 2), [(1, 9, _WIDE)], [(_WIDE, _WIDE, 3), (_WIDE,)]),
        "linear": Sample(lambda k, *x: k.linear(*x), [(2, 5, _WIDE)], [(_WIDE, _WIDE), (_WIDE,)]),
        "after_activation": Sample(lambda k, x, w: k.after_activation(lambda y: y @ w, x), [(*rows, 16)], [(16, 8)]),
        "first_conv": Sample(lambda k, *x: k.first_conv(*x), [(2, 1, _FRAMES, 10)], [(2, 10, 24), (24,)]),
        "positional_conv": Sample(lambda k, *x: k.positional_conv(*x, 2), [(*rows, 16)], [(16, 8, 6), (16,)]),
        "causal_conv": Sample(lambda k, *x: k.causal_conv(*x), [(*rows, 16)], [(16, 1, 7)]),
        "layer_norm": Sample(lambda k, *x: k.layer_norm(*x), [(*rows, 48)], [(48,), (48,)]),
        "weight_norm": Sample(lambda k, *x: k.weight_norm(*x), weights=[(16, 8, 6), (1, 1, 6)]),
        "attention": Sample(functools.partial(_attention, shared_dropout), heads, constants=[_LENGTHS]),
        "biased_attention": Sample(
            functools.partial(_biased_attention, model.attention_dropout),
            [*heads, (len(_LENGTHS), 2, _FRAMES, _FRAMES)],
            constants=[_LENGTHS],
        ),
        "self_attention": Sample(
            functools.partial(_self_attention, shared_dropout),
            [(len(_LENGTHS), _STRETCH * _FRAMES, width)],
            [(3 * width, width), (3 * width,)],
            [_STRETCH * _LENGTHS],
        ),
        "layer_drop": Sample(_layer_drop, [(*rows, 16)], [(16,)], [_LENGTHS]),
        "ctc": Sample(_ctc, [(*rows, 6)], constants=[_LENGTHS, labels, (labels > 0).sum(1, dtype=torch.int32)]),
    }
    used = {"recompute": model.checkpoint_activations, "ctc": config.needs_transcripts}
    return {
        name: sample
        for name, sample in every.items()
        if getattr(type(kernels), name) is not getattr(Kernels, name) and used.get(name, True)
    }


def _attention(dropout: float, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """Attends, and zeroes the padding: what a kernel gives there does not matter, if it is finite."""
    valid = length_mask(lengths, _FRAMES)
    return kernels.attention(q, k, v, valid, dropout, Noise(lengths)) * valid[..., None, None]


def _biased_attention(
    dropout: float, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, lengths: Tensor
) -> Tensor:
    valid = length_mask(lengths, _FRAMES)
    return kernels.biased_attention(q, k, v, valid, dropout, Noise(lengths), bias) * valid[..., None, None]


def _self_attention(
    dropout: float, kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor
) -> Tensor:
    valid, weights = length_mask(lengths, x.shape[1]), (weight * x.shape[2] ** -0.5).chunk(3)
    return kernels.self_attention(x, weights, bias.chunk(3), 2, valid, dropout, Noise(lengths)) * valid[..., None, None]


def _layer_drop(kernels: Kernels, x: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    def layer(x: Tensor, valid: Tensor, noise: Noise | None) -> Tensor:
        return dropout(x * weight * valid[..., None], 0.5, noise, 0)

    return kernels.layer_drop(
        layer, x, length_mask(lengths, _FRAMES), Noise(lengths), torch.tensor([True, False, True])
    )


def _ctc(kernels: Kernels, logits: Tensor, lengths: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
    return kernels.ctc(logits, length_mask(lengths, _FRAMES), labels, label_lengths)


def without(kernels: Kernels, name: str) -> Kernels:
    """Returns the same kernels, but for the plain form of one."""
    return kernels.using(__class__=type(type(kernels).__name__, (type(kernels),), {name: getattr(_Plain, name)}))


def price(name: str) -> str:
    """Returns the end of a sentence that says what a kernel's plain form costs."""
    return {
        "recompute": ", so model.checkpoint_activations saves no memory",
        "attention": ", with more time and memory",
        "ctc": ", so each step waits for the host",
    }.get(name, ", a little more slowly")


def move_a_little(backend: Backend, config: Config, adam: Callable[..., None]) -> list[Tensor]:
    """Takes three steps with this form of Adam, and returns the weights and the moments."""
    generator = torch.Generator().manual_seed(0)

    def drawn(scale: float) -> list[Tensor]:
        return [backend.put(scale * torch.randn(shape, generator=generator)) for shape in ((37, 5), (3,))]

    weights, first_moments, second_moments = drawn(1), drawn(0), drawn(0)
    for applied in (1, 0, 1):
        rates = Rates(*backend.put(torch.tensor([applied, applied / 4, 0.5, 0.25])))
        adam(weights, drawn(1 if applied else torch.nan), first_moments, second_moments, rates, config.optimizer)
    return backend.fetch([*weights, *first_moments, *second_moments])
