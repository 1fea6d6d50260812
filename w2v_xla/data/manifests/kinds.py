"""Tells which kind of manifest a file is."""

import contextlib
import itertools
import posixpath
import re

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES, HEADERLESS_SUFFIXES
from w2v_xla.data.manifests import kaldi, lhotse, tables
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.annotations.sources import ANNOTATIONS, read_annotations, read_recording
from w2v_xla.data.manifests.base import Manifest, unknown_manifest
from w2v_xla.data.manifests.fairseq import FAIRSEQ, read_with_transcripts, sign_of_another_table
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES, holds_json, json_rows
from w2v_xla.data.manifests.nemo import read_nemo
from w2v_xla.data.manifests.parquet import PARQUET, read_parquet
from w2v_xla.data.manifests.rows import EmptyCorpusError, numbered_rows
from w2v_xla.data.manifests.tar import COMPRESSED_SUFFIXES, compressed_archive, read_tar
from w2v_xla.errors import W2vError

CUTS = "Lhotse's cuts"
RECORDING = "one recording"
_METADATA = "Hugging Face's metadata"
# On the first line, or anywhere in a list.
_KEYS_OF_A_MANIFEST = re.compile(
    r'\s*(\{[^\n]*|\[.*)"(audio_file(path|name)?"|recording_id"|supervisions"|sources":\s*\[\s*\{)', re.S
)


def manifest_of(path: str) -> Manifest:
    name = posixpath.basename(path).lower()
    if name.endswith(".tar"):
        return Manifest("tar", path, read_tar)
    if name == "metadata.parquet" or (name.endswith(".csv") and tables.is_metadata(path)):
        return Manifest(_METADATA, path, tables.read_metadata)
    if name.endswith(".parquet"):
        return Manifest(PARQUET, path, read_parquet)
    if name.endswith(AUDIO_SUFFIXES + HEADERLESS_SUFFIXES):
        return Manifest(RECORDING, path, read_recording)
    if name.endswith(ANNOTATION_SUFFIXES):
        return Manifest(ANNOTATIONS, path, read_annotations)
    if name.endswith(COMPRESSED_SUFFIXES):
        raise compressed_archive(path)
    if not name.endswith(kaldi.RECORDINGS) and (scp := kaldi.find_recording_list(path)):
        return Manifest("Kaldi", scp, kaldi.read_kaldi)
    if name.endswith(".scp"):
        return Manifest("Kaldi", path, kaldi.read_kaldi)
    if name.endswith((".wrd", ".ltr", ".phn")) and storage.is_file(manifest := f"{path[:-4]}.tsv"):
        return manifest_of(manifest)
    return _json_manifest(path) if name.endswith(JSON_SUFFIXES) or holds_json(path) else _table_manifest(path)


def mentions_audio(path: str) -> bool:
    """Says whether a JSON file that lies in a folder is meant as a manifest. Then its faults are errors."""
    with contextlib.suppress(W2vError), storage.open_text(path) as file:
        return _KEYS_OF_A_MANIFEST.match(file.read(1 << 16)) is not None
    return False


def first_rows(path: str) -> list[list[str]]:
    with storage.open_text(path) as file:
        return [cells for _, cells in itertools.islice(numbered_rows(file, path), 3)]


def _table_manifest(path: str) -> Manifest:
    head = first_rows(path)
    if head and tables.is_common_voice(head[0]):
        return Manifest(tables.COMMON_VOICE, path, tables.read_common_voice)
    if any(tables.is_common_voice(re.split("[\t,;]", "\t".join(cells))) for cells in head):
        raise unknown_manifest(path, "Common Voice's columns must be named on its first line, with tabs between them")
    if sign := sign_of_another_table(head):
        raise unknown_manifest(path, sign)
    return Manifest(FAIRSEQ, path, read_with_transcripts)


def _json_manifest(path: str) -> Manifest:
    with storage.open_text(path) as file:
        if file.read(4096).lstrip().partition("\n")[0].strip() == "{":
            raise unknown_manifest(path, "it is one JSON object over many lines, not one for each clip")
    with contextlib.closing(json_rows(path)) as rows:
        _, row = next(rows, (0, None))
    if row is None:
        raise EmptyCorpusError(f"{path} is empty.")
    if {"audio_filepath", "audio_file", "audio_filename"} & row.keys():
        return Manifest("NeMo", path, read_nemo)
    if "file_name" in row:
        return Manifest(_METADATA, path, tables.read_metadata)
    if str(row.get("type")).endswith("Cut") or {"recording", "start"} <= row.keys():
        return Manifest(CUTS, path, lhotse.read_cuts)
    if {"recording_id", "start", "duration"} <= row.keys() and "storage_type" not in row:
        return Manifest("Lhotse", path, lhotse.read_supervisions)
    if {"id", "sources"} <= row.keys():
        if supervisions := lhotse.partner(path, "recordings", "supervisions"):
            return Manifest("Lhotse", supervisions, lhotse.read_supervisions)
        return Manifest("Lhotse", path, lhotse.read_recordings)
    raise unknown_manifest(path, f"its first object has the keys {', '.join(row)[:200]}")
