"""Reads the annotations of what a user names: one such file, one recording, or a folder."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from w2v_xla import storage
from w2v_xla.data.manifests.annotations.choice import has_named_tier
from w2v_xla.data.manifests.annotations.document import Document
from w2v_xla.data.manifests.annotations.drafts import has_only_text_source
from w2v_xla.data.manifests.annotations.recordings import Recordings, SiblingIndex
from w2v_xla.data.manifests.annotations.segments import read_document, segments_of
from w2v_xla.data.manifests.base import Reading, folder_of
from w2v_xla.data.manifests.provenance import format_uncorrected_note
from w2v_xla.data.manifests.split_names import below_shared_folder, is_held_out, splits_in, unclear_splits
from w2v_xla.data.table import MODEL, Clip, ClipTable, TableBuilder
from w2v_xla.errors import W2vError, first_few

ANNOTATIONS = "annotations"
_TIER = "Add its own tier with another --tier"
_WHERE = "Put each beside its recording, under the same name"


def read_annotations(path: str, reading: Reading, index: SiblingIndex | None = None) -> ClipTable:
    """Reads a file of annotations that was named by itself."""
    builder = TableBuilder(path, folder := folder_of(path))
    recordings = Recordings(storage.join(folder, name) for name in (index or SiblingIndex()).list_siblings(path))
    document = read_document(storage.absolute(path), recordings, reading)
    if reading.transcripts and has_only_text_source(document, MODEL):
        raise W2vError(format_uncorrected_note([path]))
    if not (match := recordings.of(document)):
        raise W2vError(f"The recording of {path} is not there, such as {_expected(document)}. {_WHERE}.")
    for clip in segments_of([(document, match)], reading, builder).get(match[0], ()):
        builder.add(*clip)
    if not builder.lengths:
        raise _no_annotation(builder)
    return builder.build()


def read_recording(path: str, reading: Reading) -> ClipTable:
    """Reads an audio file that was named by itself, with the transcript or the annotations that have its name."""
    builder = TableBuilder(path, folder_of(path))
    builder.add(posixpath.basename(path))
    table = builder.build()
    if not reading.annotation_suffixes:
        return table
    own = select_own_annotations(table.path(0), names := SiblingIndex().list_siblings(path), reading)
    return with_annotations(reading.with_sidecars(table, names), reading, own) if own else table


def select_own_annotations(recording: str, names: Sequence[str], reading: Reading) -> list[str]:
    """Return the annotation files among `names`, in the directory of `recording`, that are named after it."""
    recordings, directory = Recordings([recording]), posixpath.dirname(recording)
    annotations = (name for name in names if name.lower().endswith(reading.annotation_suffixes))
    return [name for name in annotations if recordings.beside(storage.join(directory, name))]


def with_annotations(table: ClipTable, reading: Reading, names: Sequence[str]) -> ClipTable:
    """Puts its segments in the place of each annotated recording. `names` are the files under the table's root."""
    paths = [storage.join(table.root, name) for name in names if name.lower().endswith(reading.annotation_suffixes)]
    if not paths:
        return table
    if not reading.annotations:
        return _noted(table, f"{first_few(paths)}: these annotations are not read. w2v-manifest --tier reads them.")
    recordings = Recordings(map(table.path, range(len(table))))
    references = (table.has_text & ~table.is_pseudo_label).nonzero()[0].tolist()
    transcribed = set() if reading.tiers else set(map(table.path, references))
    unread = {path for path in paths if transcribed.intersection(recordings.beside(path))}
    if transcribed and (len(transcribed) == len(table) or reading.is_legacy):
        unread = set(paths)
    documents = [read_document(path, recordings, reading) for path in paths if path not in unread]
    matches = {document.path: recordings.of(document) for document in documents}
    uncorrected = {document.path for document in documents if has_only_text_source(document, MODEL)}
    unread |= {path for path, match in matches.items() if match and match[0] in transcribed}
    if unread:
        cause = "there are transcripts here already, so these annotations are not read. w2v-manifest --tier reads them"
        table = _noted(table, f"{first_few(sorted(unread))}: {cause}.")
    if uncorrected := uncorrected - unread:
        table = _noted(table, format_uncorrected_note(sorted(uncorrected)))
    with_text = [document.path for document in documents if document.tiers and document.path not in unread]
    excluded = unread | uncorrected
    if not (documents := [document for document in documents if document.path not in excluded]):
        if uncorrected and not len(table):
            raise W2vError(table.notes[-1])
        return table
    if not any(matches[document.path] for document in documents):
        lost = f"No recording was found for {first_few([document.path for document in documents])}. {_WHERE}."
        if reading.tiers or not len(table):
            raise W2vError(lost)
        return _noted(table, lost)
    builder = TableBuilder(table.source, table.root)
    builder.take_remarks(table)
    # Opening a recording that is not there will name it, and count its segments as lost.
    matched = [(document, matches[document.path] or (_expected(document), 0)) for document in documents]
    for document, (recording, _) in matched:
        said, heard = map(splits_in, below_shared_folder([document.path, recording]))
        if (said & splits_in(document.path.removeprefix(builder.prefix))) - heard - {"train"}:
            raise unclear_splits(f"{document.path} is named as held out, and its recording {recording} is not")
    segments = segments_of(matched, reading, builder)
    listed = {*segments, *(table.path(clip) for clip in range(len(table)) if table.text(clip) or not reading.tiers)}
    read = {document.path for document in documents if not reading.tiers or has_named_tier(document, reading.tiers)}
    for path in (path for path in with_text if path not in read and (matches[path] or [path])[0] not in listed):
        if is_held_out(posixpath.dirname(name := path.removeprefix(builder.prefix))) and path not in uncorrected:
            raise W2vError(
                f"{path} is held out, and has no text on a tier named {' or '.join(reading.tiers)}. {_TIER}."
            )
        builder.passed_over.append(name)
    return _in_place(table, segments, recordings, builder, not reading.tiers)


def _in_place(
    table: ClipTable, segments: dict[str, list[Clip]], recordings: Recordings, builder: TableBuilder, keeps_rest: bool
) -> ClipTable:
    copies = {copy for path in segments for copy in recordings.named(posixpath.splitext(path)[0])} - segments.keys()
    bare = []
    for clip in range(len(table)):
        row, path = table[clip], table.path(clip)
        for each in (own := segments.pop(path, [])):
            builder.add(*each._replace(language=row.language, split=row.split, columns={**row.columns, **each.columns}))
        if not own and (row.text or path not in copies):
            bare += [path] * (not row.text)
            if row.text or keeps_rest:
                builder.add(*row)
    for each in (each for outside in segments.values() for each in outside):
        builder.add(*each)
    if not builder.lengths:
        raise _no_annotation(builder)
    if copies:
        builder.notes.append(f"Left out {first_few(sorted(copies), 10)}: each is named as a copy of an annotated file.")
    if bare:
        fate = "are listed whole, with no text. w2v-manifest --tier leaves them out" if keeps_rest else "are left out"
        builder.notes.append(f"{len(bare):,} recordings have no annotation to read, and {fate}: {first_few(bare, 10)}.")
    return builder.build()


def _noted(table: ClipTable, note: str) -> ClipTable:
    return replace(table, notes=(*table.notes, note))


def _no_annotation(builder: TableBuilder) -> W2vError:
    return W2vError(" ".join([f"{builder.source} has no annotation with a text and times.", *builder.skipped[:3]]))


def _expected(document: Document) -> str:
    return f"{posixpath.splitext(document.path)[0]}.wav"
