"""Reads and writes fairseq's .tsv manifests: a root folder on the first line, then `name<TAB>samples` rows.

A .wrd beside one has the words of each row on a line. A .ltr has them letter by letter, with | after each word, and
a .phn has phones. A .columns has a JSON object for each clip that has further columns, with the clip's name.
"""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from w2v_xla import storage
from w2v_xla.data.decoders.address import address_of
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import Reading, columns_of, folder_of, unknown_manifest
from w2v_xla.data.manifests.json_rows import json_rows, write_json_rows
from w2v_xla.data.manifests.provenance import CONFIDENCE, get_extra_fields, get_stored_text_source
from w2v_xla.data.manifests.rows import EmptyCorpusError, bad_line, checked_text, clean_cell, numbered_rows, trimmed
from w2v_xla.data.table import MODEL, PERSON, UNKNOWN_LENGTH, ClipTable, TableBuilder
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.settings import is_of_several_letters
from w2v_xla.outputs.info import normalize_text

FAIRSEQ = "fairseq"
COLUMNS = ".columns"
_LABELS = (".wrd", ".ltr", ".phn")
_OTHER_SEPARATOR = re.compile(r'[^\t]+\.\w{2,4}"?([,;| ]) *"?\d+"?')
_COLUMN_NAMES = {"path", "file", "filename", "file_name", "filepath", "file_path", "audio", "wav", "name", "id"}


def read_manifest(path: str) -> ClipTable:
    """Reads the .tsv alone. A count that is missing, or is not a whole number, comes back as UNKNOWN_LENGTH."""
    with storage.open_text(path) as file:
        rows = numbered_rows(file, path)
        head = list(itertools.islice(rows, 3))
        if not head:
            raise EmptyCorpusError(f"{path} is empty. Write a manifest with w2v-manifest.")
        head = [row for index, row in enumerate(head) if index == 2 or not _is_header(trimmed(row[1]))]
        root = "." if not head or _is_row(trimmed(head[0][1])) else next(filter(str.strip, head.pop(0)[1]))
        if not head:
            raise EmptyCorpusError(
                f"{path} has a root line or a header, but no clips. Write a manifest with w2v-manifest."
            )
        first = trimmed(head[0][1])
        if len(first) == 1 and (match := _OTHER_SEPARATOR.fullmatch(first[0].strip())):
            raise W2vError(f"{path}, line {head[0][0]}: put a tab between the name and its count, not {match[1]!r}.")
        builder = TableBuilder(path, _find_root(path, root, first))
        for number, cells in itertools.chain(head, rows):
            if len(cells) != 2 or not cells[0].strip():
                cells = trimmed(cells)
            count = cells[1].strip() if len(cells) == 2 else ""
            known = count.isdecimal() and len(count) < 13
            builder.add(clean_cell(cells[0]), (known and int(count)) or UNKNOWN_LENGTH, number)
    return builder.build()


def read_with_transcripts(path: str, reading: Reading) -> ClipTable:
    table = read_manifest(path)
    if len(unknown := np.flatnonzero(table.lengths == UNKNOWN_LENGTH)):
        note = (
            f"{path}: {len(unknown):,} rows have no whole number of samples as their count, the first on "
            f"line {table.lines[unknown[0]]}. Reading their lengths from the files."
        )
        table = replace(table, notes=(note,))
    if (reading.columns or reading.transcripts) and storage.is_file(columns := posixpath.splitext(path)[0] + COLUMNS):
        table = _with_columns(table, columns, reading.columns)
    if not (labels := _labels_of(path, reading) if reading.transcripts else None):
        return table
    with storage.open_text(labels) as file:
        lines = list(file)
    while len(lines) > len(table) and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(table):
        raise W2vError(
            f"{labels} has {len(lines):,} lines, and {path} has {len(table):,} rows, so line "
            f"{min(len(lines), len(table)) + 1:,} or an earlier one is out of step. It needs a line for each row."
        )
    text_of = _spelt_out if labels.lower().endswith(".ltr") and not reading.symbols else checked_text
    table = table.with_texts(text_of(line, labels, number) for number, line in enumerate(lines, start=1))
    return table if reading.is_legacy else _mark_copied_pseudo_labels(table, path)


