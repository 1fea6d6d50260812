"""Reads Praat's TextGrids. The long and the short text form are the same values, with and without their labels."""

import re
from collections.abc import Iterator

from w2v_xla import storage
from w2v_xla.data.manifests.annotations.document import Annotation, Document, Tier, in_one_line, mark_overflow_tiers
from w2v_xla.data.manifests.rows import bad_line, whole_text
from w2v_xla.errors import W2vError

# A string, in which a quote is doubled; a comment; an index; or a word, which may be a number.
_TOKEN = re.compile(r'"[^"]*(?:""[^"]*)*"|![^\n]*|\[[\d ]*\]|[^\s"=]+')
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
_SAVE_AGAIN = "Open it in Praat, and choose Save as text file"
_USUAL_CAUSE = 'Check the counts of tiers and intervals above it, and that each " inside a text is doubled'


class _Values:
    """Gives a file's strings and numbers one after another."""

    def __init__(self, text: str, path: str):
        self.path, self.line = path, 1
        self.rest = self._each(text)

    def _each(self, text: str) -> Iterator[str]:
        counted = 0
        for match in _TOKEN.finditer(text):
            if match[0][0] in '"+-.0123456789':
                self.line, counted = self.line + text.count("\n", counted, match.start()), match.start()
                yield match[0]

    def unexpected(self, wanted: str, value: str | None) -> W2vError:
        if value is None:
            return bad_line(self.path, self.line, "the file ends too early. Copy or save it again")
        return bad_line(self.path, self.line, f"{wanted} must come here, not {in_one_line(value)[:40]}. {_USUAL_CAUSE}")

    def text(self) -> str:
        if (value := next(self.rest, None)) is None or value[0] != '"':
            raise self.unexpected("a text in quotes", value)
        return in_one_line(value[1:-1].replace('""', '"'))

    def number(self) -> float:
        if (value := next(self.rest, None)) is None or not _NUMBER.fullmatch(value):
            raise self.unexpected("a number", value)
        return float(value.replace(",", "."))

    def read_header(self) -> tuple[float, float, int]:
        """Read the xmin and xmax of a grid or a tier, and the number of its parts."""
        xmin, xmax, count = (self.number() for _ in range(3))
        if not count.is_integer():
            raise self.unexpected("a count", str(count))
        return xmin, xmax, int(count)


def read_textgrid(path: str) -> Document:
    with storage.open_binary(path) as file:
        if file.read(12) == b"ooBinaryFile":
            raise W2vError(f"{path} is a binary TextGrid, which is not read. {_SAVE_AGAIN}.")
    values = _Values(whole_text(path), path)
    if not next(values.rest, "").startswith('"ooTextFile') or next(values.rest, "") != '"TextGrid"':
        raise bad_line(path, values.line, f"this is not the start of a TextGrid in long or short form. {_SAVE_AGAIN}")
    xmin, xmax, tier_count = values.read_header()
    tiers = mark_overflow_tiers([_tier(values) for _ in range(tier_count)])
    if extra := next(values.rest, None):
        raise values.unexpected("the end of the file", extra)
    return Document(path, [tier for tier in tiers if tier.annotations], time_domain=(xmin, xmax))


def _tier(values: _Values) -> Tier:
    if (kind := values.text()) not in ("IntervalTier", "TextTier"):
        raise values.unexpected('"IntervalTier" or "TextTier"', f'"{kind}"')
    name, annotations = values.text(), []
    for _ in range(values.read_header()[2]):
        times = [values.number() for _ in range(2 if kind == "IntervalTier" else 1)]
        if (text := values.text()) and kind == "IntervalTier":  # A point has no sound.
            annotations.append(Annotation(times[0], times[1], text, values.line))
    return Tier(name, annotations)
