"""Tells a clip's split by the words in a name, in a path or in a column."""

import functools
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from w2v_xla.data.manifests import SPLITS
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError, first_few, printable

_UNUSED = "unused"
_WORDS = {
    "train": "training|train",
    "valid": "validation|valid|val|development|devel|dev",
    "test": "testing|test|tst|evaluation|eval|holdout|heldout",
}
_ANY = "|".join(_WORDS.values())
_SPLIT_WORD = re.compile(rf"(?<![a-z])((?:{_ANY})+)(?:s|sets?|data)?(?![a-z])")
_SPLIT_NAME = re.compile(rf"(?:{_ANY})(?:[-_ ]?(?:set|data|clean|other|\d))*")
_TRAIN_WITHOUT = re.compile(rf"(?<![a-z])tr(?:ain)?[-_ ](?:no|without)[-_ ]?(?:{_ANY})")  # as ESPnet's tr_no_dev
# Millions of names can be searched quickly for these.
_HELD_OUT_STARTS = [form for s in b"val dev test tst hold held".split() for form in (s, s.title(), s.upper())]


def splits_in(name: str) -> frozenset[str]:
    """Returns the splits that the words of a name or of a path stand for. More than one is unclear."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    spaced = _TRAIN_WITHOUT.sub("train", re.sub("(h[eo]ld)[-_ ]out", r"\1out", spaced))
    words = [word for joined in _SPLIT_WORD.findall(spaced) for word in re.findall(_ANY, joined)]
    return frozenset(split for split, signs in _WORDS.items() if any(re.fullmatch(signs, word) for word in words))


def remove_split_words(name: str) -> str:
    """Return `name` in lower case, with an empty pair of braces for each word that stands for a split."""
    return _SPLIT_WORD.sub("{}", name.lower())


def is_held_out(name: str) -> bool:
    return bool(splits_in(name) - {"train"})


def is_split_name(name: str) -> bool:
    """Says whether a name gives nothing but its split, as dev-clean does and hearing_test does not."""
    return _SPLIT_NAME.fullmatch(name.lower()) is not None


def unclear_splits(what: str) -> W2vError:
    return W2vError(
        f"{printable(what)}, so it is not clear what may be trained on. Name the splits outright, with: "
        "w2v-manifest --train SOURCE --valid SOURCE --test SOURCE --out DIR"
    )


def below_shared_folder(paths: Sequence[str]) -> list[str]:
    """Returns the paths without the folders that are above all of them. They may be URLs."""
    ends = (min(paths).split("/")[:-1], max(paths).split("/")[:-1])
    shared = sum(len(first) + 1 for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*ends)))
    return [path[shared:] for path in paths]


def split_names_of_paths(paths: Sequence[str]) -> list[str | None]:
    """Returns for each file the folders that name its split, leaving out those above all the files.

    A file that lies beside a split's folder gets the name of its own folder there. The files' own names count where
    no folder names a split, and only if some say train: a lone test.wav is a test of the microphone.
    """
    folders = list(map(posixpath.dirname, below_shared_folder(paths)))
    parts = {folder: folder.split("/") for folder in set(folders)}
    of_part = functools.cache(splits_in)
    parents = {tuple(each[:depth]) for each in parts.values() for depth, part in enumerate(each) if of_part(part)}
    if not parents:
        words = [re.sub(r"\d+", "", posixpath.splitext(posixpath.basename(path))[0]) for path in paths]
        has_train = any(of_part(word) == {"train"} for word in words)
        return [word if has_train else None for word in words]

    def name_of(each: list[str]) -> str | None:
        beside = next((each[: depth + 1] for depth in range(len(each) + 1) if tuple(each[:depth]) in parents), None)
        return "/".join(filter(of_part, each)) or (None if beside is None else "/".join(beside) or ".")

    of_folder = {folder: name_of(each) for folder, each in parts.items()}
    return [of_folder[folder] for folder in folders]


def divide_rows(table: ClipTable, is_explicit: bool, by_paths: bool) -> dict[str | None, ClipTable]:
    """Returns a table for each split, or the whole table under None. If it `is_explicit`, no name is unclear."""
    values, ids = table.splits.values, table.splits.ids
    if is_of_paths := not any(values):
        if not (by_paths and any(form in table.names.content for form in _HELD_OUT_STARTS)):
            return {None: table}
        places: dict[str | None, int] = {}
        found = split_names_of_paths([table.file(clip) for clip in range(len(table))])
        ids = np.array([places.setdefault(value, len(places)) for value in found])
        values = tuple(places)
    used = {place: values[place] for place in np.unique(ids).tolist()}
    splits = _splits_of(list(used.values()), table.source, is_explicit, is_of_paths)
    if set(splits.values()) <= {"train"}:
        return {None: table}

    def rows(split: str) -> np.ndarray:
        return np.flatnonzero(np.isin(ids, [place for place, value in used.items() if splits[value] == split]))

    parts: dict[str | None, ClipTable] = {}
    notes = list(table.notes)
    if unused := len(rows(_UNUSED)):
        notes.append(f"{table.source}: {unused:,} rows are in none of its splits, and will not be used.")
    for split in (split for split in SPLITS if split in splits.values()):
        own = (name for name in table.passed_over if split in (splits_in(posixpath.dirname(name)) or {"train"}))
        parts[split] = replace(table.only(rows(split)), passed_over=tuple(own), notes=() if parts else tuple(notes))
    return parts


def _splits_of(values: list[str | None], manifest: str, is_explicit: bool, is_of_paths: bool) -> dict[str | None, str]:
    found = {value: splits_in(value or "") for value in values}
    has_train, holds_out = {"train"} in found.values(), any(each - {"train"} for each in found.values())
    unknown = [value for value in values if value and not found[value]]

    def unclear(what: str) -> str:
        if is_explicit:
            return "train"
        raise unclear_splits(f"In {manifest}, {what}")

    def split_of(value: str | None) -> str:
        if value and len(found[value]) > 1:
            return unclear(f"{value} is named as {' and as '.join(sorted(found[value]))}")
        if value and found[value]:
            is_clear = has_train or any(map(is_split_name, value.split("/")))
            return min(found[value]) if is_clear else unclear(f"{value} may or may not be held out")
        if is_of_paths:
            is_odd_one = value and has_train and holds_out
            return unclear(f"{value} lies beside the splits, and is in none") if is_odd_one else "train"
        if len(unknown) > 1 and not has_train:
            return unclear(f"the splits have names that we do not know ({first_few(unknown)})")
        return _UNUSED if has_train and not is_explicit else "train"

    return {value: split_of(value) for value in values}