def _mark_copied_pseudo_labels(table: ClipTable, path: str) -> ClipTable:
    """Mark the rows that equal a pseudo-label of the train.tsv beside `path` or its shards, as a subset's rows do."""
    if storage.is_file(posixpath.splitext(path)[0] + COLUMNS):
        return table
    pseudo_labels = set[tuple[str, str]]()
    for directory in {folder_of(path), table.root}:
        stem = storage.join(directory, "train")
        if all(storage.is_file(stem + suffix) for suffix in (COLUMNS, ".tsv", ".wrd")):
            with storage.open_text(stem + COLUMNS) as file:
                if not any(f'"{MODEL}"' in line or CONFIDENCE in line for line in file):
                    continue
            train = read_with_transcripts(f"{stem}.tsv", Reading(0))
            pseudo_labels.update(_get_row_key(train, clip) for clip in np.flatnonzero(train.is_pseudo_label).tolist())
    if not pseudo_labels:
        return table
    return table.with_text_sources(
        MODEL if _get_row_key(table, clip) in pseudo_labels else PERSON for clip in range(len(table))
    )


def _get_row_key(table: ClipTable, clip: int) -> tuple[str, str]:
    return table.path(clip), normalize_text(table.text(clip) or "")


def _with_columns(table: ClipTable, path: str, keeps_columns: bool) -> ClipTable:
    """Matches columns by name, so that rows may be dropped or moved. Rows of one name take theirs in turn."""
    by_name = defaultdict(list)
    for _, row in json_rows(path):
        by_name[str(row.get("audio_filepath"))].append(
            (columns_of(row) if keeps_columns else {}, get_stored_text_source(row))
        )
    found = [rows.pop(0) if (rows := by_name.get(table.name(clip))) else ({}, PERSON) for clip in range(len(table))]
    return table.with_columns(columns for columns, _ in found).with_text_sources(source for _, source in found)


def files_beside(manifest: str) -> list[str]:
    """Returns the files of labels and of columns that lie beside a manifest, whatever the case of their names."""
    folder, name = posixpath.split(manifest)
    wanted = {posixpath.splitext(name)[0].lower() + suffix for suffix in (*_LABELS, COLUMNS)}
    return [storage.join(folder, each) for each in storage.list_names(folder or ".") if each.lower() in wanted]


def _labels_of(manifest: str, reading: Reading) -> str | None:
    stem = posixpath.splitext(manifest)[0]
    if (suffix := reading.text_suffix) is not None:
        return stem + suffix if suffix and storage.is_file(stem + suffix) else None
    order = (".phn", ".wrd", ".ltr") if reading.symbols else _LABELS
    files = sorted(files_beside(manifest), key=lambda file: (not file.startswith(stem), file))
    return next((file for suffix in order for file in files if file.lower().endswith(suffix)), None)


def _spelt_out(line: str, path: str, number: int) -> str | None:
    letters = line.split()
    if long := next(filter(is_of_several_letters, letters), None):
        fix = "Set ctc.labels=symbols to train on such labels, or for w2v-manifest rename the file to .phn"
        raise bad_line(path, number, f"{long!r} is more than a letter, and would run into the next. {fix}")
    return checked_text("".join(letters).replace("|", " "), path, number)


def sign_of_another_table(head: list[list[str]]) -> str | None:
    """Says what shows that a file's first rows are not fairseq's, whose reader would drop their other columns."""
    rows = [trimmed(cells) for cells in head]
    if wide := next((cells for cells in rows if len(cells) > 2), None):
        return f"it has {len(wide)} columns ({', '.join(wide)[:100]})"
    for header, row in itertools.pairwise(rows):
        if len(header) == len(row) == 2 and _is_header(header) and any(map(str.isalpha, row[1])):
            return f"it has the columns {' and '.join(header)[:100]}"
    return None


