"""Defines the table of clips. A reader in manifests/ fills one, and nothing changes it afterwards."""

import hashlib
import itertools
import json
import os
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from w2v_xla import storage
from w2v_xla.data.columns import Categories, CategoriesBuilder, IntegersBuilder, Strings, StringsBuilder
from w2v_xla.data.decoders.address import address_of
from w2v_xla.errors import printable

UNKNOWN_LENGTH = -1
LEFT_OUT = 0
WHOLE = -1  # the offset of a clip that is all of its recording
# These columns give the recording that a packed clip came from, and the second of it at which the clip starts.
SOURCE_FILE, SOURCE_OFFSET = "source_filepath", "source_offset"
# Who wrote a row's text. The aligner cuts a person's text into segments; a model's text is a pseudo-label.
PERSON, ALIGNER, MODEL = TEXT_SOURCES = ("person", "aligner", "model")
TEXT_SOURCE = "text_source"  # its key in a manifest row
_BUILT_COLUMNS = ("names", "offsets", "texts", "languages", "origins", "splits", "columns", "text_sources")
_LABEL = re.compile(r"(.*?)(?: from sample ([\d,]+))?", re.DOTALL)

Columns = Mapping[str, str | int | float | bool]
NO_COLUMNS: Columns = MappingProxyType({})


class Clip(NamedTuple):
    name: str  # its file, with any byte range or channel: see decoders/address.py
    length: int = UNKNOWN_LENGTH  # in samples at the training rate, or LEFT_OUT
    line: int = 0  # in its origin; 0 in a folder or an archive
    offset: int = WHOLE  # its first sample in the file, at the training rate
    text: str | None = None
    language: str | None = None
    origin: str | None = None  # the file that lists it: the table's source, unless that has several manifests
    split: str | None = None  # in the manifest's own words
    columns: Columns = NO_COLUMNS  # all further fields of its row, such as `speaker`
    text_source: str = PERSON  # one of TEXT_SOURCES


