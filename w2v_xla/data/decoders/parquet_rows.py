"""Reads audio from Hugging Face's parquet files. A row comes only with its whole group, so read them in order."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from w2v_xla import storage
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.errors import W2vError

_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise W2vError(f"{path} is a parquet file. Install its reader with: pip install '.[parquet]'") from None
    with storage.open_binary(path) as file, storage.client_errors(path):
        try:
            yield pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        except pyarrow.ArrowException as error:
            raise W2vError(f"{path} is damaged or cut short ({error}). Download it again.") from None


def audio_column(table: Any, path: str) -> str:
    fields = {field.name: getattr(field.type, "names", ()) for field in table.schema_arrow}
    names = [name for name in fields if "bytes" in fields[name]] or [name for name in fields if "path" in fields[name]]
    if "audio" in names or len(names) == 1:
        return "audio" if "audio" in names else names[0]
    columns = ", ".join(f"{field.name} ({field.type})" for field in table.schema_arrow)
    raise W2vError(
        f"{path} needs one struct column with `bytes` or `path`, or one such named audio. It has: {columns}."
    )


def audio_bytes(path: str, file_size: int, row: int) -> bytes:
    """Returns a row's audio. `file_size` tells a file from an earlier one of its name."""
    with _one_at_a_time:
        for group, rows in enumerate(_group_rows(path, file_size)):
            if row < rows:
                return _group(path, file_size, group)[row].as_py() or b""
            row -= rows
    raise BadAudio("the file has no such row")


@functools.lru_cache(maxsize=2)
def _group_rows(path: str, file_size: int) -> list[int]:
    with open_parquet(path) as table:
        return [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]


@functools.lru_cache(maxsize=2)
def _group(path: str, file_size: int, group: int) -> Any:
    with open_parquet(path) as table:
        return table.read_row_group(group, [f"{audio_column(table, path)}.bytes"], use_threads=False).flatten()[0]
