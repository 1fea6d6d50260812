"""Tensors that are read or made only when they are wanted, so that a model's state is never on the host all at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A block of a tensor: a range for each dimension.
Region = tuple[range, ...]


@dataclass(frozen=True)
class LazyTensor:
    shape: torch.Size
    dtype: torch.dtype
    load: Callable[[Region], Tensor]  # gives a host tensor that nothing else holds


Source = Tensor | LazyTensor


def read(source: Source, region: Region | None = None) -> Tensor:
    """Reads `region` of a source, or by default all of it. All of a Tensor is that very tensor."""
    region = whole(source.shape) if region is None else region
    return source.load(region) if isinstance(source, LazyTensor) else cut(source, region)


def mapped(source: Source, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> LazyTensor:
    """Applies `change` lazily. It must work element by element and give `dtype`, which by default is the source's."""
    return LazyTensor(source.shape, dtype or source.dtype, lambda region: change(read(source, region)))


def zeros(shape: torch.Size) -> LazyTensor:
    return LazyTensor(shape, torch.float32, lambda region: torch.zeros(shape_of(region)))


def whole(shape: Sequence[int]) -> Region:
    return tuple(range(size) for size in shape)


def shape_of(region: Region) -> torch.Size:
    return torch.Size(map(len, region))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)


def cut(tensor: Tensor, region: Region) -> Tensor:
    """A part is copied, as a view would keep the rest alive."""
    if shape_of(region) == tensor.shape:
        return tensor
    return tensor[slices(region)].clone(memory_format=torch.contiguous_format)


def overlap(first: Region, second: Region) -> Region:
    """Returns the region that two regions share. It has an empty range if there is none."""
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))


def within(region: Region, outer: Region) -> Region:
    """Returns `region`, counted from the start of `outer`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer))