@dataclass(frozen=True, eq=False)
class ClipTable:
    """Holds a column for each field of Clip. A clip is known by its row's number."""

    source: str  # the manifest or folder, for messages
    root: str
    names: Strings  # The byte range stays in the name, as stored runs have a hash of these very bytes.
    lengths: np.ndarray
    lines: np.ndarray
    offsets: np.ndarray
    texts: Strings
    languages: Categories
    origins: Categories
    splits: Categories
    columns: Strings  # a JSON object for each row that has any
    text_sources: Categories  # None stands for PERSON
    path_hashes: np.ndarray  # comparable within one process only
    passed_over: tuple[str, ...] = ()  # a folder's files that are not named as audio, or whose annotations are unread
    skipped: tuple[str, ...] = ()  # a sentence for each row of the manifest that cannot be a clip
    notes: tuple[str, ...] = ()  # what else its owner should know
    has_validation: bool = False  # the corpus has a validation split of its own beside this one
    held_out: tuple["ClipTable", ...] = ()  # the corpus's validation and test clips, if this is for training
    split: str = "all"  # the part of its corpus that this is
    is_legacy: bool = False  # It was listed for a run of release 0.3 or earlier, which keeps that release's rules.
    seen: np.ndarray | None = None  # the clips that opened at a run's start
    unreadable: frozenset[int] = frozenset()  # those that were named then as such
    resized: frozenset[int] = frozenset()  # those that were named then for a length that has changed

    def __post_init__(self) -> None:
        for column in vars(self).values():
            if isinstance(column, np.ndarray):
                column.setflags(write=False)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, clip: int) -> Clip:
        length, line, offset = self.lengths.item(clip), self.lines.item(clip), self.offsets.item(clip)
        text, language, split = self.text(clip), self.languages[clip], self.splits[clip]
        columns = json.loads(stored.decode()) if (stored := self.columns[clip]) else NO_COLUMNS
        origin, text_source = self.origin(clip), self.text_sources[clip] or PERSON
        return Clip(self.name(clip), length, line, offset, text, language, origin, split, columns, text_source)

    def name(self, clip: int) -> str:
        return os.fsdecode(self.names[clip])

    def path(self, clip: int) -> str:
        """Returns the clip's full path, with any byte range and channel."""
        return storage.join(self.root, self.name(clip))

    def file(self, clip: int) -> str:
        return address_of(self.path(clip)).file

    def byte_range(self, clip: int) -> range | None:
        return address_of(self.path(clip)).byte_range

    def origin(self, clip: int) -> str:
        return self.origins[clip] or self.source

    def language(self, clip: int) -> str | None:
        return self.languages[clip]

    def text(self, clip: int) -> str | None:
        return self.texts[clip].decode(errors="surrogateescape") or None

    def sourced_columns(self, clip: int, sample_rate: int) -> Columns:
        """Returns the clip's columns with its source, which for a clip that was never packed is its own file."""
        row = self[clip]
        return {SOURCE_FILE: self.path(clip), SOURCE_OFFSET: max(0, row.offset) / sample_rate, **row.columns}

    def label(self, clip: int) -> str:
        """Returns the clip's name, and what tells it from other segments of the same recording."""
        return self.name(clip) + self._start(clip)

    def describe(self, clip: int) -> str:
        line, path = self.lines[clip], printable(self.path(clip)) + self._start(clip)
        return f"{path} ({self.origin(clip)}, line {line})" if line else path

    def _start(self, clip: int) -> str:
        return "" if self.offsets[clip] == WHOLE else f" from sample {self.offsets[clip]:,}"

    @property
    def is_folder(self) -> bool:
        return not self.lines[0]

    @property
    def has_segments(self) -> bool:
        return bool(self.offsets.max(initial=WHOLE) != WHOLE)

    @property
    def has_text(self) -> np.ndarray:
        return self.texts.sizes > 0

    @property
    def is_pseudo_label(self) -> np.ndarray:
        """Returns a boolean for each row: whether it has a text that a model wrote."""
        return np.array([value == MODEL for value in self.text_sources.values])[self.text_sources.ids] & self.has_text

    @property
    def has_columns(self) -> bool:
        """Says whether a .tsv manifest of this table needs a .columns file."""
        return bool(self.columns.content or self.text_sources.ids.any())

    @property
    def has_languages(self) -> bool:
        """Says whether the clips are in several languages. Those that have none count as another."""
        return len(self) > 0 and bool(self.languages.ids.min() != self.languages.ids.max())

    def language_groups(self) -> tuple[list[str | None], np.ndarray]:
        """Returns the languages, and each clip's place among them. A table of one language does not name it."""
        if not self.has_languages:
            return [None], np.broadcast_to(np.int32(0), len(self))
        used = np.bincount(self.languages.ids) > 0
        places = (used.cumsum() - 1).astype(np.int32)
        return list(itertools.compress(self.languages.values, used)), places[self.languages.ids]

    def with_lengths(self, clips: np.ndarray, lengths: np.ndarray | int) -> "ClipTable":
        if (self.lengths[clips] == lengths).all():
            return self
        changed = self.lengths.copy()
        changed[clips] = lengths
        return replace(self, lengths=changed)

    def with_texts(self, texts: Iterable[str | None]) -> "ClipTable":
        return replace(self, texts=Strings.of(text or "" for text in texts))

    def with_text_sources(self, text_sources: Iterable[str]) -> "ClipTable":
        builder = CategoriesBuilder()
        for row, text_source in enumerate(text_sources):
            if text_source != PERSON:
                builder.set(row, text_source)
        return replace(self, text_sources=builder.build(len(self)))

    def with_columns(self, columns: Iterable[Columns]) -> "ClipTable":
        return replace(self, columns=Strings.of(json.dumps(each) if each else "" for each in columns))

    def only(self, clips: np.ndarray | list[int]) -> "ClipTable":
        """Returns these rows, which are in order, with the remarks on the whole table."""
        if len(clips) == len(self):
            return self
        builder = TableBuilder(self.source, self.root)
        builder.extend(self, np.asarray(clips).tolist())
        return replace(builder.build(), passed_over=self.passed_over, skipped=self.skipped, notes=self.notes)

    def find(self, labels: Iterable[str]) -> np.ndarray:
        """Returns the clips that have one of these labels."""
        wanted = TableBuilder(self.source, self.root)
        for match in filter(None, map(_LABEL.fullmatch, labels)):
            wanted.add(match[1], offset=int(match[2].replace(",", "")) if match[2] else WHOLE)
        keys = wanted.build().row_keys()
        return np.flatnonzero(np.isin(self.row_keys(), keys)) if len(keys) else np.zeros(0, int)

    def row_keys(self) -> np.ndarray:
        """Returns numbers that are equal for rows that start at the same place of the same recording."""
        return self.path_hashes + self.offsets.clip(min=0) if self.has_segments else self.path_hashes

    def first_rows(self) -> np.ndarray:
        """Returns the rows that do not repeat an earlier one's audio and transcript."""
        keys = self.row_keys() * 1_000_003 + self.lengths * (self.offsets != WHOLE)
        if self.has_text.any():
            keys = keys + np.fromiter((hash(self.text(clip)) for clip in range(len(self))), np.int64)
        return np.sort(np.unique(keys, return_index=True)[1])

    def repeated_rows(self) -> int:
        ordered = np.sort(self.row_keys())
        return len(self) - len(self.first_rows()) if (ordered[1:] == ordered[:-1]).any() else 0

    def fingerprint(self) -> str:
        """Hashes the names, offsets, lengths, languages and order, but not the root: a corpus may move."""
        digest = hashlib.sha256(self.names.content)
        digest.update(self.lengths.data)
        if self.has_segments:
            digest.update(self.offsets.data)
        if self.has_languages:
            digest.update(self.languages.ids.data)
        return digest.hexdigest()[:16]


