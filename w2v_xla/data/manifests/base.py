"""Holds what the readers of manifests share: a row's known keys, seconds into samples, and relative paths."""

import functools
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.data.decoders.address import address_of
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.annotations.document import Annotation
from w2v_xla.data.manifests.annotations.subtitles import unroll_cues
from w2v_xla.data.manifests.placeholders import remove_placeholders
from w2v_xla.data.manifests.provenance import CONFIDENCE, get_text_source, is_release_3_listing_row
from w2v_xla.data.manifests.rows import EmptyCorpusError, Row, bad_line, checked_text
from w2v_xla.data.manifests.sidecars import USUAL_SUFFIXES, SidecarOptions, with_sidecars
from w2v_xla.data.manifests.split_names import splits_in
from w2v_xla.data.table import (
    MODEL,
    NO_COLUMNS,
    PERSON,
    TEXT_SOURCE,
    TEXT_SOURCES,
    UNKNOWN_LENGTH,
    WHOLE,
    ClipTable,
    Columns,
    TableBuilder,
    merged,
)
from w2v_xla.errors import W2vError
from w2v_xla.outputs import OutputInfo, find_output

TEXT_KEYS = (
    *("text", "sentence", "transcription", "transcript", "normalized_text"),
    *("raw_text", "raw_transcription", "text_normalized", "text_original", "txt", "wrd"),
)
_LANGUAGE_KEYS = ("lang", "source_lang", "language", "locale")
_SPLIT_KEYS = ("split", "subset", "partition", "set")
_SPEAKER_KEYS = ("speaker", "speaker_id", "client_id")
AUDIO_KEYS = ("audio_filepath", "audio_file", "audio_filename", "file_name", "offset", "duration", "channel_selector")
# Carried into another manifest, these would be read as its rows' own audio, text, language or split.
_NOT_COLUMNS = {*AUDIO_KEYS, *TEXT_KEYS, *_LANGUAGE_KEYS, *_SPLIT_KEYS, "text_filepath", "_skipme", ""}
# None of these can be a transcript under another name, so a row that has only these needs no remark.
_USUAL_KEYS = {*AUDIO_KEYS, "audio", "lang", "speaker", "source", "source_filepath", "source_offset"}
_MAX_SECONDS = 10**7
# Kaldi's and Lhotse's paths start from their recipe's folder, some levels above the manifest.
_LEVELS_ABOVE = 3


class Reading(NamedTuple):
    """Says how to read a manifest. Transcripts and further columns take gigabytes for millions of rows."""

    sample_rate: int
    transcripts: bool = True
    columns: bool = False
    text_suffix: str | None = None  # of the files that hold transcripts, in place of the usual ones
    symbols: bool = False  # Labels are symbols such as phones, and not letters.
    adapt: Callable[[Row], Row] | None = None  # rewrites a row before it is read, and may get its own result again
    tiers: tuple[str, ...] = ()  # of annotations, where there is a choice
    annotations: bool = True  # Those beside recordings are read.
    keeps_lines: bool = False  # A transcript in a file of its own keeps its lines, for alignment.
    reviewed: frozenset[str] = frozenset()  # real paths of files and directories whose drafts a person has reviewed
    is_legacy: bool = False  # This and the next two are set by data/upgrade/release_3.py.
    find_output: Callable[[str], OutputInfo | None] = find_output
    unroll_cues: Callable[[list[Annotation]], list[Annotation]] = unroll_cues

    @classmethod
    def of(cls, config: Config) -> "Reading":
        rate, symbols = config.data.sample_rate, config.ctc.labels == "symbols"
        return cls(rate, config.needs_transcripts, config.section_of("objective").needs_columns, symbols=symbols)

    def with_sidecars(self, table: ClipTable, names: Sequence[str] | None = None) -> ClipTable:
        options = SidecarOptions(self.sidecars, self.sample_rate, self.find_draft, self.keeps_lines, self.is_legacy)
        return with_sidecars(table, options, names)

    def find_draft(self, path: str) -> OutputInfo | None:
        """Return the record of `path` if a command wrote transcripts there. A reviewed draft's text is a person's."""
        if (output := self.find_output(path)) is None or output.text_source is None:
            return None
        return replace(output, text_source=PERSON) if self.is_reviewed(path) else output

    def is_reviewed(self, path: str) -> bool:
        parts = resolve_path(path).split("/") if self.reviewed else []
        return any("/".join(parts[:count]) in self.reviewed for count in range(1, len(parts) + 1))

    def validate_texts(self, table: ClipTable) -> ClipTable:
        """Return `table` without placeholders, and with a person as the text source if its manifest was reviewed."""
        if self.is_reviewed(table.source):
            table = table.with_text_sources(())
        return table if self.is_legacy else remove_placeholders(table)

    @property
    def sidecars(self) -> tuple[str, ...]:
        """Gives the suffixes of the transcripts to look for beside the audio."""
        return tuple(suffix for suffix in self._suffixes if not suffix.endswith(ANNOTATION_SUFFIXES))

    @property
    def annotation_suffixes(self) -> tuple[str, ...]:
        """Gives the suffixes of the annotations to look for beside the audio."""
        return tuple(suffix for suffix in self._suffixes if suffix.endswith(ANNOTATION_SUFFIXES))

    @property
    def _suffixes(self) -> tuple[str, ...]:
        if not self.transcripts or self.text_suffix == "":
            return ()
        return (self.text_suffix.lower(),) if self.text_suffix else (*USUAL_SUFFIXES, *ANNOTATION_SUFFIXES)


