"""Finds what a command's sources hold out: their own splits, and what their names and their neighbours' names say."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from w2v_xla import storage
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.find import find_manifests
from w2v_xla.data.manifests.split_layout import (
    get_exact_split,
    get_layout_split,
    list_neighbours,
    list_spellings,
    walk_upwards,
)
from w2v_xla.data.manifests.split_names import remove_split_words, splits_in
from w2v_xla.data.manifests.splits import Splits, raise_unless_empty, read_held_out
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError

_MAX_DEPTH = 4  # as of train-clean-100/speaker/chapter/clip.flac


def get_named_split(source: str) -> str | None:
    """Return "valid" or "test" if the path `source` says that all of it is held out."""
    name = next(walk_upwards(source), ("", ""))[1]
    # A file such as hearing_test.wav or hearing_test.txt is not a split, and cv_test.jsonl is.
    is_manifest = not storage.is_folder(source) and not name.lower().endswith((*AUDIO_SUFFIXES, ".txt"))
    if len(splits := splits_in(name)) == 1 and (is_manifest or get_exact_split(name)):
        return min(splits - {"train"}, default=None)
    return get_layout_split(source)


def read_held_out_tables(sources: Sequence[str], reading: Reading) -> list[ClipTable]:
    """Return all that `sources` hold out. Each table's `split` is "valid" or "test"."""
    tables = read_neighbouring_splits(sources, reading)
    for source in (source for source in sources if source != SYNTHETIC):
        if split := get_named_split(source):
            tables += _read_whole(source, split, reading)
        elif not source.lower().endswith(AUDIO_SUFFIXES):
            tables += Splits(find_manifests(source, reading=reading), reading).held_out()
    return tables


def read_neighbouring_splits(
    sources: Iterable[str], reading: Reading, training_sources: Sequence[str] = ()
) -> list[ClipTable]:
    """Return the held-out splits beside `sources`, such as corpus/test for corpus/train, but no `training_sources`."""
    paths = (path for source in sources if source != SYNTHETIC for path in list_spellings(source))
    neighbours = {
        storage.join(directory, neighbour): min(splits_in(neighbour))
        for directory, name in dict.fromkeys(filter(None, map(_find_split_path, paths)))
        for neighbour in list_neighbours(directory)
        if _is_held_out_for(neighbour, name)
    }
    tables = []
    for path, split in neighbours.items():
        may_be_corpus = "." in posixpath.basename(path) or storage.is_folder(path)  # A script may be named `test`.
        if may_be_corpus and all(storage.place_within(source, path) is None for source in training_sources):
            try:
                tables += _read_whole(path, split, reading)
            except W2vError as error:
                raise_unless_empty(path, error)
    return tables


def _read_whole(source: str, split: str, reading: Reading) -> list[ClipTable]:
    manifests = find_manifests(source, reading=reading).manifests.values()
    return [replace(read_held_out(manifest, reading), split=split) for manifest in manifests]


def _find_split_path(source: str) -> tuple[str, str] | None:
    """Return the directory and the name of the split that `source` is, or whose directory it is in."""
    for depth, (directory, name) in zip(range(_MAX_DEPTH), walk_upwards(source)):
        if depth == 0 and len(splits_in(name)) == 1 and not name.lower().endswith(AUDIO_SUFFIXES):
            return directory, name
        if (split := get_exact_split(name)) and (split == "train" or get_layout_split(source)):
            return directory, name
    return None


def _is_held_out_for(neighbour: str, name: str) -> bool:
    """Say whether `neighbour` is a held-out split of the corpus of `name`. test2 is not for train1, another fold."""
    if neighbour == name or splits_in(neighbour) not in ({"valid"}, {"test"}):
        return False
    has_same_suffix = neighbour.partition(".")[2] == name.partition(".")[2]
    is_general = get_exact_split(neighbour) and not re.search(r"\d", neighbour) and has_same_suffix
    return bool(is_general) or remove_split_words(neighbour) == remove_split_words(name)
