"""Makes one corpus of the files that a shell pattern such as clips/*.wav gives, listing each directory once."""

import functools
import os
import posixpath
from collections.abc import Sequence

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.annotations.drafts import has_only_text_source
from w2v_xla.data.manifests.annotations.recordings import Recordings, SiblingIndex
from w2v_xla.data.manifests.annotations.segments import read_document
from w2v_xla.data.manifests.annotations.sources import ANNOTATIONS, read_annotations, select_own_annotations
from w2v_xla.data.manifests.base import Manifest, Reading
from w2v_xla.data.manifests.find import Found, find_manifests
from w2v_xla.data.manifests.folder import AUDIO, list_folder
from w2v_xla.data.manifests.provenance import format_uncorrected_note
from w2v_xla.data.table import MODEL, ClipTable


def find_corpora(paths: Sequence[str], out: str, reading: Reading, are_plain: bool) -> list[Found]:
    """Return the manifests of each of `paths`.

    If they `are_plain` sources, which no flag assigns to a split, they are read as a directory's files would be: the
    local audio files are one corpus, and uncorrected drafts are excluded.
    """
    index, corpora = SiblingIndex(), []
    uncorrected = {path for path in paths if are_plain and _is_uncorrected_draft(path, reading)}
    paths = [path for path in paths if path not in uncorrected] or paths
    audio_files = {path for path in paths if path.lower().endswith(AUDIO_SUFFIXES) and os.path.isfile(path)}
    if not are_plain or len(audio_files) < 2:
        audio_files = set()
    for path in (path for path in paths if path not in audio_files):
        if path.lower().endswith(ANNOTATION_SUFFIXES) and storage.is_file(path):
            manifest = Manifest(ANNOTATIONS, path, functools.partial(read_annotations, index=index))
            corpora.append(Found(path, {path: manifest}, is_named=True))
        else:
            corpora.append(find_manifests(path, out, reading))
    if audio_files:
        files = sorted(set(map(storage.absolute, audio_files)))
        root = posixpath.commonpath(map(posixpath.dirname, files))
        read = functools.partial(_list_files, files=files, index=index)
        corpora.append(Found(root, {"": Manifest(AUDIO, root, read)}, selected=tuple(files)))
    if uncorrected:
        corpora[0] = corpora[0]._replace(notes=[*corpora[0].notes, format_uncorrected_note(sorted(uncorrected))])
    return corpora


def _is_uncorrected_draft(path: str, reading: Reading) -> bool:
    is_draft = path.lower().endswith(ANNOTATION_SUFFIXES) and reading.find_draft(path) is not None
    return is_draft and has_only_text_source(read_document(path, Recordings(()), reading), MODEL)


def _list_files(root: str, reading: Reading, files: list[str], index: SiblingIndex) -> ClipTable:
    """List `files` with the transcripts and annotations that are named after them."""
    paths = set(files)
    for file in files:
        siblings = index.list_siblings(file)
        names = [name for name in siblings if name.lower().endswith(reading.sidecars)]
        names += select_own_annotations(file, siblings, reading)
        paths.update(storage.join(posixpath.dirname(file), name) for name in names)
    return list_folder(root, reading, sorted(path.removeprefix(root).lstrip("/") for path in paths))
