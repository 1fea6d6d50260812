"""Lists Hugging Face's parquet files, which have an audio column of `bytes` and `path`."""

import json
import re
from typing import Any

from w2v_xla import storage
from w2v_xla.data.decoders.address import in_parquet
from w2v_xla.data.decoders.parquet_rows import audio_column, open_parquet
from w2v_xla.data.manifests.base import ManifestBuilder, Reading, folder_of, keys_of
from w2v_xla.data.table import TEXT_SOURCE, ClipTable

PARQUET = "Hugging Face parquet"
_SCALAR = re.compile(r"u?int|float|double|bool|(large_)?string|dictionary")


def read_parquet(path: str, reading: Reading) -> ClipTable:
    builder, row = ManifestBuilder(path, reading, folder_of(path)), 0
    with open_parquet(path) as table:
        audio = audio_column(table, path)
        names, classes = table.schema_arrow.names, _class_names(table)
        scalars = [field.name for field in table.schema_arrow if _SCALAR.match(str(field.type)) and reading.columns]
        wanted = [name for name in names if name in scalars or name in (*keys_of(tuple(names)), TEXT_SOURCE)]
        for group in range(table.num_row_groups):
            columns = table.read_row_group(group, wanted).to_pydict()
            for key in classes.keys() & columns.keys():
                columns[key] = [classes[key].get(value) for value in columns[key]]
            files = _files_outside(table, group, audio)
            for place in range(table.metadata.row_group(group).num_rows):
                name = files.get(place) or in_parquet(storage.absolute(path), row)
                cells = dict.fromkeys(names) | {key: values[place] for key, values in columns.items()}
                builder.add_row(name, row := row + 1, cells)
    return builder.build()


def _class_names(table: Any) -> dict[str, dict[int, str]]:
    """Returns the names of each column's class labels, which Hugging Face keeps in the file's metadata."""
    stored = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    return {
        key: dict(enumerate(feature["names"]))
        for key, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _files_outside(table: Any, group: int, audio: str) -> dict[int, str | None]:
    """Returns the paths of the rows that have no bytes. The file's statistics mostly show that there are none."""
    chunks = map(table.metadata.row_group(group).column, range(table.metadata.num_columns))
    statistics = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{audio}.bytes"), None)
    if statistics is not None and statistics.null_count == 0:
        return {}
    cells = table.read_row_group(group, [audio])[audio].to_pylist()
    return {place: cell.get("path") for place, cell in enumerate(cells) if cell and cell.get("bytes") is None}
