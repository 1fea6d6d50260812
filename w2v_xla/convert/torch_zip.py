"""torch.save's zip archives, a tensor at a time: torch.load and torch.save have all of them in memory or mapped."""

import collections
import io
import pickle
import struct
import zipfile
from typing import IO, Any, NamedTuple

import torch

from w2v_xla import torch_private
from w2v_xla.checkpoint.tensor_files import contiguous_strides, raw_bytes
from w2v_xla.lazy import LazyTensor, Source, read

# What a pickle calls the memory of each type.
MEMORY_TYPES = {
    **{"DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16},
    **{"BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32},
}
_HEADER_BYTES, _ZIP64_BYTES, _ALIGNMENT = 30, 20, 64


def is_readable_in_place(archive: zipfile.ZipFile) -> bool:
    """Says whether an archive is uncompressed and little-endian, as torch.save leaves it on most machines."""
    members = archive.infolist()
    is_plain = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    return is_plain and all(archive.read(each) == b"little" for each in members if each.filename.endswith("/byteorder"))


def content_start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Only a member's own header has the length of the padding before its content."""
    file.seek(member.header_offset + _HEADER_BYTES - 4)
    return member.header_offset + _HEADER_BYTES + sum(struct.unpack("<HH", file.read(4)))


class _Memory(NamedTuple):
    key: str
    size: int


def save(value: Any, file: IO[bytes]) -> None:
    """Writes what torch.save would. The tensors in `value` are float32, and may be lazy."""
    tensors: list[Source] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, torch.Tensor | LazyTensor):
                return NotImplemented
            memory, shape = _Memory(str(len(tensors)), item.shape.numel()), tuple(item.shape)
            tensors.append(item)
            hooks: dict = collections.OrderedDict()
            return torch_private.rebuild_tensor, (memory, 0, shape, contiguous_strides(shape), False, hooks)

        def persistent_id(self, item: Any) -> Any:
            return ("storage", torch.FloatStorage, item.key, "cpu", item.size) if isinstance(item, _Memory) else None

    pickled = io.BytesIO()
    Pickler(pickled, protocol=2).dump(value)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for key, tensor in enumerate(tensors):
            member = zipfile.ZipInfo(f"archive/data/{key}")
            # Aligned, for torch.load(mmap=True).
            padding = -(file.tell() + _HEADER_BYTES + len(member.filename) + 4 + _ZIP64_BYTES) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as content_file:
                content_file.write(raw_bytes(read(tensor).float()))