class Manifest(NamedTuple):
    kind: str  # for messages
    path: str
    read: Callable[[str, Reading], ClipTable]


class NoClip(Exception):
    """A well-formed row gives nothing to train on. The message is the cause."""


def unknown_manifest(path: str, sign: str) -> W2vError:
    return W2vError(
        f"{path} is not a manifest that we know: {sign}. Those are fairseq's, Common Voice's, Kaldi's, Lhotse's and "
        "NeMo's, tar and parquet files, and ELAN, TextGrid, SRT and VTT files. The simplest to write has lines like "
        '{"audio_filepath": "a.wav"}.'
    )


def read_together(source: str, manifests: Sequence[Manifest], reading: Reading) -> ClipTable:
    def read(manifest: Manifest) -> ClipTable:
        table = manifest.read(manifest.path, reading)
        is_cheap = not storage.is_url(table.root) or reading.text_suffix  # A bucket is slow to list folder by folder.
        is_listed = storage.is_folder(table.source)
        return reading.validate_texts(reading.with_sidecars(table) if is_cheap and not is_listed else table)

    return read(manifests[0]) if len(manifests) == 1 else merged(source, map(read, manifests))


@functools.lru_cache(maxsize=64)
def keys_of(keys: tuple[str, ...]) -> tuple[str | None, ...]:
    """Returns the keys of a row that hold its text, its language, its split and its speaker."""
    spelt = {key.strip().lower(): key for key in keys}
    fields = (TEXT_KEYS, _LANGUAGE_KEYS, _SPLIT_KEYS, _SPEAKER_KEYS)
    return tuple(next((spelt[key] for key in known if key in spelt), None) for known in fields)


def columns_of(row: Row) -> Columns:
    """Returns a row's further fields that hold a scalar. Its speaker, under whichever key, is the text `speaker`."""
    columns = {
        key: value
        for key, value in row.items()
        if isinstance(value, str | int | float) and _word(value) and key.strip().lower() not in _NOT_COLUMNS
    }
    if TEXT_SOURCE in columns and str(columns[TEXT_SOURCE]).strip().lower() in TEXT_SOURCES:
        del columns[TEXT_SOURCE]
    if speaker := keys_of(tuple(columns))[3]:
        columns["speaker"] = str(columns.pop(speaker)).strip()
    return columns


