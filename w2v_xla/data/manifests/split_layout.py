"""Tells a path's split by the directories above it and by their neighbours."""

import contextlib
import glob
import itertools
import os
import posixpath
from collections.abc import Iterator

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.kaldi import RECORDINGS
from w2v_xla.data.manifests.split_names import is_split_name, splits_in

_MANIFEST_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".gz", ".scp", ".tar", ".parquet", ".wrd")
_MAX_INSPECTED_FILES = 2_000


def get_layout_split(path: str) -> str | None:
    """Return "valid" or "test" if a part of `path`, or of what it links to, is named so beside a training split."""
    for spelling in list_spellings(path):
        for directory, name in walk_upwards(spelling):
            if (split := get_exact_split(name)) == "train":
                return None
            neighbours = list_neighbours(directory) if split else []
            if any(
                get_exact_split(each) == "train" and _is_corpus(storage.join(directory, each)) for each in neighbours
            ):
                return split
    return None


def _is_corpus(path: str) -> bool:
    """Say whether `path` is a manifest, or a directory with one or with audio. ~/training and train.py are not."""
    if not os.path.isdir(path):
        return storage.is_url(path) or path.lower().endswith(_MANIFEST_SUFFIXES)
    paths = itertools.islice(glob.iglob("**", root_dir=path, recursive=True), _MAX_INSPECTED_FILES)
    return any(x.lower().endswith(AUDIO_SUFFIXES + _MANIFEST_SUFFIXES * ("/" not in x)) for x in paths)


def list_spellings(path: str) -> list[str]:
    """Return `path` as an absolute path, and then without symbolic links if that differs."""
    path = storage.absolute(path)
    return [path] if storage.is_url(path) else list(dict.fromkeys([path, os.path.realpath(path)]))


def list_neighbours(directory: str) -> list[str]:
    with contextlib.suppress(PermissionError, storage.AccessRefused):  # A user may be denied what is above a corpus.
        return storage.list_names(directory)
    return []


def walk_upwards(path: str) -> Iterator[tuple[str, str]]:
    """Yield (directory, name) for `path` and each directory above it. Kaldi's files stand for their directory."""
    directory, name = posixpath.split(storage.absolute(path))
    if name in (RECORDINGS, "text"):
        directory, name = posixpath.split(directory)
    while name and not directory.endswith(":"):
        yield directory, name
        directory, name = posixpath.split(directory)


def get_exact_split(name: str) -> str | None:
    """Return the split of a name that says nothing else, such as dev-clean or test.tsv."""
    if not is_split_name(name.partition(".")[0]) or name.lower().endswith(AUDIO_SUFFIXES):
        return None
    return min(splits) if len(splits := splits_in(name)) == 1 else None
