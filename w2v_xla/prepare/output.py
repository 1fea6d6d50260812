"""Writes manifests: in fairseq's form where that can hold the clips, and otherwise in NeMo's."""

import posixpath
from collections.abc import Iterable, Mapping

from w2v_xla import storage
from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.manifests.fairseq import COLUMNS, files_beside, write_columns, write_manifest, write_transcripts
from w2v_xla.data.manifests.find import UNFINISHED
from w2v_xla.data.manifests.nemo import write_nemo
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError
from w2v_xla.outputs import OutputWriter, Overwrite, move_to_backup
from w2v_xla.prepare.report import say

SUFFIXES = (".tsv", ".jsonl")


def earlier_files(out: str, stems: Iterable[str]) -> list[str]:
    """Returns the manifests of these names in `out`, and then their labels and columns."""
    paths = [storage.join(out, stem + suffix) for stem in stems for suffix in SUFFIXES]
    beside = (file for path in paths if path.endswith(".tsv") for file in files_beside(path))
    return [*filter(storage.is_file, paths), *beside]


def refuse_to_write_over(out: str, paths: Iterable[str]) -> None:
    """Raises if there is any such path, unless a stopped command left it, which the same command may finish."""
    if not storage.is_folder(storage.join(out, UNFINISHED)) and (path := next(iter(paths), None)):
        raise W2vError(f"{path} exists, and a run may depend on it. Choose another --out, or pass --force.")


def suffix_for(tables: list[ClipTable]) -> str:
    languages = {table.languages.values[n] for table in tables for n in set(table.languages.ids.tolist())}
    names = (table.name(clip) for table in tables for clip in range(len(table)))
    has_channels = any(split_channel(name)[1] is not None for name in names)
    return ".jsonl" if len(languages) > 1 or has_channels or any(table.has_segments for table in tables) else ".tsv"


def write_splits(
    out: str, tables: Mapping[str, ClipTable], stems: Iterable[str], sample_rate: int, root: str | None = None
) -> None:
    """Writes each table under its file name, in place of the files that have one of the `stems`.

    Nothing is lost: an earlier file that differs is set aside. The first table comes last, as the sign that all are
    there.
    """
    drafts, names = storage.join(out, UNFINISHED), []
    for name, table in reversed(list(tables.items())):
        draft, clips = storage.join(drafts, name), range(len(table))
        if name.endswith(".jsonl"):
            write_nemo(draft, table, sample_rate, root)
        else:
            write_manifest(draft, table, clips, root)
            if table.has_text.any():
                write_transcripts(draft, table, clips)
                names.append(f"{posixpath.splitext(name)[0]}.wrd")
            if table.has_columns:
                write_columns(draft, table)
                names.append(posixpath.splitext(name)[0] + COLUMNS)
        names.append(name)
    for stem in stems:
        own = [name for name in names if posixpath.splitext(name)[0] == stem]
        same = {name for name in own if _is_same(storage.join(out, name), storage.join(drafts, name))}
        for path in earlier_files(out, [stem]):
            name = posixpath.basename(path)
            still_fits = name not in own and not name.endswith(SUFFIXES) and own and same.issuperset(own)
            if name not in same and not still_fits:
                move_to_backup(path)
    writer = OutputWriter("w2v-manifest", Overwrite.ANY_FILE)
    for name in names:
        writer.move_file(storage.join(drafts, name), path := storage.join(out, name))
        if name in tables:
            table, has_words = tables[name], f"{posixpath.splitext(name)[0]}.wrd" in names
            hours = table.lengths.sum() / sample_rate / 3600
            say(f"Wrote {path}{' and its .wrd' * has_words}: {len(table):,} clips, {hours:,.2f} hours")
    storage.remove(drafts)


def _is_same(path: str, draft: str) -> bool:
    return storage.size(path) == storage.size(draft) and storage.read_bytes(path) == storage.read_bytes(draft)
