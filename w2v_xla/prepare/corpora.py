"""Finds the clips that each of w2v-manifest's sources gives to each split."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.held_out.discovery import read_neighbouring_splits
from w2v_xla.data.manifests.annotations.choice import is_named
from w2v_xla.data.manifests.annotations.document import Tier
from w2v_xla.data.manifests.annotations.segments import TIER
from w2v_xla.data.manifests.annotations.sources import ANNOTATIONS
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.file_arguments import find_corpora
from w2v_xla.data.manifests.find import Found
from w2v_xla.data.manifests.folder import AUDIO
from w2v_xla.data.manifests.kinds import RECORDING
from w2v_xla.data.manifests.split_layout import get_layout_split
from w2v_xla.data.manifests.split_names import (
    below_shared_folder,
    is_split_name,
    splits_in,
    unclear_splits,
)
from w2v_xla.data.manifests.splits import Splits
from w2v_xla.data.table import ClipTable, merged
from w2v_xla.errors import W2vError, first_few
from w2v_xla.prepare.held_out import exclude_by_path


class Source(NamedTuple):
    found: Found
    named_as: str | None = None  # by --train, --valid or --test


class Corpus(NamedTuple):
    name: str
    kind: str
    tables: dict[str, ClipTable]
    is_divided: bool

    @property
    def is_annotated(self) -> bool:
        """Says whether it has clips from annotations: nothing else gives segments to these kinds of source."""
        return self.kind in (AUDIO, RECORDING, ANNOTATIONS) and any(each.has_segments for each in self.tables.values())


def find_sources(plain: Sequence[str], named: Mapping[str, Sequence[str]], out: str, reading: Reading) -> list[Source]:
    """Takes each manifest once, as Lhotse's recordings and supervisions are one. A flag wins over a plain SOURCE."""
    sources: dict[tuple[str, ...], Source] = {}
    for split, paths in (*named.items(), (None, plain)):
        for found in find_corpora(paths, out, reading, are_plain=split is None):
            key = (*(storage.absolute(manifest.path) for manifest in found.manifests.values()), *found.selected)
            if (first := sources.setdefault(key, Source(found, split))).named_as != split and split:
                raise W2vError(f"{found.source} is given as --{first.named_as} and as --{split}. Choose one.")
    return sorted(sources.values(), key=lambda source: source.named_as is not None)


def read_corpora(sources: list[Source], reading: Reading) -> tuple[list[Corpus], list[ClipTable]]:
    """Reads every split, and all that any source holds out, which is taken out of the training clips of all."""
    divisions = [
        Splits(each.found, reading, bool(each.named_as), [o.found.source for o in sources if o.named_as and o != each])
        for each in sources
    ]
    names = _names([source.found.source for source in sources])
    has_train = any(splits_in(source.named_as or name) == {"train"} for source, name in zip(sources, names))
    paths = [source.found.source for source in sources]
    training_paths = [source.found.source for source in sources if source.named_as == "train"]
    corpora, held_out = [], read_neighbouring_splits(paths, reading, training_paths)
    for source, splits, name in zip(sources, divisions, names):
        tables, split = (
            splits.tables(),
            source.named_as or _split_by_name(splits, name, has_train, len(sources) == 1),
        )
        own_held_out = splits.held_out()  # also what no split takes
        if not tables:
            continue
        if split != "train":
            tables = {split: tables[split] if split in tables else merged(splits.source, tables.values())}
        kind = next(iter(source.found.manifests.values())).kind
        held_out += [
            *own_held_out,
            *(replace(table, split=split) for split, table in tables.items() if split != "train"),
        ]
        corpora.append(Corpus(splits.source, kind, tables, splits.is_divided))
    _require_tiers(corpora, reading.tiers)
    for corpus in corpora:
        exclude_by_path(corpus.tables, held_out, reading.sample_rate)
    return corpora, held_out


def _require_tiers(corpora: list[Corpus], names: Sequence[str]) -> None:
    """Refuses a name that gave no clip, as a mistyped one would lose a speaker. One source need not have them all."""
    tables = (table for corpus in corpora if names and corpus.is_annotated for table in corpus.tables.values())
    read = {str(table[clip].columns.get(TIER, "")) for table in tables for clip in range(len(table))} - {""}
    if unused := [name for name in names if not any(is_named(Tier(tier, ()), name) for tier in read)]:
        raise W2vError(
            f"--tier {first_few(unused)}: no ELAN, TextGrid or subtitle file of the sources has text on such a tier. "
            "Without --tier, the command names the tiers."
        )


def _names(sources: list[str]) -> list[str]:
    """Returns the end of each path that may name its split: what the others do not share, or at least its last part."""
    names = below_shared_folder([storage.absolute(source).removesuffix("/wav.scp") for source in sources])
    return [posixpath.dirname(name) if name.lower().endswith(AUDIO_SUFFIXES) else name for name in names]


def _split_by_name(splits: Splits, name: str, has_train: bool, is_alone: bool) -> str:
    """Returns the split that all of a SOURCE belongs to, or train if it is to be divided by its own splits."""
    found, last = splits_in(name), posixpath.basename(name)
    if not found and (layout_split := get_layout_split(splits.source)):
        return layout_split
    if found <= {"train"} or (splits.is_divided and not (is_split_name(last) and splits.has("train"))):
        return "train"
    is_manifest = splits.found.is_named and not splits.source.lower().endswith(AUDIO_SUFFIXES)
    is_clear = has_train or is_split_name(last) or (is_manifest and splits_in(last) == found)
    if len(found) == 1 and is_clear and not splits.is_divided:
        return min(found)
    if is_alone and not is_manifest and len(re.findall("[a-z]+", last.lower())) > 2:
        return "train"  # A name like field_test_recordings describes a folder, and names no split.
    raise unclear_splits(f"{splits.source} may or may not be held out, going by its name")
