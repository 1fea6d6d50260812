"""Reads tables that give the transcripts of loose audio files by name, such as MLS's transcripts.txt."""

import csv
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.annotations.languages import is_translation_language
from w2v_xla.data.manifests.base import TEXT_KEYS
from w2v_xla.data.manifests.rows import bad_line, checked_text, clean_cell, normalize_column_name, text_lines
from w2v_xla.data.manifests.sidecars import TIMESTAMPS, TRANSCRIPTS, name_key, without_sidecars
from w2v_xla.data.manifests.tables import METADATA, is_metadata, unquote_cell
from w2v_xla.data.table import PERSON, ClipTable
from w2v_xla.errors import first_few

_SUFFIXES = (".txt", ".tsv", ".csv")
# Without a header, only the file's name tells transcripts from labels, speakers or translations.
_TABLE_NAME = re.compile(r".*(transcri|line_index|(?<![a-z])(text|sentence|prompt|metadata)s?(?![a-z]))")
_TRANSLATION_NAME = re.compile("transl|tradu|bersetz|gloss")
# A directory with another name and no audio may be a translation's, or a speaker's whose audio is missing.
_TEXT_DIRECTORY = re.compile(r"(transcript(ion)?|text|txt|etc|doc|meta|(meta)?data|label|annotation|prompt|list)s?")
# These mark a table of segments, or one of Common Voice's, some of which list rejected clips.
_MANIFEST_COLUMNS = {"start", "end", "offset", "begin", "start_time", "end_time", "client_id"}
_FIX = "Give it the header file_name,text and the name metadata.csv. w2v-manifest --text-suffix '' reads no text"
_MAX_HEADER_LINE = 6
_MAX_OTHER_FILES = 100  # A corpus may have a .txt for each clip in a directory of its own.

type _Rows = list[tuple[int, list[str]]]


class _NotTranscriptsError(Exception):
    """A table's cells may be something other than a person's transcripts. The message is the reason."""


class _Layout(NamedTuple):
    name_column: int
    text_column: int
    has_header: bool


def is_transcript_table(path: str) -> bool:
    """Return whether the name or the header of the file at `path` says that it lists transcripts."""
    name = posixpath.basename(path).lower()
    if not name.endswith(_SUFFIXES) or name.endswith(TRANSCRIPTS) or (name in METADATA and is_metadata(path)):
        return False
    with storage.open_text(path) as file:
        lines = list(filter(str.strip, file.read(4096).split("\n")))
    return bool(_TABLE_NAME.match(name)) or any(map(_is_header, lines[:_MAX_HEADER_LINE]))


def add_table_transcripts(table: ClipTable, names: Sequence[str]) -> ClipTable:
    """Give each clip that has no text, or only a draft's, its line of the tables among `names`."""
    has_reference = table.has_text & ~table.is_pseudo_label
    candidates = [] if has_reference.all() else without_sidecars(names, _SUFFIXES)
    likely = [name for name in candidates if _TABLE_NAME.match(posixpath.basename(name).lower())]
    likely += sorted(set(candidates) - set(likely), key=lambda name: (name.endswith(".txt"), name))[:_MAX_OTHER_FILES]
    if not (likely := [name for name in likely if is_transcript_table(storage.join(table.root, name))]):
        return table
    index, texts, notes, unread = _ClipIndex(table), dict[int, tuple[str, str]](), list[str](), defaultdict(list)
    for name in likely:
        rows, separator = _read_rows(path := storage.join(table.root, name))
        try:
            layout = _find_layout(rows, separator, index, name)
        except _NotTranscriptsError as error:
            unread[str(error)].append(path)
            continue
        unmatched = []
        for line, clip_name, text in _select_cells(rows, layout, path):
            clips = index.find_clips(clip_name, name)
            if len({posixpath.splitext(table.name(clip))[0] for clip in clips}) > 1:
                choices = first_few(list(map(table.name, clips)))
                raise bad_line(path, line, f"{clip_name} may be {choices}. Give its path")
            if not clips and (clip_name + text).count('"') % 2:
                raise bad_line(path, line, f"it continues a quoted text of the line before. Join the lines. {_FIX}")
            unmatched += [f"{clip_name} (line {line})"] * (not clips)
            for clip in (clip for clip in clips if checked_text(text, path, line) and not has_reference[clip]):
                if texts.setdefault(clip, (text, f"{path}, line {line}"))[0] != text:
                    raise bad_line(path, line, f"{clip_name} has another transcript in {texts[clip][1]}. Remove one")
        unused = f" No audio file has the name {first_few(unmatched)}." * bool(unmatched)
        notes.append(f"Transcripts are read from column {layout.text_column + 1} of {path}.{unused}")
    notes += (f"{first_few(paths)}: not read, as {reason}." for reason, paths in unread.items())
    table = table.with_texts(texts[clip][0] if clip in texts else table.text(clip) for clip in range(len(table)))
    table = table.with_text_sources(PERSON if clip in texts else table[clip].text_source for clip in range(len(table)))
    return replace(table, notes=(*table.notes, *notes))


