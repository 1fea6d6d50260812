"""Reads the sentences of text files and of corpora, and the transcripts that corpora hold out."""

import logging
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import regex

from w2v_xla import storage
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.data.held_out.discovery import get_named_split
from w2v_xla.data.held_out.fingerprints import load_fingerprints
from w2v_xla.data.held_out.hashes import QUERY_HOP
from w2v_xla.data.held_out.registry import HeldOutRegistry
from w2v_xla.data.manifests.annotations import ANNOTATION_SUFFIXES
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES, holds_json
from w2v_xla.data.manifests.kaldi import RECORDINGS, find_recording_list
from w2v_xla.data.manifests.rows import bad_line, text_lines
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.manifests.split_layout import get_layout_split
from w2v_xla.data.manifests.split_names import splits_in
from w2v_xla.data.table import ClipTable, TableBuilder
from w2v_xla.errors import W2vError, first_few, shell
from w2v_xla.lm.ngrams import NOT_UTF_8
from w2v_xla.objectives.ctc.normaliser import UNSPACED

log = logging.getLogger(__name__)

MOST_WORDS = 5_000_000
_MANIFESTS = (*JSON_SUFFIXES, ".tsv", ".csv", ".scp", ".tar", ".parquet", ".ltr", *ANNOTATION_SUFFIXES)
_DOCUMENTS = (".doc", ".docx", ".odt", ".pdf", ".rtf", ".htm", ".html", ".xml", ".flextext")
_SENTENCE_END = regex.compile(
    r"(?<=\p{Sentence_Terminal}[\p{Quotation_Mark}\p{Pe}]*)\s+(?![\s\p{Ll}])|(?<=[\u3002\uff01\uff1f])(?=\p{L})"
)


class Sentence(NamedTuple):
    text: str  # as it was written
    language: str | None = None


def read_sentences(sources: list[str], reading: Reading, registry: HeldOutRegistry) -> list[Sentence]:
    """Returns the sentences of text files, and the training transcripts of corpora. It stops as soon as too many."""
    sentences: list[Sentence] = []
    words = 0
    for source in sources:
        before = len(sentences)
        found = _of_corpus(source, reading, registry) if is_corpus(source) else _of_file(source, reading.symbols)
        for sentence in found:
            sentences.append(sentence)
            words += len(UNSPACED.sub(" x ", sentence.text).split())
            if words > MOST_WORDS:
                raise W2vError(
                    f"With {source} the text is over {MOST_WORDS:,} words, or characters of a script without spaces. "
                    "Build an ARPA file with KenLM's lmplz, and give that as TEXT to tune it."
                )
        if len(sentences) == before:
            raise W2vError(f"{source} has no text." + " Name text files one by one." * storage.is_folder(source))
    return sentences


def separate_held_out(
    sources: list[str], registry: HeldOutRegistry, reading: Reading
) -> tuple[list[str], list[Sentence]]:
    """Returns the `sources` that are not held out as a whole, and every held-out sentence that is known."""
    drafts, recordings = [], TableBuilder("the recordings of the drafts", "/")
    for source in sources:
        if (draft := reading.find_draft(source)) and draft.recording and not is_corpus(source):
            drafts.append((source, draft.recording))
            recordings.add(draft.recording)
    held_out_drafts = {drafts[row][0] for row in registry.find_by_path(recordings.build())}
    held_out_drafts |= {source for source, recording in drafts if get_layout_split(recording)}
    excluded = dict.fromkeys(x for x in sources if x in held_out_drafts or (x != SYNTHETIC and get_named_split(x)))
    if not (kept := [source for source in sources if source not in excluded]):
        raise W2vError(f"{first_few(sources)} is held out, and would make scores false. Give other text.")
    if excluded:
        log.warning(f"{first_few(list(excluded))} is held out, so none of its sentences is counted.")
    held_out = [Sentence(clip.text, clip.language) for clip in registry.get_clips() if clip.text]
    return kept, held_out + [x for path in excluded if not is_corpus(path) for x in _of_file(path, reading.symbols)]


def _transcripts(table: ClipTable) -> list[Sentence]:
    return [Sentence(text, table.language(clip)) for clip in range(len(table)) if (text := table.text(clip))]


def in_sentences(paragraph: str) -> list[str]:
    return _SENTENCE_END.split(paragraph)


def is_corpus(source: str) -> bool:
    name, is_kaldi = posixpath.basename(source), find_recording_list(source) is not None
    is_fairseq = name.endswith(".wrd") and storage.is_file(source.removesuffix("wrd") + "tsv")
    is_named = is_kaldi or is_fairseq or source == SYNTHETIC or name.lower().endswith(_MANIFESTS)
    return is_named or storage.is_folder(source) or holds_json(source)


def named_splits(source: str) -> frozenset[str]:
    """Returns the splits that a corpus's path gives. Kaldi's files have their folder's name."""
    if split := get_named_split(source):
        return frozenset([split])
    folder, name = posixpath.split(storage.absolute(source))
    return splits_in(posixpath.basename(folder) if name in ("text", RECORDINGS) else name)


def _of_corpus(source: str, reading: Reading, registry: HeldOutRegistry) -> list[Sentence]:
    try:
        table = list_clips(source, "train", reading)
    except W2vError as error:
        example = shell(storage.join(source, "")) + "*.txt" if storage.is_folder(source) else "a .txt file"
        raise W2vError(f"{error} If {source} is not a corpus but plain text, give it as {example}.") from None
    for line in (*table.notes, *table.skipped):
        log.warning(line)
    # The text of a held-out clip may be too short to be known by its words, or not be known at all.
    shared = registry.find_by_path(table)
    if not all(clip.text for clip in registry.get_clips()):
        blocks = load_fingerprints(table, reading.sample_rate, QUERY_HOP, registry.cache.retry)
        shared = np.union1d(shared, registry.find_by_sound(blocks))
    return _transcripts(table.only(np.setdiff1d(np.arange(len(table)), shared)))


def _of_file(path: str, is_of_symbols: bool) -> Iterator[Sentence]:
    if path.lower().endswith(_DOCUMENTS):
        raise W2vError(f"{path} is a document. Save it as plain text, in UTF-8.")
    for number, line in text_lines(path):
        if NOT_UTF_8.search(line):
            raise bad_line(path, number, "the text is not UTF-8. Save the file as UTF-8")
        yield from map(Sentence, [line] if is_of_symbols else in_sentences(line))
