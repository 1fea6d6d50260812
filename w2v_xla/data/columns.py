"""Holds read-only columns that forked workers share without copying. One that no row uses takes no memory."""

import io
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Strings:
    """Holds strings in UTF-8, end to end: Python's own would be copied into each worker that touched them."""

    content: bytes
    ends: np.ndarray

    def __post_init__(self) -> None:
        self.ends.setflags(write=False)

    @staticmethod
    def of(strings: Iterable[str]) -> "Strings":
        builder = StringsBuilder()
        for string in strings:
            builder.add(string)
        return builder.build(len(builder.sizes.values))

    def __getitem__(self, row: int) -> bytes:
        return self.content[self.ends.item(row - 1) if row else 0 : self.ends.item(row)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strings) and self.content == other.content and np.array_equal(self.ends, other.ends)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0) if self.content else self.ends


@dataclass(frozen=True, eq=False)
class Categories:
    """Holds a column of few distinct values, as each row's index into them."""

    ids: np.ndarray
    values: tuple[str | None, ...]

    def __post_init__(self) -> None:
        self.ids.setflags(write=False)

    def __getitem__(self, row: int) -> str | None:
        return self.values[self.ids.item(row)]


class IntegersBuilder:
    """Builds a column from rows that come in order. A row that is not set has the default."""

    def __init__(self, typecode: str, default: int):
        self.values, self.default = array(typecode), array(typecode, [default])

    def set(self, row: int, value: int) -> None:
        if len(self.values) < row:
            self._fill_to(row)
        self.values.append(value)

    def set_from(self, row: int, values: np.ndarray) -> None:
        if (values != self.default[0]).any():
            self._fill_to(row)
            self.values.frombytes(values.astype(self.values.typecode).tobytes())

    def build(self, rows: int) -> np.ndarray:
        if not self.values:
            return np.broadcast_to(self.default, rows)
        self._fill_to(rows)
        return np.asarray(self.values)

    def _fill_to(self, rows: int) -> None:
        self.values += self.default * (rows - len(self.values))


class StringsBuilder:
    def __init__(self) -> None:
        self.content, self.sizes = io.BytesIO(), IntegersBuilder("q", 0)  # BytesIO hands its bytes over without a copy.

    def add(self, string: str) -> None:
        """Sets the next row, faster than `set`, in a column where every row is set."""
        self.sizes.values.append(self.content.write(string.encode("utf-8", "surrogateescape")))

    def set(self, row: int, string: str) -> None:
        self.sizes.set(row, self.content.write(string.encode("utf-8", "surrogateescape")))

    def set_from(self, row: int, strings: Strings) -> None:
        self.content.write(strings.content)
        self.sizes.set_from(row, strings.sizes)

    def build(self, rows: int) -> Strings:
        """Builds the column. Call it only once, as the sizes are summed in place."""
        sizes = self.sizes.build(rows)
        return Strings(self.content.getvalue(), np.cumsum(sizes, out=sizes) if self.sizes.values else sizes)


class CategoriesBuilder:
    def __init__(self) -> None:
        self.ids = IntegersBuilder("i", 0)
        self.places: dict[str | None, int] = {None: 0}

    def set(self, row: int, value: str) -> None:
        self.ids.set(row, self.places.setdefault(value, len(self.places)))

    def set_from(self, row: int, column: Categories) -> None:
        places = np.array([self.places.setdefault(value, len(self.places)) for value in column.values])
        self.ids.set_from(row, places[column.ids])

    def build(self, rows: int) -> Categories:
        return Categories(self.ids.build(rows), tuple(self.places))