class TableBuilder:
    def __init__(self, source: str, root: str):
        self.source = source
        self.set_root(root)
        self.lengths, self.lines, self.hashes = array("q"), array("i"), array("q")
        self.offsets = IntegersBuilder("q", WHOLE)
        self.names, self.texts, self.columns = StringsBuilder(), StringsBuilder(), StringsBuilder()
        self.languages, self.origins, self.splits = CategoriesBuilder(), CategoriesBuilder(), CategoriesBuilder()
        self.text_sources = CategoriesBuilder()
        self.passed_over, self.skipped, self.notes = list[str](), list[str](), list[str]()

    def set_root(self, root: str) -> None:
        self.root, self.prefix = root, root.rstrip("/") + "/"
        self.resolved_prefix = self.prefix if storage.is_url(root) else os.path.realpath(root).rstrip("/") + "/"

    def add(
        self,
        name: str,
        length: int = UNKNOWN_LENGTH,
        line: int = 0,
        offset: int = WHOLE,
        text: str | None = None,
        language: str | None = None,
        origin: str | None = None,
        split: str | None = None,
        columns: Columns = NO_COLUMNS,
        text_source: str = PERSON,
    ) -> None:
        """Adds a row from the fields of a Clip: making one for each of millions of rows would take seconds."""
        row = len(self.lengths)
        if offset != WHOLE:
            self.offsets.set(row, offset)
        if text:
            self.texts.set(row, text)
        if language is not None:
            self.languages.set(row, language)
        if origin is not None:
            self.origins.set(row, origin)
        if split is not None:
            self.splits.set(row, split)
        if columns:
            self.columns.set(row, json.dumps(columns))
        if text_source != PERSON:
            self.text_sources.set(row, text_source)
        name = name.removeprefix(self.prefix).removeprefix("./")
        self.names.add(name)
        self.lengths.append(length)
        self.lines.append(line)
        self.hashes.append(hash(name if name[:1] == "/" else self.resolved_prefix + name))

    def extend(self, table: ClipTable, clips: Iterable[int] | None = None) -> None:
        """Adds these rows of the table, or all of them. They keep their origin."""
        for clip in range(len(table)) if clips is None else clips:
            name, *fields = table[clip]
            self.add(storage.join(table.root, name), *fields)  # type: ignore[arg-type]

    def append(self, part: ClipTable) -> None:
        """Adds a part of this very manifest, under the same root, a column at a time."""
        for name in _BUILT_COLUMNS:
            getattr(self, name).set_from(len(self.lengths), getattr(part, name))
        for column, values in ((self.lengths, part.lengths), (self.lines, part.lines), (self.hashes, part.path_hashes)):
            column.frombytes(values.tobytes())
        self.take_remarks(part)

    def take_remarks(self, table: ClipTable) -> None:
        self.passed_over += (storage.join(table.root, name) for name in table.passed_over)
        self.skipped += table.skipped
        self.notes += table.notes

    def build(self) -> ClipTable:
        return ClipTable(
            source=self.source,
            root=self.root,
            lengths=np.asarray(self.lengths),
            lines=np.asarray(self.lines),
            path_hashes=np.asarray(self.hashes),
            passed_over=tuple(self.passed_over),
            skipped=tuple(self.skipped),
            notes=tuple(dict.fromkeys(self.notes)),
            **{name: getattr(self, name).build(len(self.lengths)) for name in _BUILT_COLUMNS},
        )


def evenly_spread(clips: np.ndarray, most: int) -> np.ndarray:
    return clips[np.unique(np.linspace(0, len(clips) - 1, most).astype(int))] if len(clips) else clips


def merged(source: str, tables: Iterable[ClipTable]) -> ClipTable:
    """Joins the tables of one source, with their remarks. There must be one at least."""
    builder = None
    for table in tables:
        builder = builder or TableBuilder(source, storage.absolute(source) if storage.is_folder(source) else table.root)
        builder.extend(table)
        builder.take_remarks(table)
    assert builder
    return builder.build()
