"""Reads transcripts that lie beside their audio, as x.txt does beside x.wav, or as LibriSpeech's `*.trans.txt` do."""

import contextlib
import functools
import itertools
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from w2v_xla import storage
from w2v_xla.data.audio import inspect
from w2v_xla.data.decoders.address import address_of, split_channel
from w2v_xla.data.decoders.base import LENGTH_TOLERANCE_SECONDS, BadAudio
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.provenance import format_uncorrected_note, get_draft_text_source
from w2v_xla.data.manifests.rows import bad_line, checked_text, text_lines, whole_text
from w2v_xla.data.table import PERSON, UNKNOWN_LENGTH, WHOLE, ClipTable, Columns
from w2v_xla.errors import W2vError, first_few
from w2v_xla.outputs import OutputInfo

USUAL_SUFFIXES = (".txt", ".lab")
TRANSCRIPTS = ".trans.txt"
_LIBRISPEECH_NAME = re.compile(r"(?:.*/)?(\d+)[-_]\d+[-_]\d+\.\w+")  # a speaker, a chapter and an utterance
# A start, an end and a label: in samples as TIMIT and HTK have them, or in seconds as Audacity has.
_TIMED = re.compile(r"(\d+) +(\d{4,}) +(.*)|\d+[.,]\d+\s+\d+[.,]\d+(?:\s.*)?")
# The times of subtitles, of tab-delimited exports and of interview transcripts, but not a spoken "at 10:30".
TIMESTAMPS = re.compile(
    r"""\d+:\d\d:\d\d[.,:;]\d+ | \d:\d\d[.,]\d{3} | \d\s*-->\s*\d | \d\.\d+s?\s*->\s*\d | [\[(]\d+\.\d+s\b
    | <\|\d+\.\d+\|> | (\S[ ]{2,}|^(?i:speaker)[ ]\w+[ ])\d+:\d\d(:\d\d)?$
    | [\[(<\#]\s*(\d+:\d\d[\d:.,]*|\d+\.\d\d+)\s*[\])>\#,-]
    | (^|\t)\d+:\d\d(:\d\d)?[ ]*($|\t) | ^\d+:\d\d:\d\d\s | \s\d\d:\d\d:\d\d$ | ^\d+:\d\d\s.*\n\d+:\d\d\s
    | (?<!\S)\d+[.,]\d\d+[ \t]+\d+[.,]\d\d+(?!\S) | (^|\t)\d[\d.,]*\t+\d[\d.,]*(\t|$)""",
    re.VERBOSE | re.MULTILINE,
)
_MAX_UTTERANCE_WORDS, _MAX_INSERTED_WORDS = 64, 2  # An utterance lasts at most 15 s.


class Transcripts:
    """Holds the lines of `*.trans.txt` files, each a file's stem, a space, and its words."""

    def __init__(self, reads_speakers: bool):
        self.reads_speakers = reads_speakers
        self.by_stem: dict[str, tuple[str | None, str, int]] = {}
        self.taken: set[str] = set()

    def read(self, name: str, path: str, lines: Iterable[tuple[int, str]]) -> None:
        """Adds a file's lines. Its `name` is spelt as those of the audio are, and its `path` is for messages."""
        for number, line in lines:
            stem, *words = line.split(maxsplit=1)
            text, key = checked_text("".join(words), path, number), posixpath.join(posixpath.dirname(name), stem)
            if self.by_stem.setdefault(key, (text, path, number))[0] != text:
                raise bad_line(path, number, f"{stem} has other words on line {self.by_stem[key][2]}")

    def of(self, audio: str) -> tuple[str | None, Columns]:
        """Returns an audio file's text, and the speaker that its name gives."""
        stem = audio if audio in self.by_stem else posixpath.splitext(audio)[0]
        if stem not in self.by_stem:
            return None, {}
        self.taken.add(stem)
        match = self.reads_speakers and _LIBRISPEECH_NAME.fullmatch(audio)
        return self.by_stem[stem][0], {"speaker": match[1]} if match else {}

    def notes(self) -> list[str]:
        unused = [
            f"{posixpath.basename(stem)} ({path}, line {line})"
            for stem, (_, path, line) in self.by_stem.items()
            if stem not in self.taken
        ]
        return [f"No audio file has the name of these transcripts: {first_few(unused)}."] if unused else []


