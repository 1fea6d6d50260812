"""Reads tables with a header: Common Voice's, whose columns vary by release, and Hugging Face's metadata."""

import contextlib
import csv
import itertools
import posixpath
import re
from collections.abc import Iterator

from w2v_xla import storage
from w2v_xla.data.decoders.parquet_rows import open_parquet
from w2v_xla.data.manifests.base import TEXT_KEYS, ManifestBuilder, Reading, folder_of
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES, json_rows
from w2v_xla.data.manifests.rows import MAX_LINE_LENGTH, Row, bad_line, clean_cell, normalize_column_name, numbered_rows
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError

COMMON_VOICE = "Common Voice"
SPONTANEOUS = re.compile(r"ss-corpus-[\w-]+\.tsv")
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_NAME = re.compile(r"""(?i)file_name|(^|[,;\t])["' ]*file[\s_-]*name["' ]*([,;\t]|$)""")
_ONE_CELL = "A sentence must hold no tab and no line break"


def is_common_voice(header: list[str]) -> bool:
    columns = set(_column_names(header))
    return bool({"path", "audio_file"} & columns and {"sentence", "client_id"} & columns)


def read_common_voice(path: str, reading: Reading) -> ClipTable:
    with storage.open_text(path) as file:
        rows = numbered_rows(file, path)
        columns, head = _column_names(next(rows)[1]), list(itertools.islice(rows, 1))
        audio, folder = ("path", "clips") if "path" in columns else ("audio_file", "audios")
        clips = storage.join(folder_of(path), folder)
        first_name = clean_cell(dict(zip(columns, head[0][1])).get(audio, "")) if head else ""
        builder = ManifestBuilder(path, reading, clips if "/" not in first_name and storage.is_folder(clips) else "")
        suffix = "" if posixpath.splitext(first_name)[1] else ".mp3"  # Common Voice 1 gave none.
        # An editor may strip the empty cells at the end of a line, so only these have to be there.
        needed = 1 + max(place for place, column in enumerate(columns) if column in (audio, "sentence"))
        for number, cells in itertools.chain(head, rows):
            if len(cells) < needed or any(map(str.strip, cells[len(columns) :])):
                problem = f"expected the header's {len(columns)} cells, and found {len(cells)}"
                raise bad_line(path, number, f"{problem}. {_ONE_CELL}")
            row = dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))
            name = clean_cell(cell := row.pop(audio))
            if not name or not (suffix or "." in name):
                raise bad_line(path, number, f"its path, {name[:60]!r}, is no clip's name. {_ONE_CELL}")
            if '"' in "".join(cells):
                row = {key: unquote_cell(each, key not in TEXT_KEYS or cell[0] == '"') for key, each in row.items()}
            builder.add_row(name if "." in name else name + suffix, number, row)
    return builder.build()


def _column_names(header: list[str]) -> list[str]:
    return [clean_cell(cell).lower() for cell in header]


def unquote_cell(cell: str, all_quoted: bool) -> str:
    """Takes off a spreadsheet's quotes. A sentence's are its own, unless every cell has a pair or all are doubled."""
    inner = cell.strip()[1:-1]
    is_quoted = cell.strip() == f'"{inner}"' and (all_quoted or '""' in inner) and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if is_quoted else cell


def is_metadata(path: str, is_legacy: bool = False) -> bool:
    """Tells whether a table has the column file_name, by which Hugging Face's audio folders name their clips."""
    if path.lower().endswith(".parquet"):
        with open_parquet(path) as table:
            return "file_name" in table.schema_arrow.names and "audio" not in table.schema_arrow.names
    return any(
        "file_name" in (words if is_legacy else map(normalize_column_name, words)) for words in _first_lines(path)
    )


def has_split_column(path: str) -> bool:
    with contextlib.suppress(W2vError):
        return any("split" in words for words in _first_lines(path))
    return False


def _first_lines(path: str) -> list[list[str]]:
    with storage.open_text(path) as file:
        lines = file.read(MAX_LINE_LENGTH).strip().lower().splitlines()[:5]
    return [[cell.strip("\"' ") for cell in re.split("[\t,;:{]", line)] for line in lines]


def read_metadata(path: str, reading: Reading) -> ClipTable:
    builder = ManifestBuilder(path, reading, folder_of(path))
    for number, row in _metadata_rows(path):
        if "file_name" not in row:
            row = {_rename_column(key): value for key, value in row.items()}
        if not isinstance(name := row.get("file_name"), str) or not name.strip():
            raise bad_line(path, number, "file_name must be the path of an audio file, from this file's folder")
        builder.add_row(name.strip(), number, row)
    return builder.build()


def _rename_column(key: str) -> str:
    """Return `key` as the readers spell it, if it names the file or the transcript."""
    return name if (name := normalize_column_name(key)) in ("file_name", *TEXT_KEYS) else key


def _metadata_rows(path: str) -> Iterator[tuple[int, Row]]:
    if path.lower().endswith(".parquet"):
        with open_parquet(path) as table:
            yield from enumerate(table.read().to_pylist(), start=1)
    elif path.lower().endswith(JSON_SUFFIXES):
        yield from json_rows(path)
    else:
        yield from _csv_rows(path)


def _csv_rows(path: str) -> Iterator[tuple[int, Row]]:
    """Yields the rows, parted by the sign that stands beside file_name in the header, which may follow a title."""
    with storage.open_text(path) as file:
        start, header = next((n, line) for n, line in enumerate(file, start=1) if _FILE_NAME.search(line))
        separator = max(",;\t", key=header.count)
        columns = [cell.strip().lower() for cell in next(csv.reader([header], delimiter=separator))]
        if twice := [name for name in columns if name and columns.count(name) > 1]:
            raise bad_line(path, start, f"the column {twice[0]} is there twice. Remove one")
        reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), start + 1
        try:
            for cells in reader:
                if any(cell.strip() for name, cell in itertools.zip_longest(columns, cells, fillvalue="") if name):
                    if any(cell.strip() for cell in cells[len(columns) :]):
                        raise csv.Error(f"it has {len(cells)} cells, and the header {len(columns)}")
                    if any(re.search(rf"[\r\n].*\.\w{{2,4}}{separator}", cell) for cell in cells):
                        raise csv.Error("a quote that is not closed takes in the next row")
                    yield line, dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))
                line = start + reader.line_num + 1
        except csv.Error as error:
            fix = f"Put quotes around a text that holds {separator!r} or a quote, and double the quotes inside it"
            raise bad_line(path, line, f"{error}. {fix}") from None