def write_transcripts(manifest: str, table: ClipTable, clips: Iterable[int]) -> None:
    """Writes the manifest's .wrd, with an empty line for a row that has no transcript."""
    with storage.writing(f"{posixpath.splitext(manifest)[0]}.wrd") as file:
        file.writelines(f"{' '.join((table.text(clip) or '').split())}\n".encode() for clip in clips)


def write_columns(manifest: str, table: ClipTable) -> None:
    clips = (table[clip] for clip in np.flatnonzero(table.columns.sizes + table.text_sources.ids).tolist())
    rows = ({"audio_filepath": clip.name, **get_extra_fields(clip)} for clip in clips)
    write_json_rows(posixpath.splitext(manifest)[0] + COLUMNS, rows)


def write_manifest(path: str, table: ClipTable, clips: Iterable[int], root: str | None = None) -> None:
    """Writes these clips as a .tsv. With a `root` of ".", names start from the manifest's own folder."""
    if table.has_segments:
        raise W2vError(f"{table.source} lists segments of recordings, which a .tsv manifest cannot hold.")
    root = root or table.root
    if any(character in root for character in "\t\r\n"):
        raise W2vError(f"{root!r}: a manifest cannot hold a folder's name with a tab or a line break. Rename it.")
    if root != root.strip() or _is_row([root]):  # The slash keeps a last space, and marks it as a folder.
        root += "/"
    content = bytearray(f"{root}\n".encode("utf-8", "surrogateescape"))
    for clip in clips:
        content += f"{table.name(clip)}\t{table.lengths[clip]}\n".encode("utf-8", "surrogateescape")
    storage.write_bytes(path, bytes(content))


def can_be_listed(name: str) -> bool:
    return clean_cell(name) == name and not any(character in name for character in "\t\r\n")


def _is_header(cells: list[str]) -> bool:
    first, *others = (clean_cell(cell).lower() for cell in cells)
    if others:
        return "." not in first and "/" not in first and not any(character.isdigit() for character in others[0])
    # Alone on a line, "audio" or "wav" is more likely to be the root folder.
    return first in _COLUMN_NAMES - {"audio", "wav"}


def _is_row(cells: list[str]) -> bool:
    return any(map(clean_cell, cells[1:])) or clean_cell(cells[0]).lower().endswith(AUDIO_SUFFIXES)


def _find_root(manifest: str, cell: str, first_row: list[str]) -> str:
    """Returns the root folder. A relative one is tried beside the manifest, then where fairseq looks.

    A backslash or a space at its end may be part of its name, so the cell is tried as it stands before it is cleaned.
    """
    folder, places = posixpath.dirname(storage.absolute(manifest)), []
    is_bucket = storage.is_url(cell) and cell.count("/") == 2  # A client would refuse a stray space in its name.
    for root in (clean_cell(cell) if is_bucket else cell, clean_cell(cell)):
        places += [folder if root == "." else storage.join(folder, root.removeprefix("./")), root]
    candidates = list(dict.fromkeys(map(storage.absolute, places)))
    for candidate in candidates:
        if storage.is_file(storage.join(candidate, address_of(clean_cell(first_row[0])).file)):
            return candidate
    for candidate in candidates:
        if storage.is_folder(candidate):
            return candidate
    if len(first_row) == 1:
        raise unknown_manifest(manifest, f"its first line, {cell[:80]!r}, is no folder, and no counts follow")
    tried = " or ".join(dict.fromkeys(map(storage.absolute, places[2:])))
    raise W2vError(
        f"{manifest}: its root folder does not exist ({tried}). Put the folder that holds the audio on the first line."
    )
