"""What CUDA's flash attention by lengths computes, without dropout, so that the code around it can run on a CPU."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _sequences(borders: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """From [frames, heads, D] to each sequence's [heads, frames, D], in fp32."""
    for start, stop in itertools.pairwise(borders.tolist()):
        yield [x[start:stop].transpose(0, 1).float() for x in tensors]


def _joined(sequences: Any, like: Tensor) -> Tensor:
    return torch.cat([x.transpose(0, 1) for x in sequences]).to(like.dtype).contiguous()


def _weights(q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[2] ** -0.5).softmax(2)


def _backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Any, __: Any, borders: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, ...]:
    gradients = []
    for of_output, queries, keys, values in _sequences(borders, gradient, q, k, v):
        weights, of_weights = _weights(queries, keys), of_output @ values.mT
        of_scores = weights * (of_weights - (weights * of_weights).sum(2, keepdim=True)) * q.shape[2] ** -0.5
        gradients.append((of_scores @ keys, of_scores.mT @ queries, weights.mT @ of_output))
    return tuple(_joined(each, q) for each in zip(*gradients))


@contextlib.contextmanager
def standing_in() -> Iterator[list[list[int]]]:
    """Gives the borders of each call so far."""
    calls = []

    def forward(q: Tensor, k: Tensor, v: Tensor, borders: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...]:
        calls.append(borders.tolist())
        output = _joined((_weights(*x[:2]) @ x[2] for x in _sequences(borders, q, k, v)), q)
        state = (torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
        return output, torch.zeros(q.shape[1], q.shape[0]), *state, q.new_empty(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    try:
        yield calls
    finally:
        library._destroy()
