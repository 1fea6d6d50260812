"""Reads lines of text and of tab-separated cells, as editors and spreadsheets save them."""

import csv
import math
import re
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import IO, Any

from w2v_xla import storage
from w2v_xla.errors import W2vError

MAX_LINE_LENGTH = 16_384
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

Row = dict[str, Any]


class EmptyCorpusError(W2vError):
    """Raised for a manifest or a directory that was read completely and has no clip."""


def bad_line(path: str, line: int, problem: str) -> W2vError:
    return W2vError(f"{path}, line {line}: {problem}.")


def checked_text(text: Any, path: str, line: int) -> str | None:
    """Returns a transcript. An empty one is none, and so is the NaN that pandas writes for an empty cell."""
    if text is None or (isinstance(text, float) and math.isnan(text)):
        return None
    if isinstance(text, list | dict | bool | bytes) or text in (math.inf, -math.inf):
        raise bad_line(path, line, f"the transcript must be text, and is {str(text)[:60]}")
    text = str(text).strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise bad_line(path, line, "the transcript is not UTF-8. Save the file as UTF-8") from None
    return text or None


def whole_text(path: str) -> str:
    """Returns all of a text file. Bytes of another encoding are an error, as they would pass for letters."""
    with storage.open_text(path) as file:
        text = file.read()
    if odd := _NOT_TEXT.search(text):
        raise bad_line(path, text.count("\n", 0, odd.start()) + 1, "this is not UTF-8 text. Save the file as UTF-8")
    return text


def text_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped and numbered. They may be of any length."""
    with storage.open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if "\0" in line:
                raise W2vError(f"{path}, line {number} is not text. Is it the right file?")
            if line := line.strip().lstrip("\ufeff"):  # Files that were joined keep their byte-order marks.
                yield number, line


def numbered_rows(file: IO[str], path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each line that is not blank. Quotes stay, as fairseq writes names as they are."""

    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), start=1):
            if len(line) > MAX_LINE_LENGTH:
                raise W2vError(f"{path}, line {number} is over {MAX_LINE_LENGTH:,} characters. Is it the right file?")
            if "\0" in line:
                raise W2vError(f"{path}, line {number} is not text, so it is no manifest that we know.")
            yield "" if line.isspace() else line

    return filter(itemgetter(1), enumerate(csv.reader(lines(), delimiter="\t", quoting=csv.QUOTE_NONE), start=1))


def trimmed(cells: list[str]) -> list[str]:
    """Returns the cells without the empty columns that a spreadsheet leaves on either side."""
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return cells[filled[0] : filled[-1] + 1]


def normalize_column_name(cell: str) -> str:
    """Return the key of a header cell: `File Name`, `file-name` and `filename` are all `file_name`."""
    return re.sub(r"^filename$", "file_name", re.sub(r"[\s_-]+", "_", cell.strip("\"' \t\r\n").lower()))


def clean_cell(name: str) -> str:
    name = name.strip()
    if '"' in name and name[0] == '"' == name[-1]:  # A spreadsheet's quoting.
        name = name[1:-1].replace('""', '"')
    return name.replace("\\", "/")
