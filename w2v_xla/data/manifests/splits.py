"""Divides a corpus into the splits that its makers gave it. Where those are not clear, that is an error."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from w2v_xla import storage
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests import SPLITS
from w2v_xla.data.manifests.base import Manifest, Reading, read_together
from w2v_xla.data.manifests.find import Found, read_when_needed
from w2v_xla.data.manifests.folder import AUDIO
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES
from w2v_xla.data.manifests.kaldi import RECORDINGS
from w2v_xla.data.manifests.kinds import first_rows
from w2v_xla.data.manifests.rows import EmptyCorpusError
from w2v_xla.data.manifests.sidecars import without_sidecars
from w2v_xla.data.manifests.split_layout import get_layout_split
from w2v_xla.data.manifests.split_names import divide_rows, is_held_out, is_split_name, splits_in, unclear_splits
from w2v_xla.data.manifests.tables import COMMON_VOICE, METADATA, has_split_column, is_metadata
from w2v_xla.data.manifests.transcript_tables import is_transcript_table
from w2v_xla.data.table import ClipTable, merged
from w2v_xla.errors import W2vError, first_few

_TABLES = (".csv", ".tsv", *JSON_SUFFIXES)


def read_held_out(manifest: Manifest, reading: Reading) -> ClipTable:
    """Return the rows of `manifest`. Their audio is held out even if their transcripts cannot be read."""
    try:
        return read_together(manifest.path, [manifest], reading)
    except W2vError:
        return manifest.read(manifest.path, reading._replace(transcripts=False))


def raise_unless_empty(path: str, error: W2vError) -> None:
    """Raise `error`, from reading the held-out split at `path`, unless it only says that the split has no clip."""
    if not isinstance(error, EmptyCorpusError):
        reason = f"{path} is named as held out, so it must be readable for copies of its clips to be excluded."
        error.args = (f"{error} {reason} If it is not a split of this corpus, move or rename it.",)
        raise error


class Splits:
    """Reads the splits of one source when they are asked for."""

    def __init__(self, found: Found, reading: Reading, is_explicit: bool = False, named: Sequence[str] = ()):
        """Sorts the manifests, but for the `named` paths. If the split `is_explicit`, what is unclear is training."""
        self.found, self.source, self.reading, self.is_explicit = found, found.source, reading, is_explicit
        inside = (path for path in named if storage.place_within(path, found.source))
        self.named = tuple(f"{storage.absolute(path)}/" for path in inside)
        self.manifests: dict[str | None, list[Manifest]] = defaultdict(list)  # None has those that name no split.
        self.held_out_manifests: dict[Manifest, str] = {}  # with their splits; also those that no split takes
        self._optional_manifests = set[Manifest]()  # These may be other files, such as test_results.json.
        self.notes = list(found.notes)
        if found.is_named:
            self.manifests[None] = list(found.manifests.values())
        else:
            self._sort_manifests()
        self._look_for_held_out_files()

    @property
    def own_name(self) -> str:
        """Gives the name of a manifest that was given by itself, or for Kaldi of its folder."""
        folder, name = posixpath.split(storage.absolute(next(iter(self.found.manifests.values())).path))
        return "" if not self.found.is_named else posixpath.basename(folder) if name == RECORDINGS else name

    @property
    def main_manifests(self) -> list[Manifest]:
        return self.manifests["train"] or self.manifests[None]

    @functools.cached_property
    def by_rows(self) -> dict[str | None, ClipTable]:
        """Gives the main manifests' clips by the split that each row names, or all under None if none does."""
        if not self.main_manifests:
            return {}
        table = read_together(self.source, self.main_manifests, self.reading)
        if self.named:
            table = table.only([clip for clip in range(len(table)) if not self._is_named(table.file(clip))])
        table = replace(table, notes=(*self.notes, *table.notes))
        if is_held_out(self.own_name):
            return {None: table}
        is_named_split = bool(self.manifests["train"] or splits_in(self.own_name))
        parts = divide_rows(table, self.is_explicit, by_paths=not is_named_split)
        if None in parts and len(table) and not (is_named_split or self.is_explicit or self.reading.is_legacy):
            # The rows agree, and their audio may lie in another corpus's split, as that of drafts/ in corpus/test.
            split = get_layout_split(table.file(0))
            parts = {split if split != get_layout_split(self.source) else None: table}
        return parts

    @property
    def is_divided(self) -> bool:
        return any(self.manifests[split] for split in SPLITS) or None not in self.by_rows

    def has(self, split: str) -> bool:
        return bool(self.manifests[split] or self._of_rows(split))

    def read(self, split: str) -> ClipTable:
        """Reads one split. Training clips may still overlap the held-out ones."""
        if not self.has(split):
            paths = [manifest.path for each in SPLITS for manifest in self.manifests[each]]
            fix = f"Name what is to be used, such as {first_few(paths)}" if paths else "Name the part to be used"
            has = " and ".join(filter(self.has, SPLITS))
            raise W2vError(f"{self.source} has no {split} split, only {has}. {fix}; w2v-eval also takes --split.")
        if split == "train" or not self.manifests[split]:
            return self._of_rows(split)[0]
        return read_together(self.source, self.manifests[split], self.reading)

    def tables(self) -> dict[str, ClipTable]:
        """Reads all the splits that it has."""
        tables = {split: self.read(split) for split in SPLITS if self.has(split)}
        both = (split for split in SPLITS[1:] if self.manifests[split] and split in self.by_rows)
        return tables | {split: merged(self.source, [tables[split], self.by_rows[split]]) for split in both}

    def held_out(self) -> list[ClipTable]:
        """Reads all that the corpus holds out. Each table's `split` is "valid" or "test"."""
        by_rows = [
            replace(table, split=split) for split, table in self.by_rows.items() if split in SPLITS[1:] and split
        ]
        return by_rows + self.held_out_by_manifests()

    def held_out_by_manifests(self) -> list[ClipTable]:
        tables = []
        # A manifest of the training clips needs no other, unless it is Common Voice's list of all the clips.
        has_own = self.manifests["train"] and not self.main_manifests[0].path.endswith("validated.tsv")
        for manifest, split in self.held_out_manifests.items():
            try:
                tables.append(replace(read_held_out(manifest, self.reading), split=split))
            except W2vError as error:
                if not (has_own or self.is_explicit):
                    raise unclear_splits(f"{error} That file is named as held out") from None
                if manifest not in self._optional_manifests and not self.reading.is_legacy:
                    raise_unless_empty(manifest.path, error)
        return tables

    def _of_rows(self, split: str) -> list[ClipTable]:
        return [table for key, table in self.by_rows.items() if (key or "train") == split]

    def _is_named(self, path: str) -> bool:
        return bool(self.named) and f"{storage.absolute(path)}/".startswith(self.named)

    def _sort_manifests(self) -> None:
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name, manifest in self.found.manifests.items():
            if self._is_named(manifest.path):
                continue
            if len(found := splits_in(name)) > 1 and not self.is_explicit:
                raise unclear_splits(f"{manifest.path} is named as {' and as '.join(sorted(found))}")
            groups["train" if len(found) > 1 else next(iter(found), None)].append(name)
        unused = groups.pop(None, []) if "train" in groups else []
        for split, names in groups.items():
            plain = [name for name in names if split in name.replace("/", ".").split(".")]
            chosen = plain if plain and self.found.prefers_plain_names else names
            unused += [name for name in names if name not in chosen]
            self.manifests[split] = [self.found.manifests[name] for name in chosen]
            self.held_out_manifests |= {
                self.found.manifests[name]: split for name in names if split and split != "train"
            }
        if unused:
            self.notes.append(f"{self.source}: {first_few(sorted(unused))} will not be used, unless named by itself.")

    def _look_for_held_out_files(self) -> None:
        """Looks at the files that are not the corpus's manifests, which may still say what it holds out."""
        first, own = next(iter(self.found.manifests.values())), self.found.manifests
        others = (name for name in self.found.files if name not in own)
        files = [name for name in others if not self._is_named(storage.join(self.source, name))]
        if first.kind == COMMON_VOICE:
            if self.found.is_named and not splits_in(self.own_name):  # Such as validated.tsv, which has all the clips.
                for name, split in (("dev.tsv", "valid"), ("test.tsv", "test")):
                    if (
                        storage.is_file(path := storage.join(posixpath.dirname(first.path), name))
                        and first_rows(path)[1:]
                    ):
                        self.held_out_manifests[read_when_needed(path)] = split
        elif first.kind == AUDIO:
            self._check_loose_audio(files)
        else:
            tables = [name for name in without_sidecars(files, _TABLES) if "/" not in name and is_held_out(name)]
            kaldi = (f"{name}/{RECORDINGS}" for name in files if "/" not in name and is_held_out(name))
            tables += (name for name in kaldi if name not in own and storage.is_file(storage.join(self.source, name)))
            for name in tables:
                if len(splits_in(name)) == 1:
                    self._hold_out(name, is_its_split=is_split_name(re.split("[./]", name)[0]))

    def _hold_out(self, name: str, is_its_split: bool) -> None:
        manifest, split = read_when_needed(storage.join(self.source, name)), min(splits_in(name))
        self.held_out_manifests[manifest] = split
        if not is_its_split:
            self._optional_manifests.add(manifest)
        elif not self.manifests[split]:
            self.manifests[split].append(manifest)

    def _check_loose_audio(self, files: list[str]) -> None:
        with_audio = {posixpath.dirname(name) for name in files if name.lower().endswith(AUDIO_SUFFIXES)}
        known, unread = {split for folder in with_audio for split in splits_in(folder)}, []
        for name in without_sidecars(files, (*_TABLES, ".txt", ".lst", ".list", ".scp")):
            path, (folder, file) = storage.join(self.source, name), posixpath.split(name)
            is_table = name.lower().endswith(_TABLES) and name.count("/") <= 2
            if file.lower() in METADATA and is_metadata(path):
                continue
            if name in ("valid.tsv", "dev.tsv", "test.tsv"):
                self._hold_out(name, is_its_split=True)
                continue
            may_hold_out = splits_in(name) - {"train"} - known or (is_table and has_split_column(path))
            if may_hold_out and not self.is_explicit and not known & splits_in(folder):
                raise unclear_splits(f"{path} may say which of the audio is held out, and is not read")
            unread += [name] * (is_table and not is_transcript_table(path))
        if unread:
            self.notes.append(
                f"{self.source} is read as audio alone: {first_few(unread)} is not a manifest that we know, or not of "
                "this folder."
            )