class _ClipIndex:
    """Looks up clips by a file name, with or without its directories and its suffix."""

    def __init__(self, table: ClipTable):
        self.by_path, self.by_stem = defaultdict[str, list[int]](list), defaultdict[str, list[str]](list)
        for clip in range(len(table)):
            self.by_path[f"/{_get_stem(table.name(clip))}"].append(clip)
        self.root, self.audio_directories = name_key(table.root.rstrip("/")), {"/"}
        for path in self.by_path:
            self.by_stem[posixpath.basename(path)].append(path)
            self.audio_directories.update(path[: match.end()] for match in re.finditer("/", path))

    def has_name(self, cell: str) -> bool:
        return posixpath.basename(_get_stem(clean_cell(cell))) in self.by_stem

    def find_clips(self, cell: str, table_name: str) -> list[int]:
        """Return the clips that `cell` names, under the nearest directory of `table_name` that contains audio."""
        stem = "/" + re.sub(r"^(\.*/)+", "", _get_stem(clean_cell(cell)))
        directory, qualifiers = name_key(f"/{table_name}").rpartition("/")[0], set[str]()
        if clips := self.by_path.get(directory + stem):
            return clips
        while f"{directory}/" not in self.audio_directories:
            directory, _, part = directory.rpartition("/")
            qualifiers.update(() if _TEXT_DIRECTORY.fullmatch(part) else (part,))
        return [
            clip
            for path in self.by_stem.get(posixpath.basename(stem), [])
            if path.startswith(f"{directory}/") and qualifiers.issubset(path.split("/"))
            # The second condition accepts the absolute paths of a corpus that was moved.
            if (self.root + path).endswith(stem) or (path.count("/") > 1 and stem.endswith(path))
            for clip in self.by_path[path]
        ]


def _find_layout(rows: _Rows, separator: str, index: _ClipIndex, table_name: str) -> _Layout:
    """Return the table's layout. Raise _NotTranscriptsError unless it is clearly a table of transcripts."""
    stem = posixpath.splitext(posixpath.basename(table_name))[0].lower()
    columns = list(itertools.zip_longest(*(cells for _, cells in rows), fillvalue=""))
    counts = [sum(map(index.has_name, set(cells))) for cells in columns]
    if len(counts) < 2 or 2 * max(counts) < min(len(rows), len(index.by_stem)) or not max(counts):
        raise _NotTranscriptsError("its rows are not audio files' names with their text")
    name_column = counts.index(max(counts))
    names, header = columns[name_column], list(map(normalize_column_name, rows[0][1]))
    if not any(index.find_clips(name, table_name) for name in names):
        raise _NotTranscriptsError("its rows name the audio files of another directory")
    name_words = set(re.findall(r"[^\W\d_]+", stem)) - {"id", "to", "per"}
    if _TRANSLATION_NAME.search(stem) or any(map(is_translation_language, name_words)):
        raise _NotTranscriptsError("its name may be that of a translation. If it has transcripts, rename it")
    header = [] if index.has_name(names[0]) else header
    if _MANIFEST_COLUMNS.intersection(header) or TIMESTAMPS.search("\t".join(rows[-1][1][name_column + 1 :])):
        raise _NotTranscriptsError("it has times, or is a manifest")
    if text_key := next((key for key in TEXT_KEYS if key in header), None):
        return _Layout(name_column, header.index(text_key), has_header=True)
    fix = "If a person transcribed it, give it a header with `text` for that column"
    # A first row whose audio is missing is not a header. Without a header, only LJSpeech's metadata has transcripts.
    if (header and not re.search(r"[\d/.]", names[0])) or ("metadata" in stem and separator != "|"):
        raise _NotTranscriptsError(f"no column is named as the transcript. {fix}")
    has_suffixes = all(name.lower().endswith(AUDIO_SUFFIXES) for name in filter(index.has_name, names))
    if (separator, len(columns), name_column) == ("\t", 2, 0) and has_suffixes:
        raise _NotTranscriptsError(f"it has the format that w2v-transcribe prints: a path, a tab and a text. {fix}")
    width = min(len(cells) for _, cells in rows if len(cells) > 1)  # _select_cells rejects rows of unequal widths.
    if (text_column := _choose_text_column(columns[:width], name_column)) is None:
        raise _NotTranscriptsError(f"several columns may be the transcript. {fix}")
    return _Layout(name_column, text_column, has_header=False)


