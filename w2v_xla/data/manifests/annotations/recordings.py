"""Finds the recording that a file of annotations belongs to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.annotations import SUBTITLE_SUFFIXES
from w2v_xla.data.manifests.annotations.document import Document, Link
from w2v_xla.data.manifests.sidecars import name_key
from w2v_xla.errors import W2vError

_LANGUAGE = re.compile(r"\.([a-z]{2,3}(?:[-_][\w-]+)?)$")


class Recordings:
    """Looks up audio files by their names. All paths are absolute."""

    def __init__(self, paths: Iterable[str]):
        self.by_name = defaultdict(list)
        for path in paths:
            if path.lower().endswith(AUDIO_SUFFIXES):
                self.by_name[name_key(_stem(path))].append(path)
                self.by_name[name_key(path)].append(path)

    def named(self, name: str) -> list[str]:
        """Returns the files of this name, with or without its suffix. A WAV file comes before a video."""
        found = self.by_name.get(name_key(name), [])
        own = [path for path in found if path.startswith(name)] or found  # a.wav and A.wav may be two recordings.
        return sorted(own, key=_rank)

    def language_in(self, path: str) -> str | None:
        """Returns the `en` of talk.en.srt, unless that is a part of the recording's name."""
        match = path.lower().endswith(SUBTITLE_SUFFIXES) and _LANGUAGE.search(_stem(path))
        return match[1] if match and not self.named(_stem(path)) else None

    def beside(self, path: str) -> list[str]:
        """Returns the recordings that a file of annotations is named after."""
        return self.named(_stem(_stem(path)) if self.language_in(path) else _stem(path))

    def of(self, document: Document) -> tuple[str, float] | None:
        """Returns a document's recording, and the second of it at which the document's time starts."""
        path, links = document.path, document.links
        for recording in (beside := self.beside(path)):
            if own := [link for link in links if _name(recording) in map(_name, link.paths)]:
                return recording, own[0].origin
        # A link to talk.mp4 also holds for the talk.wav that was made of it.
        copies = [link for link in links if beside and _stem(_name(beside[0])) in map(_stem, map(_name, link.paths))]
        linked = [] if copies else [(found, link.origin) for link in links if (found := self._follow(link, path))]
        if not beside:
            return min(linked, key=lambda each: _rank(each[0]), default=None)
        fix = "Link the right one in ELAN, under Edit, Linked Files"
        if linked:
            raise W2vError(f"{path} is named after {beside[0]}, and is linked to {linked[0][0]}. {fix}, or rename it.")
        if len(origins := {link.origin for link in copies or links}) > 1:
            raise W2vError(f"{path} has links with different offsets, and {beside[0]} is none of them. {fix}.")
        return beside[0], min(origins, default=0)

    def _follow(self, link: Link, document: str) -> str | None:
        """Returns the linked file. It is sought only on the document's own disk or in its bucket."""
        bucket = "/".join(document.split("/")[:3]) if storage.is_url(document) else ""
        folder = posixpath.dirname(document.removeprefix(bucket))
        within = (name.removeprefix(bucket) if name.startswith(f"{bucket}/") else name for name in link.paths)
        names = [name for name in within if not storage.is_url(name)] + list(map(posixpath.basename, link.paths))
        # A corpus that was copied still has the absolute paths of its original, so those come last.
        for name in sorted(names, key=posixpath.isabs):
            path = bucket + posixpath.normpath(posixpath.join(folder, name))
            if path.lower().endswith(AUDIO_SUFFIXES) and (found := [*self.named(path), storage.as_spelt(path)][0]):
                return found
        return None


class SiblingIndex:
    """Looks up the files beside a path whose names are the same up to the first dot. It lists each directory once."""

    def __init__(self) -> None:
        self._directories: dict[str, dict[str, list[str]]] = {}

    def list_siblings(self, path: str) -> list[str]:
        directory, name = posixpath.split(storage.absolute(path))
        if directory not in self._directories:
            self._directories[directory] = defaultdict(list)
            for other in storage.list_names(directory):
                self._directories[directory][name_key(other.partition(".")[0])].append(other)
        return self._directories[directory][name_key(name.partition(".")[0])]


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def _name(path: str) -> str:
    return name_key(posixpath.basename(path))


def _rank(path: str) -> int:
    return next(rank for rank, suffix in enumerate(AUDIO_SUFFIXES) if path.lower().endswith(suffix))
