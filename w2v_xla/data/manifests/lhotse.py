"""Reads Lhotse's manifests: cuts, or recordings and supervisions in two files. A supervision is a clip."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator

from w2v_xla import storage
from w2v_xla.data.decoders.address import on_channel
from w2v_xla.data.manifests.base import ManifestBuilder, NoClip, Reading, columns_of, folder_of
from w2v_xla.data.manifests.commands import plain_call
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES, json_rows
from w2v_xla.data.manifests.rows import Row, bad_line
from w2v_xla.data.manifests.tar import audio_members
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError

_POINTER = re.compile(r"(.+)\?o=(\d+)&e=\d+")  # a tar file, and where a member's header starts
_ROUNDING_SECONDS = 0.01


def partner(path: str, own: str, other: str) -> str | None:
    """Returns the file whose name has `other` in place of `own`."""
    folder, name = posixpath.split(path)
    stem = re.sub(r"\.jsonl?(\.gz)?$", "", name).replace(own, other)
    paths = (storage.join(folder, stem + suffix) for suffix in JSON_SUFFIXES)
    return next(filter(storage.is_file, paths), None) if own in name else None


def read_cuts(path: str, reading: Reading) -> ClipTable:
    """Makes a clip of each supervision once, whole if it can be: every cut that overlaps one lists it."""
    builder, taken, parts = LhotseBuilder(path, reading), set[int](), []
    for key, is_whole, clip in builder.each_row(builder.supervisions_of):
        if not is_whole:
            parts.append((key, clip))
        elif key not in taken:
            builder.add_row(*clip)
            taken.update(filter(None, [key]))
    return builder.table_of(clip for key, clip in parts if key not in taken)


def read_recordings(path: str, reading: Reading) -> ClipTable:
    builder = LhotseBuilder(path, reading)

    def clip_of(recording: Row, line: int) -> Iterator[tuple]:
        yield builder.file_of(recording), line, {}, 0, builder.seconds(recording["duration"], "duration", line)

    return builder.table_of(builder.each_row(clip_of))


def read_supervisions(path: str, reading: Reading) -> ClipTable:
    if (listed_in := partner(path, "supervisions", "recordings")) is None:
        raise W2vError(
            f"{path} holds Lhotse's supervisions, which name no audio. Put their recordings beside them, under the "
            "same name with `recordings` in place of `supervisions`, or give a manifest of cuts."
        )
    builder = LhotseBuilder(path, reading)
    recordings = {str(recording.get("id")): recording for _, recording in json_rows(listed_in)}

    def clip_of(supervision: Row, line: int) -> Iterator[tuple]:
        if (recording := recordings.get(name := str(supervision["recording_id"]))) is None:
            raise bad_line(path, line, f"{listed_in} has no recording {name}. Add it, or drop this line")
        file = builder.file_of(recording, supervision.get("channel"))
        start, seconds = (builder.seconds(supervision[key], key, line) for key in ("start", "duration"))
        yield file, line, builder.fields_of(supervision), start, seconds

    return builder.table_of(builder.each_row(clip_of))


class LhotseBuilder(ManifestBuilder):
    def __init__(self, path: str, reading: Reading):
        super().__init__(path, reading)
        self.members_of = functools.cache(_members)

    def table_of(self, clips: Iterable[tuple]) -> ClipTable:
        """Adds the clips, each of which is `add_row`'s arguments, and builds the table."""
        for clip in clips:
            self.add_row(*clip)
        return self.build()

    def each_row(self, read: Callable[[Row, int], Iterator[tuple]]) -> Iterator[tuple]:
        """Yields all that `read(row, line)` does for each row of the file, and names a row that it fails on."""
        for line, row in json_rows(self.source):
            try:
                yield from read(row, line)
            except NoClip as cause:
                self.skip(line, str(row.get("id")), cause)
            except KeyError as key:
                raise bad_line(self.source, line, f"it lacks the key {key}, which Lhotse writes") from None
            except (TypeError, AttributeError, IndexError, ValueError) as error:
                raise bad_line(self.source, line, f"a value is not of the kind that Lhotse writes ({error})") from None

    def fields_of(self, supervision: Row, of_cut: Row | None = None) -> Row:
        """Returns a supervision's text and language, and as columns its other fields and the cut's custom ones."""
        fields = {"text": supervision.get("text"), "lang": supervision.get("language")}
        if self.reading.columns:
            own = {key: value for key, value in supervision.items() if key not in ("start", "channel")}
            fields |= columns_of((of_cut or {}) | (supervision.get("custom") or {}) | own)
        return fields

    def supervisions_of(self, cut: Row, line: int) -> Iterator[tuple[int | None, bool, tuple]]:
        """Yields what identifies each supervision, whether the cut holds all of it, and its clip."""
        if cut.get("type") in ("MixedCut", "PaddingCut"):
            raise NoClip(f"it is a {cut['type']}, which Lhotse makes as it reads; write it out with save_audios")
        if "features" in cut and "recording" not in cut:
            raise NoClip("it has features and no recording")
        file = self.file_of(cut["recording"], cut.get("channel"), cut.get("id"))
        start, seconds = self.seconds(cut["start"], "start", line), self.seconds(cut["duration"], "duration", line)
        for supervision in cut.get("supervisions") or [{"start": 0, "duration": seconds}]:
            first, fields = float(supervision["start"]), self.fields_of(supervision, cut.get("custom"))
            duration = self.seconds(supervision["duration"], "a supervision's duration", line)
            if not (is_whole := first > -_ROUNDING_SECONDS and first + duration < seconds + _ROUNDING_SECONDS):
                fields["text"] = None  # One that sticks out has words that the cut does not.
            first, last = max(0, first), min(seconds, first + duration)
            if isinstance(cut.get("channel"), list):
                file = self.file_of(cut["recording"], supervision.get("channel", cut["channel"]), cut.get("id"))
            name, recording, text, channel = map(supervision.get, ("id", "recording_id", "text", "channel"))
            key = hash((f"{name}\0{recording}\0{text}\0{channel}", duration)) if name else None
            yield key, is_whole, (file, line, fields, start + first, max(0, last - first))

    def file_of(self, recording: Row, channels: int | list[int] | None = None, cut_id: str | None = None) -> str:
        """Returns a clip's name. Channels are mixed if they are all those of one file, or else the first is taken."""
        if others := {transform["name"] for transform in recording.get("transforms") or ()} - {"Resample"}:
            raise NoClip(f"Lhotse applies {', '.join(sorted(others))} to it as it reads; write it out with save_audios")
        sources = [(source, source.get("channels", [0])) for source in recording["sources"]]
        wanted = sources[0][1] if channels is None else channels if isinstance(channels, list) else [channels]
        if not (holding := [(source, held) for source, held in sources if wanted[0] in held]):
            raise NoClip(f"its recording has no channel {wanted[0]}")
        source, held = holding[0]
        kind, name = source["type"], source["source"]
        channel = None if set(held) <= set(wanted) else held.index(wanted[0])
        if kind == "command":
            name, chosen = plain_call(name.strip().removesuffix("|"))
            channel = channel if chosen is None else chosen
        elif kind == "shar":
            archive = re.sub(r"cuts(\.\d+|)\.jsonl(\.gz)?$", r"recording\1.tar", storage.absolute(self.source))
            name = self._member(archive, str(cut_id))
        elif kind == "shar_ptr" and (pointer := _POINTER.fullmatch(name)):
            name = self._member(storage.join(folder_of(self.source), pointer[1]), int(pointer[2]))
        elif kind not in ("file", "url"):
            raise NoClip(f"its audio is of the type {kind}, and not in a file")
        return on_channel(os.fspath(name), channel)

    def _member(self, archive: str, key: str | int) -> str:
        if key not in self.members_of(archive):
            raise NoClip(f"{archive} does not hold it")
        return self.members_of(archive)[key]


def _members(archive: str) -> dict[str | int, str]:
    """Returns each audio member's address, by its stem and by the place of its header."""
    found = audio_members(archive) if archive.endswith(".tar") and storage.is_file(archive) else []
    return {key: member.address for member in found for key in (posixpath.splitext(member.name)[0], member.header)}