class ManifestBuilder(TableBuilder):
    """Fills a table from the rows of one file. Without a `root`, the first row's path decides that."""

    def __init__(self, path: str, reading: Reading, root: str = ""):
        super().__init__(path, root)
        self.reading = reading
        self.keys: tuple[str, ...] = ()
        self.keys_without_text: tuple[str, ...] = ()
        self.known_keys = keys_of(())

    def described(self, row: Row) -> tuple[Any, str | None, str | None]:
        """Returns a row's text, language and split."""
        if self.reading.adapt:
            row = self.reading.adapt(row)
        if (keys := tuple(row)) != self.keys:  # Most rows have the keys of the one before.
            self.keys, self.known_keys = keys, keys_of(keys)
            if self.known_keys[0] is None:
                self.keys_without_text = keys
        text_key, language_key, split_key, _ = self.known_keys
        split = _word(row[split_key]) if split_key else None
        if split and str(split_key).lower() != "split" and not splits_in(split):  # A subset may be a topic.
            split = None
        return row[text_key] if text_key else None, _word(row[language_key]) if language_key else None, split

    def seconds(self, value: Any, what: str, line: int) -> float:
        try:
            if 0 <= (seconds := float(value)) < _MAX_SECONDS and value is not True:
                return seconds
        except (TypeError, ValueError, OverflowError):
            pass
        raise bad_line(self.source, line, f"{what} must be a number of seconds, 0 or more; got {str(value)[:60]!r}")

    def add_row(self, name: str, line: int, row: Row, start: float | None = None, seconds: float | None = None) -> None:
        """Adds a clip with the row's fields. Without `start` it is a whole file; without `seconds`, all the rest."""
        name, reading = name.replace("\\", "/"), self.reading
        if not self.root:
            self.set_root(find_root(self.source, name))
        length = UNKNOWN_LENGTH if seconds is None else round(seconds * reading.sample_rate)
        if length == 0:
            return self.skip(line, name, "it has no length")
        offset = WHOLE if start is None else round(start * reading.sample_rate)
        text, language, split = self.described(row)
        text = checked_text(text, self.source, line) if reading.transcripts else None
        columns = columns_of(row) if reading.columns else NO_COLUMNS
        text_source = self._get_text_source(row) if text and (TEXT_SOURCE in row or CONFIDENCE in row) else PERSON
        self.add(name, length, line, offset, text, language, None, split, columns, text_source)

    def _get_text_source(self, row: Row) -> str:
        is_unlabeled = TEXT_SOURCE not in row and is_release_3_listing_row(row)
        return self._listing_text_source if is_unlabeled else get_text_source(row)

    @functools.cached_property
    def _listing_text_source(self) -> str:
        """The text source of a listing of release 0.3, which only its journal can show to be the aligner."""
        return ((output := find_output(self.source)) and output.text_source) or MODEL

    def skip(self, line: int, name: str, cause: object, path: str | None = None) -> None:
        self.skipped.append(f"Left out {name} ({path or self.source}, line {line}): {cause}.")

    def build(self, may_be_empty: bool = False) -> ClipTable:
        if not self.lengths and not may_be_empty:
            error_type = W2vError if self.skipped else EmptyCorpusError
            raise error_type(" ".join([f"{self.source} lists no clip that can be read.", *self.skipped[:3]]))
        if self.reading.transcripts and not self.texts.content.tell() and set(self.keys_without_text) - _USUAL_KEYS:
            self.notes.append(
                f"{self.source} has no key or column that we take for a transcript, such as text. It has: "
                f"{', '.join(self.keys_without_text)[:300]}."
            )
        return super().build()


def _word(value: Any) -> str | None:
    """Returns a cell as text, or None if it is empty, for which pandas writes NaN."""
    return None if value is None or value != value else str(value).strip() or None


def resolve_path(path: str) -> str:
    return (path if storage.is_url(path) else os.path.realpath(storage.absolute(path))).rstrip("/")


def folder_of(path: str) -> str:
    return posixpath.dirname(storage.absolute(path))


def find_root(manifest: str, first_name: str) -> str:
    """Returns the folder that relative paths start from: the manifest's, the working folder, or one above the first."""
    folder, name = folder_of(manifest), address_of(first_name).file
    if name.startswith("/") or storage.is_url(name):
        return folder
    above = [folder.rsplit("/", levels)[0] for levels in range(1, _LEVELS_ABOVE + 1)]
    places = [folder, storage.absolute("."), *(each for each in above if each and not each.endswith((":", ":/")))]
    for place in places:
        if storage.as_spelt(storage.join(place, name)):
            return place
    subfolder = posixpath.dirname(name)  # The first file may be lost, and the others there.
    return next((place for place in places if storage.is_folder(storage.join(place, subfolder))), folder)
