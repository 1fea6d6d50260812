"""Reads torch.save files that hold other libraries' objects, without importing or calling anything they name.

torch.load(weights_only=True) refuses fairseq's checkpoints for their Namespace and OmegaConf objects. Here every
such object becomes an inert record of its data.
"""

import collections
import io
import pickle
import tarfile
import types
import zipfile
from typing import IO, Any

import torch

from w2v_xla import storage, torch_private
from w2v_xla.checkpoint.tensor_files import TensorFile
from w2v_xla.convert import torch_zip
from w2v_xla.errors import W2vError

_MAX_DEPTH = 12
_MAX_VALUES = 200_000
_READ_AHEAD = 2**16  # On a URL. Little, as a few bytes are read before each tensor.


def _tensor_of_parameter(data: torch.Tensor, *_: Any) -> torch.Tensor:
    return data


def _ordered_dict(*args: Any) -> collections.OrderedDict:
    return collections.OrderedDict(*args)


def _rebuild_tensor(memory: Any, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return torch_private.tensor_over(memory, offset, size, stride)


_ALLOWED = {
    ("collections", "OrderedDict"): _ordered_dict,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): _tensor_of_parameter,
}


class Inert:
    """Accepts whatever pickle does to an object, and keeps its arguments and its state."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any):
        self.args = args

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get((module, name), Inert)


def _load_in_place(path: str, file: IO[bytes], archive: zipfile.ZipFile) -> Any:
    """Loads with lazy tensors, so the optimizer's state, two thirds of a fairseq checkpoint, is never read."""
    folder, tensors = archive.namelist()[0].partition("/")[0], TensorFile(path)

    def rebuild(memory: tuple[Any, ...], offset: int, size: Any, stride: Any, *_: Any) -> Any:
        _kind, dtype, key, *_place = memory
        if not isinstance(dtype, torch.dtype):
            return Inert()
        member = archive.getinfo(f"{folder}/data/{key}")
        start = torch_zip.content_start(file, member)
        return tensors.tensor(start + offset * dtype.itemsize, dtype, size, stride, start + member.file_size)

    class Unpickler(_Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and name in torch_zip.MEMORY_TYPES:
                return torch_zip.MEMORY_TYPES[name]
            found = super().find_class(module, name)
            return rebuild if found is _rebuild_tensor else found

        def persistent_load(self, memory: Any) -> Any:
            return memory

    return Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()


def load(path: str) -> Any:
    """Only a file from before PyTorch 1.6, or one that was zipped again, is read into memory whole."""
    restricted = types.SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    with storage.open_binary(path, block_size=_READ_AHEAD) as file:
        try:
            archive = zipfile.ZipFile(file) if file.read(2) == b"PK" else None
            _refuse_programs(file, archive)
            if archive and torch_zip.is_readable_in_place(archive):
                return _load_in_place(path, file, archive)
            file.seek(0)
            return torch.load(file, map_location="cpu", pickle_module=restricted, weights_only=False)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            cause = (str(error).splitlines() or [repr(error)])[0][:200]
            raise W2vError(f"{path} is not a PyTorch checkpoint, or is damaged ({cause}).") from None


def _refuse_programs(file: IO[bytes], archive: zipfile.ZipFile | None) -> None:
    """Refuses TorchScript and tar files, which torch.load would hand to other loaders."""
    if archive and any(name.endswith("constants.pkl") for name in archive.namelist()):
        raise ValueError("it is a TorchScript program")
    file.seek(0)
    if tarfile.is_tarfile(file):
        raise ValueError("it is a tar archive; unpack it first")


def plain(value: Any) -> Any:
    """Returns the data inside inert Namespace, OmegaConf and enum objects, as dicts, lists and scalars."""
    budget = iter(range(_MAX_VALUES))  # References can form cycles, or fan out without end.

    def unwrap(value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH or next(budget, None) is None:
            return None
        if isinstance(value, Inert):
            if not isinstance(value.state, dict):
                return unwrap(value.args[-1], depth + 1) if value.args else None
            inner = next((value.state[key] for key in ("_content", "_val") if key in value.state), value.state)
            return unwrap(inner, depth + isinstance(inner, Inert))
        if isinstance(value, dict):
            return {key: unwrap(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [unwrap(item, depth + 1) for item in value]
        return value if isinstance(value, str | int | float) else None

    return unwrap(value, 0)
