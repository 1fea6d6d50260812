"""Tensors in files, one at a time. The safetensors library writes only what is all in memory, and opens no URL."""

import functools
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import IO

import torch
from torch import Tensor

from w2v_xla import storage
from w2v_xla.errors import W2vError
from w2v_xla.lazy import LazyTensor, Region, Source, read, shape_of

_TYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_BLOCK = 2**22


class TensorFile:
    """Reads tensors from a file that holds their raw numbers."""

    def __init__(self, path: str):
        self.path = path
        self.size = storage.size(path) or 0

    def tensor(
        self, start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], end: int
    ) -> LazyTensor:
        """Returns the tensor from byte `start`, with `strides` in elements. Raises ValueError if it passes `end`."""
        if not all(type(number) is int and number >= 0 for number in (start, *shape, *strides)):
            raise ValueError("a tensor's place or shape is not one")
        if start + _span(shape, strides) * dtype.itemsize > min(end, self.size):
            raise ValueError("a tensor's numbers are not all there")

        def load(region: Region) -> Tensor:
            first = sum(span.start * stride for span, stride in zip(region, strides))
            # PyTorch's own memory, for its alignment: BLAS may round otherwise elsewhere, and a resume is exact.
            memory = torch.empty(_span(shape_of(region), strides), dtype=dtype)
            self._fill(memory, start + first * dtype.itemsize)
            return memory.as_strided(shape_of(region), tuple(strides)).contiguous()

        return LazyTensor(torch.Size(shape), dtype, load)

    def _fill(self, memory: Tensor, start: int) -> None:
        with storage.client_errors(self.path):
            if storage.is_url(self.path):
                self._remote.seek(start)
                count = self._remote.readinto(raw_bytes(memory))  # type: ignore[attr-defined]
            else:  # Not kept open: a checkpoint can have more files than a process may hold.
                with open(storage.absolute(self.path), "rb") as file:
                    file.seek(start)
                    count = file.readinto(raw_bytes(memory))
        if count != memory.nbytes:
            raise W2vError(f"{self.path} was cut short while it was being read. Run the same command again.")

    @functools.cached_property
    def _remote(self) -> IO[bytes]:
        """Opens a URL with read-ahead, so that the small tensors after a large one cost no request."""
        return storage.open_binary(self.path, block_size=_BLOCK)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Counts the elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def open_safetensors(path: str) -> dict[str, LazyTensor]:
    """Returns a file's tensors, to be read when they are wanted. Raises ValueError for a file that is not whole."""
    with storage.open_binary(path, cache_type="none") as opened, storage.client_errors(path):
        length = int.from_bytes(opened.read(8), "little")
        header = opened.read(length) if length <= _LONGEST_HEADER else b""
    file, first, tensors = TensorFile(path), 8 + length, {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                (start, end), dtype, shape = entry["data_offsets"], _TYPES[entry["dtype"]], entry["shape"]
                tensors[name] = file.tensor(first + start, dtype, shape, contiguous_strides(shape), first + end)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        raise ValueError("it does not begin with a safetensors header") from None
    return tensors


def write_safetensors(file: IO[bytes], tensors: Mapping[str, Source]) -> dict[str, int]:
    """Writes the tensors one at a time, and returns what `size_and_checksum` will give for the file."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.shape.numel() * tensor.dtype.itemsize
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # Aligns the numbers, for readers that map the file.
    header = len(header).to_bytes(8, "little") + header
    file.write(header)
    crc = zlib.crc32(header)
    for tensor in tensors.values():
        content = raw_bytes(read(tensor))
        file.write(content)
        crc = zlib.crc32(content, crc)
    return {"bytes": len(header) + end, "crc32": crc}


def size_and_checksum(path: str) -> dict[str, int]:
    size = crc = 0
    with storage.open_binary(path) as file, storage.client_errors(path):
        while block := file.read(_BLOCK):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}