def _select_cells(rows: _Rows, layout: _Layout, path: str) -> Iterator[tuple[int, str, str]]:
    """Yield each row's line number, file name and text. A separator inside a text must not cut it short."""
    width = max(2, len(rows[0][1]))
    for line, cells in rows[layout.has_header :]:
        if any(cells[width:]) or (not layout.has_header and 1 < len(cells) < width):
            raise bad_line(path, line, f"it has {len(cells)} cells, and the first row {len(rows[0][1])}. {_FIX}")
        cells = [*cells, *[""] * width]
        yield line, cells[layout.name_column], cells[layout.text_column]


def _get_stem(name: str) -> str:
    return name_key(posixpath.splitext(name)[0] if name.lower().endswith(AUDIO_SUFFIXES) else name)


def _is_header(line: str) -> bool:
    columns = set(map(normalize_column_name, re.split("[\t|,;]", line)))
    return len(columns) > 1 and not columns.isdisjoint(TEXT_KEYS)


def _read_rows(path: str) -> tuple[_Rows, str]:
    """Return the cells of each line, from the header on if there is one, and the separator. A title may come first."""
    lines = list(text_lines(path))
    lines = lines[next((index for index, (_, x) in enumerate(lines[:_MAX_HEADER_LINE]) if _is_header(x)), 0) :]
    if not lines:
        return [], " "
    first_line = lines[0][1]
    has_spaced_cells = path.lower().endswith(".csv") or _is_header(first_line)
    patterns = ("\t", r"\|", "[;,]" if has_spaced_cells else "[;, ]")
    separator = next((match[0] for pattern in patterns if (match := re.search(pattern, first_line))), " ")
    return [(number, [cell.strip() for cell in _split_line(line, separator)]) for number, line in lines], separator


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split(maxsplit=1)
    if separator in ";,":
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [unquote_cell(cell, all_quoted=line[0] == '"') for cell in line.split(separator)]


def _choose_text_column(columns: Sequence[Sequence[str]], name_column: int) -> int | None:
    """Return the last column that has letters, or None if another may be the transcript.

    Each other must mostly equal it, as LJSpeech's two do, or have single words beside its phrases, as speaker IDs do.
    """
    letters = [["".join(filter(str.isalpha, cell.lower())) for cell in cells] for cells in columns]
    candidates = [index for index, cells in enumerate(letters) if index != name_column and any(cells)]
    *others, chosen = candidates or [name_column + 1 if name_column + 1 < len(columns) else 0]
    has_phrases = [any(" " in cell for cell in cells) for cells in columns]
    for index in (index for index in others if has_phrases[index] or not has_phrases[chosen]):
        if 2 * sum(first == second for first, second in zip(letters[index], letters[chosen])) <= len(letters[index]):
            return None
    return chosen
