"""Provenance that is stored inside a file, and so survives a copy without the directory's record."""

import contextlib
import json
import re
import zlib

from w2v_xla import storage
from w2v_xla.outputs.info import OutputInfo, Provenance, build_text_matcher, hash_texts

# A writer puts this in a field that editors preserve, before any transcript. `embed_provenance` replaces it.
PLACEHOLDER = "w2v_xla provenance"
_PATTERN = re.compile(PLACEHOLDER.encode() + rb" (w2v-[a-z]+) (model|aligner) ([0-9a-f]{8}) ([A-Za-z0-9+/]*)")
_EVALUATION_KEYS = {"audio_filepath", "heard", "doubt", "word_errors"}


def embed_provenance(content: str, command: str, provenance: Provenance) -> str:
    """Replace PLACEHOLDER in `content` with the provenance and the checksum of `content`."""
    checksum = zlib.crc32(content.encode(errors="backslashreplace"))
    fields = f"{command} {provenance.text_source} {checksum:08x} {hash_texts(provenance.texts)}"
    return content.replace(PLACEHOLDER, f"{PLACEHOLDER} {fields}", 1)


def find_embedded(path: str) -> OutputInfo | None:
    if not path.lower().endswith((".eaf", ".vtt")):
        return None
    if not (match := _PATTERN.search(content := storage.read_if_present(path))):
        return None
    command, text_source, checksum, text_hashes = (group.decode() for group in match.groups())
    original = content[: match.start()] + PLACEHOLDER.encode() + content[match.end() :]
    is_edited = f"{zlib.crc32(original):08x}" != checksum
    return OutputInfo(command, is_edited, text_source, text_matcher=build_text_matcher(text_hashes))


def find_evaluation_rows(path: str) -> OutputInfo | None:
    """Recognize a copy of w2v-eval's clips.jsonl by its keys. It has no checksum, so it counts as edited."""
    if path.endswith(".jsonl") and storage.is_file(path):
        with storage.open_binary(path) as file, contextlib.suppress(ValueError, AttributeError):
            if json.loads(file.readline()).keys() >= _EVALUATION_KEYS:
                return OutputInfo("w2v-eval", is_edited=True)
    return None
