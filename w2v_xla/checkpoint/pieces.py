"""A tensor that several processes hold is stored in pieces, each named for its place: `weight[0:160,0:1280]`."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from w2v_xla.lazy import LazyTensor, Region, overlap, read, shape_of, slices, whole, within


def piece_name(name: str, region: Region, shape: torch.Size) -> str:
    if region == whole(shape):
        return name
    return f"{name}[{','.join(f'{span.start}:{span.stop}' for span in region)}]"


def is_piece(name: str) -> bool:
    return name.endswith("]")


def join_pieces(stored: Iterable[tuple[str, LazyTensor]]) -> dict[str, LazyTensor]:
    """Joins pieces into whole tensors, of which any region can be read. Raises ValueError if one has a gap."""
    pieces: dict[str, dict[Region, LazyTensor]] = defaultdict(dict)
    for key, piece in stored:
        name, _, place = key.removesuffix("]").partition("[")
        region = tuple(range(*map(int, span.split(":"))) for span in place.split(",")) if place else whole(piece.shape)
        pieces[name][region] = piece
    return {name: _joined(name, of_one) for name, of_one in pieces.items()}


def _joined(name: str, pieces: dict[Region, LazyTensor]) -> LazyTensor:
    shape = torch.Size(max(span.stop for span in spans) for spans in zip(*pieces))
    if sum(piece.shape.numel() for piece in pieces.values()) != shape.numel():
        raise ValueError(f"a piece of {name} is missing")
    first, *others = pieces.values()
    return LazyTensor(shape, first.dtype, functools.partial(_load, pieces, first.dtype)) if others else first


def _load(pieces: dict[Region, LazyTensor], dtype: torch.dtype, region: Region) -> Tensor:
    shares = {place: shared for place in pieces if all(shared := overlap(place, region))}
    if list(shares.values()) == [region]:  # As when a run resumes on the same layout.
        (place,) = shares
        return read(pieces[place], within(region, place))
    result = torch.empty(shape_of(region), dtype=dtype)
    for place, shared in shares.items():
        result[slices(within(shared, region))] = read(pieces[place], within(shared, place))
    return result
