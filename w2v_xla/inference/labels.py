"""Reads the labels file of `w2v-eval --labels`, and matches its rows to the clips of a corpus."""

import logging
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.data.decoders.address import address_of, split_channel
from w2v_xla.data.decoders.source import hint_at_spelling
from w2v_xla.data.manifests.rows import clean_cell, numbered_rows, trimmed
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import SOURCE_FILE
from w2v_xla.errors import W2vError, first_few

log = logging.getLogger(__name__)

_SEGMENT_NAME = re.compile(r"(.*?)(?: from sample (\d[\d,]*))?", re.DOTALL)  # as ClipTable.label writes it
_SPEAKER_HEADER = re.compile(r"(?i)speaker|spk|client_id")
_ClipKey = tuple[str, int | None]  # a canonical path, and a segment's first sample or None for all of its segments


class Label(NamedTuple):
    class_name: str
    speaker: str  # empty if the labels file gives none


class ClipLabels(NamedTuple):
    by_clip: dict[int, Label]  # by index in the mixture
    unmatched_row_count: int  # rows whose audio exists, but is not in the mixture


def read_labels(path: str, mixture: Mixture) -> ClipLabels:
    """Return the labels that the TSV file `path` gives to the clips of `mixture`.

    A relative audio path starts from a corpus's root, from the directory of `path`, or from the working directory.
    """
    clips_by_key = _index_clips(mixture)
    corpus_roots = [table.root for table in mixture.tables]
    roots = [*corpus_roots, *map(storage.absolute, mixture.sources), posixpath.dirname(storage.absolute(path))]
    roots.append(storage.absolute("."))
    labels: dict[_ClipKey, Label] = {}
    speaker_column: int | None = 2
    unmatched_row_count = 0
    with storage.open_text(path) as lines:
        for index, (line_number, row) in enumerate(numbered_rows(lines, path)):
            cells, origin = list(map(clean_cell, trimmed(row))), f"{path}, line {line_number}"
            name, class_name, *_ = (*cells, "", "")
            if not (class_name := _normalize_label(class_name)):
                raise W2vError(f"{origin}: expected a path, a tab and a class; got {name[:80]!r}.")
            audio, first_sample = _parse_clip_name(name)
            keys = [(_canonicalize_path(storage.join(root, audio)), first_sample) for root in roots]
            if len(set(keys[: len(corpus_roots)]) & clips_by_key.keys()) > 1:
                raise W2vError(f"{origin}: several corpora of --data have a {name}. Give its full path.")
            key = next((key for key in keys if key in clips_by_key or _audio_exists(key[0])), None)
            if key is None and index == 0 and "." not in name:  # A header row.
                speaker_column = next((n for n, cell in enumerate(cells) if _SPEAKER_HEADER.match(cell)), None)
            elif key is None:
                raise W2vError(
                    f"{origin}: there is no {name} under {corpus_roots[0]} or beside the labels"
                    f"{hint_at_spelling(name)}. The path goes in the first column."
                )
            elif key in clips_by_key:
                speaker = cells[speaker_column] if speaker_column and speaker_column < len(cells) else ""
                if labels.setdefault(key, Label(class_name, speaker)).class_name != class_name:
                    raise W2vError(f"{origin}: {name} already has the class {labels[key].class_name!r}.")
            else:
                unmatched_row_count += 1
    class_names = {label.class_name for label in labels.values()}
    spelling_counts = Counter(map(str.casefold, class_names))
    if similar := sorted(name for name in class_names if spelling_counts[name.casefold()] > 1):
        log.warning(f"{path}: these differ only in case, and count as different classes: {first_few(similar, 10)}.")
    # A row for one segment or channel overrides the row for its whole recording.
    general_first = sorted(labels, key=lambda key: (key[1] is not None, -len(clips_by_key[key])))
    by_clip = {clip: labels[key] for key in general_first for clip in clips_by_key[key]}
    return ClipLabels(dict(sorted(by_clip.items())), unmatched_row_count)


def get_recording_path(mixture: Mixture, clip: int) -> str:
    """Return the canonical path of the recording that `clip` is a part or a packed copy of."""
    table, row = mixture.locate(clip)
    path = storage.join(table.root, str(table[row].columns.get(SOURCE_FILE, table.name(row))))
    return _canonicalize_path(split_channel(path)[0])


def _index_clips(mixture: Mixture) -> dict[_ClipKey, list[int]]:
    clips_by_key = defaultdict(list)
    for clip in range(len(mixture)):
        table, row = mixture.locate(clip)
        path, first_sample = _canonicalize_path(table.path(row)), max(0, table.offsets.item(row))
        for key in {(get_recording_path(mixture, clip), None), (path, None), (path, first_sample)}:
            clips_by_key[key].append(clip)
    return dict(clips_by_key)


def _parse_clip_name(name: str) -> _ClipKey:
    match = _SEGMENT_NAME.fullmatch(name)
    assert match
    return match[1], int(match[2].replace(",", "")) if match[2] else None


def _canonicalize_path(path: str) -> str:
    """Resolve the directory of `path`. A file that is itself a link keeps its name, which may show its speaker."""
    directory, name = posixpath.split(path)
    return unicodedata.normalize("NFC", path if storage.is_url(path) else f"{os.path.realpath(directory)}/{name}")


def _audio_exists(path: str) -> bool:
    return storage.as_spelt(address_of(path).file) is not None


def _normalize_label(label: str) -> str:
    """Remove the differences that are invisible on a screen, so that they do not split a class."""
    visible = label.translate(dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff")))
    return " ".join(unicodedata.normalize("NFC", visible).split())
