"""Stores the names and lengths that a run began with. They fix its order of clips, whatever happens to a file."""

import io
import zipfile
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from w2v_xla import storage
from w2v_xla.data.columns import Categories, Strings
from w2v_xla.data.table import WHOLE, ClipTable, TableBuilder


def clip_list_name(place: int = 0) -> str:
    return f"clips-{place + 1}.npz" if place else "clips.npz"


def write_clip_list(path: str, table: ClipTable) -> None:
    content = io.BytesIO()
    names, sizes = np.frombuffer(table.names.content, np.uint8), table.names.sizes.astype(np.int32)
    optional: dict[str, Any] = {"offsets": table.offsets} if table.has_segments else {}
    if table.has_languages:
        optional |= {"language_ids": table.languages.ids, "languages": [each or "" for each in table.languages.values]}
    np.savez_compressed(content, names=names, name_sizes=sizes, lengths=table.lengths, **optional)
    storage.write_bytes(path, content.getvalue())


def read_clip_list(path: str, fingerprint: str) -> ClipTable | None:
    """Returns a table with only what a fingerprint covers, or None if the run's list is missing or not whole."""
    try:
        with np.load(io.BytesIO(storage.read_bytes(path)), allow_pickle=False) as saved:
            lengths, languages = saved["lengths"], tuple(str(each) or None for each in saved.get("languages", [""]))
            table = replace(
                TableBuilder(path, "").build(),
                names=Strings(saved["names"].tobytes(), saved["name_sizes"].cumsum()),
                lengths=lengths,
                offsets=saved.get("offsets", np.broadcast_to(WHOLE, len(lengths))),
                languages=Categories(saved.get("language_ids", np.broadcast_to(0, len(lengths))), languages),
            )
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
    return table if table.fingerprint() == fingerprint else None
