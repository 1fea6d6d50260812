"""Writes clips.jsonl and report.html, and loses no file that someone else wrote or edited."""

import json
from collections.abc import Sequence
from typing import Any

from w2v_xla import storage
from w2v_xla.errors import W2vError, printable
from w2v_xla.outputs import OutputWriter
from w2v_xla.report.errors.counts import Row, wer_interval
from w2v_xla.report.errors.page import errors_page, interval_text

CLIPS, PAGE = "clips.jsonl", "report.html"
_COMMAND = "w2v-eval"


def check_folder(folder: str) -> None:
    if storage.is_file(folder):
        raise W2vError(f"{folder} is a file. Give --out a folder.")
    for name in (CLIPS, PAGE):
        OutputWriter(_COMMAND).validate_path(storage.join(folder, name))


def write_review(
    folder: str, title: str, results: dict[str, Any], rows: Sequence[Row]
) -> tuple[list[float] | None, list[str]]:
    """Returns the interval of the WER, and lines to print."""
    clips, page, interval = storage.join(folder, CLIPS), storage.join(folder, PAGE), wer_interval(rows)
    content = printable("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)).encode()
    page_content = errors_page(title, results, rows, interval).encode()
    check_folder(folder)
    writer = OutputWriter(_COMMAND)
    writer.write_bytes(clips, content)
    writer.write_bytes(page, page_content)
    lines = [interval_text(interval)] if interval else []
    return list(interval[:2]) if interval else None, [*lines, printable(f"Wrote {clips} and {page}")]
