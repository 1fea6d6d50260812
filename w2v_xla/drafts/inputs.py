"""The clips that a command is given, and the draft that each belongs to."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.data.decoders.address import address_of, split_channel
from w2v_xla.data.table import SOURCE_FILE, SOURCE_OFFSET, WHOLE, ClipTable
from w2v_xla.errors import W2vError, printable


class Input(NamedTuple):
    source: str  # as the user gave it
    table: ClipTable
    clip: int

    @property
    def path(self) -> str:
        """Returns the clip's path as the user would spell it."""
        path, whole, name = self.table.path(self.clip), storage.absolute(self.source), self.table.name(self.clip)
        return self.source if whole == path else storage.join(self.source, name) if whole == self.table.root else path

    @property
    def is_segment(self) -> bool:
        return self.table.offsets[self.clip] != WHOLE

    def get_speaker(self, speaker_label: str | None = None) -> str | None:
        """Return the speaker's name in a draft, with the clip's channel. `speaker_label` overrides the row's."""
        channel = split_channel(self.table.name(self.clip))[1]
        speaker = " ".join(printable(str(speaker_label or self.table[self.clip].columns.get("speaker", ""))).split())
        if channel is None:
            return speaker or None
        return f"{speaker} (channel {channel})" if speaker else f"channel {channel}"

    def offset(self, sample_rate: int) -> float:
        return max(0, self.table.offsets.item(self.clip)) / sample_rate

    def recording(self, sample_rate: int) -> tuple[str, float]:
        """Returns the clip's recording and its first second there. For a packed clip, that is where it came from."""
        path, columns = self.table.path(self.clip), self.table[self.clip].columns
        start = columns.get(SOURCE_OFFSET)
        if address_of(path).byte_range and SOURCE_FILE in columns and isinstance(start, int | float):
            return split_channel(str(columns[SOURCE_FILE]))[0], start
        return split_channel(path)[0], self.offset(sample_rate)


def by_draft(inputs: Sequence[Input], suffix: str, sample_rate: int) -> dict[str, list[Input]]:
    """Names each recording's draft: a/b.flac gets a/b.eaf, or a/b.flac.eaf beside a/b.wav."""
    clips, of_source = defaultdict[str, list[Input]](list), defaultdict[str, list[str]](list)
    for each in inputs:
        if (recording := each.recording(sample_rate)[0]) not in clips:
            of_source[each.source].append(recording)
        clips[recording].append(each)
    by_stem = defaultdict(list)
    for recordings in of_source.values():
        root = _root(recordings, clips[recordings[0]][0].table.root)
        for recording in recordings:
            inside = posixpath.normpath(f"/{recording.removeprefix(root)}").lstrip("/")
            by_stem[(inside if address_of(inside).file != inside else posixpath.splitext(inside)[0])].append(recording)
    names: dict[str, str] = {}
    for stem, recordings in by_stem.items():
        for recording in recordings:
            name = storage.add_suffix(stem + posixpath.splitext(recording)[1] * (len(recordings) > 1), suffix)
            if names.setdefault(name, recording) != recording:
                raise W2vError(
                    f"{names[name]} and {recording} would both be written to {stem}{suffix}. Give the folder that "
                    "holds both, or each its own --out."
                )
    return {name: clips[recording] for name, recording in names.items()}


def _root(recordings: list[str], own: str) -> str:
    """Returns the source's own folder if it holds them all, and else the deepest that does."""
    recordings = [each if storage.is_url(each) else posixpath.normpath(each) for each in recordings]
    # Not posixpath.commonpath, which would collapse the // of a URL.
    components_by_depth = zip(*(recording.split("/")[:-1] for recording in recordings))
    common_components = itertools.takewhile(lambda components: len(set(components)) == 1, components_by_depth)
    shared = "/".join(components[0] for components in common_components) + "/"
    return own.rstrip("/") + "/" if shared.startswith(own.rstrip("/") + "/") else shared
