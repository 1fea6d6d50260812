"""Reads a Kaldi data folder: `wav.scp`, and perhaps `segments`, `text`, `utt2lang` and `utt2spk`.

All may have one prefix, as `train_wav.scp` and `train_text` do.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence

from w2v_xla import storage
from w2v_xla.data.decoders.address import address_of, on_channel
from w2v_xla.data.manifests.base import ManifestBuilder, NoClip, Reading, find_root, folder_of
from w2v_xla.data.manifests.commands import plain_call
from w2v_xla.data.manifests.rows import bad_line, checked_text, text_lines
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError, first_few

RECORDINGS = "wav.scp"
_COMPANIONS = ("segments", "text", "utt2spk", "spk2utt", "utt2lang", "feats.scp")
_PREFIXED_NAME = re.compile(rf"(.+[_.-]|)({'|'.join(map(re.escape, (RECORDINGS, *_COMPANIONS)))})")
_IN_AN_ARK = re.compile(r".+\.ark:\d+.*")

_Keyed = dict[str, tuple[int, str]]  # by the first cell: the line's number, and the rest of it


def find_recording_list(path: str) -> str | None:
    """Return the wav.scp that the file at `path` belongs to, or None if it is not a file of a Kaldi directory."""
    directory, name = posixpath.split(path)
    match = _PREFIXED_NAME.fullmatch(name) or _PREFIXED_NAME.fullmatch(name.lower())
    return scp if match and storage.is_file(scp := storage.join(directory, match[1] + RECORDINGS)) else None


def select_recording_lists(names: Sequence[str], reading: Reading) -> list[str]:
    """Return the wav.scp files among `names`. One with a prefix counts only in a directory that has no plain one."""
    lists = [name for name in names if name.endswith(RECORDINGS) and _PREFIXED_NAME.fullmatch(posixpath.basename(name))]
    plain = {posixpath.dirname(name): name for name in lists if posixpath.basename(name) == RECORDINGS}
    return [name for name in lists if name == plain.get(posixpath.dirname(name), None if reading.is_legacy else name)]


def read_kaldi(scp: str, reading: Reading) -> ClipTable:
    prefix = storage.absolute(scp).removesuffix(RECORDINGS)
    if reading.is_legacy or not any(storage.is_file(prefix + name) for name in _COMPANIONS):
        prefix = storage.join(folder_of(scp), "")

    def beside(name: str) -> str:
        return prefix + name

    def optional(name: str) -> _Keyed:
        return _keyed(beside(name)) if storage.is_file(beside(name)) else {}

    has_segments = storage.is_file(beside("segments"))
    builder = ManifestBuilder(path := beside("segments") if has_segments else scp, reading)
    texts, languages = optional("text") if reading.transcripts else {}, optional("utt2lang")
    speakers = optional("utt2spk") if reading.columns else {}
    recordings, listed = _keyed(scp), len(texts)
    whole = ((line, name, name, None, None) for name, (line, _) in recordings.items())
    clips = _segments(builder, recordings) if has_segments else whole
    files: dict[str, str | NoClip] = {}
    checkout = ""
    for line, utterance, recording, start, seconds in clips:
        text_line, text = texts.pop(utterance, (0, None))
        if recording not in files:
            files[recording] = _file_of(scp, *recordings[recording])
        if isinstance(file := files[recording], NoClip):
            builder.skip(recordings[recording][0], utterance, file, scp)
        else:
            language, speaker = (each.get(utterance, (0, None))[1] for each in (languages, speakers))
            row = {"text": checked_text(text, beside("text"), text_line), "lang": language, "speaker": speaker}
            if not builder.root:
                checkout = _find_renamed_checkout(scp, file)
            builder.add_row(file.removeprefix(checkout), line, row, start, seconds)
    if len(texts) == listed > 0:
        raise W2vError(f"{beside('text')}: none of its names, such as {next(iter(texts))[:60]}, is in {path}.")
    if unused := [f"{utterance} (line {line})" for utterance, (line, _) in texts.items()]:
        builder.notes.append(f"{beside('text')}: {path} does not have {first_few(unused)}.")
    return builder.build()


def _find_renamed_checkout(scp: str, first_file: str) -> str:
    """Return the leading directory of `first_file` if the file exists only without it, as in a renamed clone."""

    def is_present(name: str) -> bool:
        return storage.as_spelt(storage.join(find_root(scp, name), name)) is not None

    directory, _, rest = (name := address_of(first_file).file).partition("/")
    return f"{directory}/" if directory and "/" in rest and not is_present(name) and is_present(rest) else ""


def _keyed(path: str) -> _Keyed:
    found: _Keyed = {}
    for number, line in text_lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in found and found[key][1] != "".join(rest):
            raise bad_line(path, number, f"{key} is on line {found[key][0]} already. Each needs a name of its own")
        found.setdefault(key, (number, "".join(rest)))
    return found


def _file_of(scp: str, line: int, entry: str) -> str | NoClip:
    if not entry:
        raise bad_line(scp, line, "expected a recording's name, a space, and its path")
    if _IN_AN_ARK.fullmatch(entry):
        return NoClip(f"{entry} is in a Kaldi archive; write it out as a file with wav-copy")
    if not entry.endswith("|"):
        return entry[1:-1] if entry[0] == entry[-1] == '"' else entry
    try:
        return on_channel(*plain_call(entry[:-1]))
    except NoClip as cause:
        return cause


def _segments(builder: ManifestBuilder, recordings: _Keyed) -> Iterator[tuple[int, str, str, float, float | None]]:
    for number, line in text_lines(path := builder.source):
        if len(cells := line.split()) != 4:
            raise bad_line(path, number, f"expected an utterance, a recording, a start and an end: {line[:80]!r}")
        utterance, recording, first, last = cells
        if recording not in recordings:
            raise bad_line(path, number, f"{RECORDINGS} has no recording {recording}. Add it, or drop this line")
        start = builder.seconds(first, "the start", number)
        end = None if re.fullmatch(r"-1(\.0*)?", last) else builder.seconds(last, "the end", number)
        if end is not None and end < start:
            raise bad_line(path, number, f"it ends at {last} s, before its start at {first} s")
        yield number, utterance, recording, start, None if end is None else end - start
