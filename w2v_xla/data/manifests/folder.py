"""Lists a folder of audio files, at any depth."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES, HEADERLESS, HEADERLESS_SUFFIXES, SNDFILE_SUFFIXES
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.annotations.sources import with_annotations
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.rows import EmptyCorpusError, bad_line, text_lines
from w2v_xla.data.manifests.sidecars import TRANSCRIPTS, Transcripts
from w2v_xla.data.manifests.split_names import is_held_out, splits_in
from w2v_xla.data.manifests.tables import METADATA, is_metadata, read_metadata
from w2v_xla.data.manifests.tar import COMPRESSED_SUFFIXES
from w2v_xla.data.manifests.transcript_tables import add_table_transcripts
from w2v_xla.data.table import NO_COLUMNS, Clip, ClipTable, TableBuilder
from w2v_xla.errors import first_few

AUDIO = "a folder of audio"
_MAX_GROUPS = 20
_BACKUP = re.compile(r"\.old\d*$")
# What lies beside audio in a corpus, and is passed over without a word.
_NOT_SOUND = (
    *(".txt", ".tsv", ".csv", ".json", ".jsonl", ".xml", ".yaml", ".md", ".pdf", ".html", ".log", ".jpg", ".png"),
    *(".wrd", ".ltr", ".phn", ".lab", ".scp", ".npy", ".columns", ".pfsx", *ANNOTATION_SUFFIXES),
    *("readme", "license"),
)


def visible_files(folder: str, splits_first: bool = False) -> list[str]:
    """Returns all files, sorted. A folder with links to it comes once: if `splits_first`, under a split's name."""
    root = storage.absolute(folder)
    names = _walk_url(root) if storage.is_url(root) else _walk(root, splits_first)
    return sorted(name for name in names if name and not (name.startswith(".") or "/." in name or name.endswith("/")))


def list_folder(folder: str, reading: Reading, names: list[str] | None = None) -> ClipTable:
    """Lists every audio file under `folder`, or among `names`, with lengths still unknown."""
    root, names = storage.absolute(folder), visible_files(folder) if names is None else names
    builder, transcripts = TableBuilder(folder, root), Transcripts(reading.columns)
    if reading.transcripts:
        for name in names:
            if name.endswith(TRANSCRIPTS):
                transcripts.read(name, storage.join(folder, name), text_lines(storage.join(root, name)))
    described = _described(root, names, reading, builder)
    not_sound = (*_NOT_SOUND, *METADATA, *reading.sidecars)
    for name in names:
        if name.lower().endswith(AUDIO_SUFFIXES):
            text, columns = transcripts.of(name) if transcripts.by_stem else (None, NO_COLUMNS)
            if described and (row := described.pop(unicodedata.normalize("NFC", name), None)):
                builder.add(*row._replace(name=name, line=0, origin=None, text=row.text or text))
            else:
                builder.add(name, text=text, columns=columns)
        elif not (name.lower().endswith(not_sound) or _BACKUP.search(name) or _is_loop(storage.join(root, name))):
            builder.passed_over.append(name)
    for name, row in described.items():  # Opening them will name those that are not there.
        builder.add(*row._replace(name=name))
    builder.notes += transcripts.notes()
    table = reading.with_sidecars(builder.build(), names)
    if reading.transcripts and reading.text_suffix is None and not reading.is_legacy:
        table = add_table_transcripts(table, names)
    table = with_annotations(table, reading, names)
    if not len(table):
        found = " ".join(passed_over_lines(table))
        raise EmptyCorpusError(
            f"{folder} holds no audio files ({' '.join(SNDFILE_SUFFIXES)}) and no known manifest. {found}".strip()
        )
    return table


def list_audio(folder: str, reading: Reading, names: list[str] | None = None) -> ClipTable:
    """Lists a folder as `list_folder` does, but reads none of Hugging Face's metadata files in it."""
    names = visible_files(folder) if names is None else names
    return list_folder(folder, reading, [name for name in names if posixpath.basename(name).lower() not in METADATA])


def _described(root: str, names: list[str], reading: Reading, builder: TableBuilder) -> dict[str, Clip]:
    """Reads what Hugging Face's metadata files say of each audio file, by its name under `root`."""
    rows: dict[str, Clip] = {}
    for name in names:
        if posixpath.basename(name).lower() in METADATA and is_metadata(
            path := storage.join(root, name), reading.is_legacy
        ):
            table = read_metadata(path, reading)
            builder.notes += table.notes
            for clip in range(len(table)):
                inside = posixpath.normpath(table.path(clip).removeprefix(builder.prefix))
                first = rows.setdefault(unicodedata.normalize("NFC", inside), row := table[clip])
                if (first.text, first.split) != (row.text, row.split):
                    raise bad_line(path, row.line, f"{first.origin}, line {first.line}, says otherwise of {row.name}")
    return rows


def passed_over_lines(table: ClipTable) -> list[str]:
    """Returns a sentence on the files that were passed over, for each suffix and cause."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in (storage.join(table.root, name) for name in table.passed_over):
        cause = lost_sound(path) or (
            "the name does not end as an audio file's does; if it is audio, rename it or list it in a manifest."
        )
        groups[cause, posixpath.splitext(path)[1].lower() if len(groups) < _MAX_GROUPS else ""].append(path)
    return [f"Left out {first_few(paths, 10)}: {cause}" for (cause, _), paths in groups.items()]


def lost_lines(table: ClipTable, is_scored: bool = True) -> list[str]:
    """Returns a sentence for each row or file that was asked for, and that could not become a clip.

    Unread annotations count only if the table `is_scored`, as a score would then be on a part of it.
    """
    names = (name for name in table.passed_over if is_scored or not name.lower().endswith(ANNOTATION_SUFFIXES))
    paths = (storage.join(table.root, name) for name in names)
    return [*table.skipped, *(f"Left out {path}: {cause}" for path in paths if (cause := lost_sound(path)))]


def lost_sound(path: str) -> str | None:
    """Says why a file that was passed over may hold audio all the same."""
    if os.path.islink(path) and not os.path.exists(path):
        return "it is a link to something that is not there; is a disk not mounted?"
    if path.lower().endswith(ANNOTATION_SUFFIXES):
        return "it has no text by a person on the tiers that are read. Correct it, or add its tier with --tier."
    if path.lower().endswith(HEADERLESS_SUFFIXES):
        return f"{HEADERLESS}."
    if path.lower().endswith(COMPRESSED_SUFFIXES):
        return "it is a compressed archive; unpack it."
    if path.lower().endswith((".tar", ".parquet")):
        return "archives are read only in a folder that has no loose audio, or when they are named."
    return None


def _walk(root: str, splits_first: bool) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=refuse):
        real = os.path.realpath(folder)
        if real in visited:  # A link back to a folder that was already listed.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith(".")
            and name != "lost+found"
            and not (real + "/").startswith(os.path.realpath(os.path.join(folder, name)).rstrip("/") + "/")
        )
        if splits_first:
            subfolders.sort(key=lambda name: (not is_held_out(name), not splits_in(name)))
        prefix = folder[len(root) :].strip("/")
        yield from (f"{prefix}/{name}" if prefix else name for name in files)


def _is_loop(path: str) -> bool:
    return os.path.islink(path) and os.path.islink(os.path.realpath(path))


def _walk_url(root: str) -> Iterator[str]:
    with storage.client_errors(root):
        files = storage.filesystem(root)
        prefix = files.info(root)["name"].rstrip("/") + "/"
        yield from (path.removeprefix(prefix) for path in files.find(root))
