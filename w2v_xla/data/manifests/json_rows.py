"""Reads the objects of a JSON-lines file or of one JSON list, gzipped or not."""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.data.manifests.rows import Row, bad_line

JSON_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*["\'“}]|\s*\[\s*\]\s*$')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_PART_CHARACTERS = 1 << 21


class Part(NamedTuple):
    """Holds lines that can be parsed without the others. A list is one part."""

    first_line: int
    lines: list[str]
    is_list: bool


def holds_json(path: str) -> bool:
    with storage.open_text(path) as file:
        return _STARTS_AS_JSON.match(file.read(4096)) is not None


def json_rows(path: str) -> Generator[tuple[int, Row], None, None]:
    """Yields each object with the number of the line that it starts on."""
    for part in json_parts(path):
        yield from rows_of(part, path)


def write_json_rows(path: str, rows: Iterable[Row]) -> None:
    with storage.writing(path) as file:  # backslashreplace spells a lone surrogate as JSON does.
        file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n".encode("utf-8", "backslashreplace") for row in rows)


def json_parts(path: str) -> Iterator[Part]:
    with storage.open_text(path) as file:
        first_line = 1
        while lines := file.readlines(_PART_CHARACTERS):
            is_list = first_line == 1 and "".join(lines).lstrip().startswith("[")
            yield Part(first_line, lines + file.readlines() if is_list else lines, is_list)
            first_line += len(lines)


def rows_of(part: Part, path: str) -> Iterator[tuple[int, Row]]:
    if part.is_list:
        yield from _items("".join(part.lines), path)
        return
    decode = json.JSONDecoder().raw_decode  # json.loads would add a third to the time.
    for number, line in enumerate(part.lines, part.first_line):
        if not (text := line.strip().lstrip("\ufeff")):  # Files that were joined keep their byte-order marks.
            continue
        try:
            row, end = decode(text)
        except (ValueError, RecursionError) as error:
            raise bad_line(path, number, _not_json(error, text)) from None
        if type(row) is not dict or end < len(text):
            raise bad_line(path, number, f"expected one JSON object, and nothing else; got {text[:80]!r}")
        yield number, row


def _items(text: str, path: str) -> Iterator[tuple[int, Row]]:
    decode, line, counted, position = json.JSONDecoder().raw_decode, 1, 0, text.index("[") + 1
    while True:
        position = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        if text.startswith("]", position) and not text[position + 1 :].strip():
            return
        try:
            row, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", counted)
            raise bad_line(path, line + text.count("\n", counted, at), _not_json(error, text[at:])) from None
        if type(row) is not dict:
            raise bad_line(path, line, f"expected a JSON object; got {str(row)[:80]!r}")
        yield line, row


def _not_json(error: Exception, text: str) -> str:
    cause = getattr(error, "msg", "too deep or too long")
    return f"it is not a whole JSON object ({cause}): {text[:80]!r}. Mend it, or take it out"