class SidecarOptions(NamedTuple):
    suffixes: tuple[str, ...]
    sample_rate: int
    find_draft: Callable[[str], OutputInfo | None]
    keeps_lines: bool
    is_legacy: bool


class _Sidecar(NamedTuple):
    path: str
    text: str
    text_source: str


def without_sidecars(names: Sequence[str], suffixes: tuple[str, ...]) -> list[str]:
    """Returns those with one of the suffixes that do not belong to an audio file."""
    audio = {name_key(name) for name in names if name.lower().endswith(AUDIO_SUFFIXES)}
    owners = audio | {posixpath.splitext(name)[0] for name in audio}
    chosen = (name for name in names if name.lower().endswith(suffixes))
    return [name for name in chosen if posixpath.splitext(name_key(name))[0] not in owners]


def with_sidecars(table: ClipTable, options: SidecarOptions, names: Sequence[str] | None = None) -> ClipTable:
    """Gives a transcript to each whole file that has none. `names` are the files under the root, if they are known."""
    if not (suffixes := options.suffixes) or table.has_text.all():
        return table
    in_folder = defaultdict(list)
    for name in names or ():
        folder, file = posixpath.split(storage.join(table.root, name))
        in_folder[folder].append(file)

    @functools.cache
    def sidecars_in(folder: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in storage.list_names(folder) if names is None else in_folder[folder]:
            if file.lower().endswith(suffixes):
                found[name_key(file)].append(file)
        return found

    _, rows, counts = np.unique(table.path_hashes, return_index=True, return_counts=True)
    alone = np.sort(rows[counts == 1])
    reader, transcripts = _SidecarReader(table, options), dict[int, tuple[str, str]]()
    for clip in alone[~table.has_text[alone] & (table.offsets[alone] <= 0)].tolist():
        address = address_of(table.path(clip))
        folder, audio = posixpath.split(address.file)
        if address.byte_range is None and address.row is None and (found := sidecars_in(folder)):
            stem = posixpath.splitext(audio)[0]
            files = [
                file for start in {stem, audio} for end in suffixes for file in found.get(name_key(start + end), ())
            ]
            own = [file for file in files if file.startswith(stem)] or files  # a.wav and A.wav may be two clips.
            try:
                if transcript := reader.read_transcript(clip, [storage.join(folder, file) for file in sorted(own)]):
                    transcripts[clip] = transcript
            except W2vError as error:
                raise W2vError(
                    f"{error} w2v-manifest --text-suffix SUFFIX chooses which to read, and '' none."
                ) from None
    if transcripts:
        clips, text_sources = range(len(table)), table.text_sources
        table = table.with_texts(transcripts[clip][0] if clip in transcripts else table.text(clip) for clip in clips)
        table = table.with_text_sources(
            transcripts[clip][1] if clip in transcripts else text_sources[clip] or PERSON for clip in clips
        )
    return replace(table, notes=(*table.notes, *reader.get_notes()))


def name_key(name: str) -> str:
    """Returns what is the same for names that differ only in case, or in how their accents are composed."""
    return unicodedata.normalize("NFC", name).lower()


class _SidecarReader:
    """Reads the sidecars of a table's clips, and collects those that are not their clip's transcript."""

    def __init__(self, table: ClipTable, options: SidecarOptions):
        self.table, self.options = table, options
        self.timed_paths, self.uncorrected_paths, self.partial_clips = list[str](), list[str](), list[str]()

    def read_transcript(self, clip: int, paths: list[str]) -> tuple[str, str] | None:
        """Return the text and the text source that `paths` give `clip`. A person's text outranks a draft's."""
        timed_count = len(self.timed_paths)
        sidecars = [sidecar for path in paths if (sidecar := self._read_sidecar(path))]
        if self.options.is_legacy and len(self.timed_paths) > timed_count:
            return None
        sidecars = [sidecar for sidecar in sidecars if sidecar.text_source == PERSON] or sidecars
        if len(texts := {sidecar.text: sidecar.path for sidecar in sidecars}) > 1:
            raise W2vError(f"{' and '.join(texts.values())} give one recording different transcripts. Remove one.")
        if not sidecars:
            return None
        if not self.options.is_legacy and not self._is_whole_recording(clip):
            self.partial_clips.append(self.table.describe(clip))
            return None
        path, text, text_source = sidecars[-1]
        return whole_text(path) if self.options.keeps_lines else text, text_source

    def get_notes(self) -> Iterator[str]:
        if self.timed_paths:
            yield (
                f"{first_few(self.timed_paths)}: labels with times are not taken for a recording's transcript. List "
                "them as segments, or remove the times."
            )
        if self.uncorrected_paths:
            yield format_uncorrected_note(self.uncorrected_paths)
        if self.partial_clips:
            yield (
                f"{len(self.partial_clips):,} clips are part of a recording, so the transcript beside it is not "
                f"theirs: {first_few(self.partial_clips)}. Give each row its own text."
            )

    def _read_sidecar(self, path: str) -> _Sidecar | None:
        """Read a file as one transcript. Labels with times are that only if they cover the recording without a gap."""
        lines = [checked_text(line, path, number) or "" for number, line in text_lines(path)]
        if not lines:
            return None
        draft = self.options.find_draft(path)
        if draft and draft.text_source != PERSON and _is_uncorrected(draft, " ".join(lines).split(), lines):
            self.uncorrected_paths.append(path)
            return None
        timed = [match for line in lines if (match := _TIMED.fullmatch(line))]
        if len(timed) == len(lines):
            has_times = timed[0][1] != "0" or any(first[2] != second[1] for first, second in itertools.pairwise(timed))
            lines = [match[3] or "" for match in timed]
        else:
            has_times = not self.options.is_legacy and TIMESTAMPS.search("\n".join(lines)) is not None
        if has_times:
            self.timed_paths.append(path)
            return None
        text = " ".join(" ".join(lines).split())
        utterances = itertools.chain(lines, _iterate_word_runs(lines))
        return _Sidecar(path, text, get_draft_text_source(draft, utterances)) if text else None

    def _is_whole_recording(self, clip: int) -> bool:
        path, channel = split_channel(self.table.path(clip))
        if channel is not None and self._row_counts[path] > 1:
            return False
        if self.table.offsets[clip] == WHOLE or self.table.lengths[clip] == UNKNOWN_LENGTH:
            return True
        with contextlib.suppress(BadAudio):  # The scan names a file that cannot be read.
            sample_count = inspect(path, self.options.sample_rate).samples
            return sample_count - self.table.lengths.item(clip) <= LENGTH_TOLERANCE_SECONDS * self.options.sample_rate
        return True

    @functools.cached_property
    def _row_counts(self) -> Counter[str]:
        return Counter(map(self.table.file, range(len(self.table))))


def _iterate_word_runs(lines: list[str]) -> Iterator[str]:
    """Yield each run of several words that may be a draft's utterance, after its lines were joined or rewrapped.

    A run that is nearly a whole line is skipped: it is an utterance that was corrected by inserting words.
    """
    words = [(word, index, len(split)) for index, split in enumerate(map(str.split, lines)) for word in split]
    for start, (run, first_line, line_length) in enumerate(words):
        for count, (word, line, _) in enumerate(words[start + 1 : start + _MAX_UTTERANCE_WORDS], start=2):
            run += f" {word}"
            if count > _MAX_INSERTED_WORDS and (line != first_line or line_length - count > _MAX_INSERTED_WORDS):
                yield run


def _is_uncorrected(draft: OutputInfo, words: list[str], lines: list[str]) -> bool:
    """Return whether a .txt draft has its original lines, or its original words after an editor rewrapped them."""
    if not draft.is_edited or all(map(draft.has_original_text, lines)):
        return True
    reachable = [0]  # the word indices at which a sequence of original utterances of several words ends
    for stop in range(2, len(words) + 1):
        starts = (start for start in reversed(reachable) if 1 < stop - start <= _MAX_UTTERANCE_WORDS)
        if stop - reachable[-1] > _MAX_UTTERANCE_WORDS:
            return False
        if any(draft.has_original_text(" ".join(words[start:stop])) for start in itertools.islice(starts, 4)):
            reachable.append(stop)
    return reachable[-1] == len(words)
