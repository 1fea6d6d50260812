"""Runs the stages of w2v-manifest: list, measure, find the speech, split, pack, write."""

import contextlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from w2v_xla import storage
from w2v_xla.data.manifests import SPLITS
from w2v_xla.data.manifests.annotations.sources import ANNOTATIONS
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.find import UNFINISHED
from w2v_xla.data.manifests.folder import AUDIO, lost_lines
from w2v_xla.data.manifests.kinds import RECORDING
from w2v_xla.data.manifests.provenance import require_references
from w2v_xla.data.manifests.select import refuse_parquet
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.sources import are_too_many
from w2v_xla.data.table import LEFT_OUT, WHOLE, ClipTable
from w2v_xla.errors import RunFailed, W2vError, first_few
from w2v_xla.outputs import move_to_backup
from w2v_xla.prepare import output, validation
from w2v_xla.prepare.corpora import Corpus, Source, find_sources, read_corpora
from w2v_xla.prepare.detector import find_detector_weights
from w2v_xla.prepare.held_out import SoundFilter
from w2v_xla.prepare.jobs import Stage
from w2v_xla.prepare.pack import LONGEST_CLIP_SECONDS, pack, shards_of
from w2v_xla.prepare.report import report, say, with_true_lengths
from w2v_xla.prepare.rows import joined
from w2v_xla.prepare.vad import speech_in


@dataclass(frozen=True)
class Request:
    out: str
    vad: bool
    pack: bool
    valid_fraction: float
    valid_by: str
    reading: Reading
    retry: RetryPolicy
    force: bool

    def stage(self, name: str, title: str) -> Stage:
        return Stage(name, title, storage.join(self.out, UNFINISHED), self.reading.sample_rate, self.retry)


def write_manifests(plain: Sequence[str], named: Mapping[str, Sequence[str]], request: Request) -> None:
    """Writes each split's manifest. `named` has the sources that were given for each split outright."""
    if request.vad:
        find_detector_weights()
    out, listed, lost, parts = request.out, Counter[str](), Counter[str](), defaultdict[str, list[ClipTable]](list)
    earlier = output.earlier_files(out, SPLITS)
    sources = find_sources(plain, named, out, request.reading)
    _check_request(sources, earlier, request)
    corpora, held_out = read_corpora(sources, request.reading)
    _refuse_to_lose_a_test_split(corpora, earlier, out)
    suffix = request.reading.text_suffix
    if suffix and not any(table.has_text.any() for corpus in corpora for table in corpus.tables.values()):
        raise W2vError(f"No audio file has a transcript beside it that ends in {suffix}. Check --text-suffix.")
    has_valid = any("valid" in corpus.tables and not corpus.is_divided for corpus in corpora)
    pooled = []  # A speaker may be in several sources, and a file of annotations is only one recording.
    for number, corpus in enumerate(corpora):
        listed.update({split: len(table) + len(lost_lines(table)) for split, table in corpus.tables.items()})
        tables = {split: _usable_clips(corpus, split, number, request, lost) for split in corpus.tables}
        if "train" in tables and not ("valid" in tables or named.get("valid") or (has_valid and not corpus.is_divided)):
            if request.valid_by != "recording" or corpus.kind in (RECORDING, ANNOTATIONS):
                pooled.append(tables.pop("train"))
            else:
                tables |= _with_validation([tables["train"]], corpus.name, corpus.is_annotated, request)
        for split, table in tables.items():
            parts[split] += [table] * bool(len(table))
    if request.valid_by != "recording" and not pooled:
        raise W2vError(
            f"--valid-by {request.valid_by} has nothing to divide: the validation clips are given already, or none is "
            "for training. Leave the flag out, or name only the training clips, with --train."
        )
    for split, table in _with_validation(pooled, first_few([each.source for each in pooled]), True, request).items():
        parts[split] += [table] * bool(len(table))
    tables = {split: joined(parts[split]) for split in SPLITS if parts[split]}
    names = first_few([source.found.source for source in sources])
    if "train" not in tables and (listed["train"] or not tables):
        raise W2vError(f"There is nothing to train on in {names}: no speech was found.")
    with contextlib.closing(SoundFilter(request.reading.sample_rate, request.retry)) as sound_filter:
        tables = _without_copies(tables, held_out, sound_filter, corpora, request)
        if "train" not in tables:
            say(f"All of {names} is held out, so no training manifest is written. --train overrides a name.")
        elif repeated := tables["train"].repeated_rows():
            say(f"{repeated:,} training rows repeat an earlier row.")
        if request.pack:
            tables = _packed(tables, request, lost)
        suffix = output.suffix_for(list(tables.values()))
        files = {split + suffix: table for split, table in tables.items()}
        output.write_splits(out, files, SPLITS, request.reading.sample_rate, "." if request.pack else None)
        sound_filter.store_fingerprints({split: storage.join(out, split + suffix) for split in tables})
    # A score on what is left of a held-out split would pass for one on all of it.
    if grave := [split for split in +lost if split != "train" or are_too_many(lost[split], listed[split])]:
        lacking = " and ".join(f"{lost[split]:,} of the {listed[split]:,} {split} clips" for split in grave)
        raise RunFailed(
            f"The manifests are written, but lack {lacking}, for the causes above. Mend those and run the command "
            "again with --force, or go on without them."
        )


def _without_copies(
    tables: dict[str, ClipTable],
    held_out: list[ClipTable],
    sound_filter: SoundFilter,
    corpora: list[Corpus],
    request: Request,
) -> dict[str, ClipTable]:
    """Exclude copies of held-out clips. If that empties a split, the validation clips that we chose are revised."""
    filtered = dict(tables)
    sound_filter.exclude_copies(filtered, held_out)
    is_chosen = "valid" in tables and not any("valid" in corpus.tables for corpus in corpora)
    if not is_chosen or len(filtered.keys() & {"train", "valid"}) != 1:
        return filtered
    if "valid" in filtered:
        say("That leaves no clip to train on, so none is set aside for validation after all.")
        filtered["train"] = joined([tables["train"], filtered.pop("valid")])
    else:
        whole, is_annotated = filtered["train"], any(corpus.is_annotated for corpus in corpora)
        parts = _with_validation([whole], whole.source, is_annotated, request)
        filtered |= {split: table for split, table in parts.items() if len(table)}
    sound_filter.exclude_copies(filtered, held_out)
    return {split: filtered[split] for split in SPLITS if split in filtered}


def _check_request(sources: list[Source], earlier: list[str], request: Request) -> None:
    out = request.out
    for found in (source.found for source in sources):
        if not request.pack:
            refuse_parquet(found.source, found.manifests.values())
        for manifest in found.manifests.values():
            if any(storage.is_same_place(manifest.path, path) for path in earlier):
                raise W2vError(f"{manifest.path} is a source, and would be written over. Choose another --out.")
    if not request.force:
        shards = [storage.join(out, name) for split in SPLITS for name in shards_of(split, out)] if request.pack else []
        output.refuse_to_write_over(out, [*earlier, *shards])


def _refuse_to_lose_a_test_split(corpora: list[Corpus], earlier: list[str], out: str) -> None:
    """Refuses to replace a test manifest in a source's own folder, if nothing else holds those clips out."""
    is_in_place = any(storage.is_same_place(corpus.name, out) for corpus in corpora)
    if is_in_place and not any("test" in corpus.tables for corpus in corpora):
        for path in (path for path in earlier if posixpath.basename(path) in ("test.tsv", "test.jsonl")):
            raise W2vError(f"{path} is a source, and would be written over. Choose another --out.")


def _with_validation(tables: list[ClipTable], name: str, is_annotated: bool, request: Request) -> dict[str, ClipTable]:
    if not any(map(len, tables)):
        return {}
    whole = tables[0] if len(tables) == 1 else joined(tables)
    if request.valid_by == "recording":
        return validation.by_recording(whole, name, request.valid_fraction, is_annotated)
    return validation.within_recordings(whole, request.valid_by, request.valid_fraction, request.reading.sample_rate)


def _usable_clips(corpus: Corpus, split: str, number: int, request: Request, lost: Counter[str]) -> ClipTable:
    table, rate = corpus.tables[split], request.reading.sample_rate
    role = f", its own {split} split" if corpus.is_divided else f", as the {split} split" * (split != "train")
    origins = first_few([*filter(None, table.origins.values)] or [table.source])
    say(f"Source    {table.source if corpus.is_annotated else origins} ({corpus.kind}{role})", *table.notes)
    if corpus.is_annotated and split == "train" and not request.reading.tiers:
        say("To pretrain on all of the audio, annotated or not, list its folder with --vad or with --text-suffix ''.")
    if split != "train":
        require_references(table)
    table, scan = with_true_lengths(table, rate, request.retry, request.pack)
    if scan.stale:
        say(f"Corrected {len(scan.stale):,} lengths from the files. The first: {next(scan.wrong_counts(table))}.")
    report(table, scan, rate, request.pack)
    lost[split] += len(scan.left_out) + len(lost_lines(table, is_scored=split != "train"))
    table = table.only(np.flatnonzero(table.lengths != LEFT_OUT))
    if not request.vad:
        return table
    is_long = table.has_text & (table.lengths > LONGEST_CLIP_SECONDS * rate) & (table.offsets == WHOLE)
    if is_long.any() and corpus.kind == AUDIO and split == "train" and not request.reading.text_suffix:
        say(f"{is_long.sum():,} recordings of over {LONGEST_CLIP_SECONDS} s are cut, without the text beside them.")
        table = table.with_texts(None if is_long[clip] else table.text(clip) for clip in range(len(table)))
    speech = speech_in(table, request.stage(f"speech-{number}-{split}", "Finding speech"))
    lost[split] += len(speech.skipped)
    found, transcribed = speech.lengths.sum(), np.count_nonzero(table.has_text)
    kept = f"{len(speech):,} segments, {found / rate / 3600:,.2f} hours, {found / table.lengths.sum():.0%} of the audio"
    whole = f"; {transcribed:,} with a transcript were kept whole" if transcribed else ""
    say(*speech.skipped, *speech.notes, f"Speech    {kept}{whole}")
    return speech


def _packed(tables: dict[str, ClipTable], request: Request, lost: Counter[str]) -> dict[str, ClipTable]:
    out, packed = request.out, {}
    shards = {name for split in SPLITS for name in shards_of(split, out)}
    for source in {table.file(clip) for table in tables.values() for clip in range(len(table)) if shards}:
        if posixpath.basename(source) in shards and storage.is_same_place(posixpath.dirname(source), out):
            raise W2vError(f"{source} holds clips of a source, and would be written over. Choose another --out.")
    storage.write_bytes(storage.join(out, f"{UNFINISHED}/begun"), b"")
    for earlier in output.earlier_files(out, SPLITS):  # None may point into shards that are being replaced.
        move_to_backup(earlier)
    for split in SPLITS:
        if split not in tables:
            for stale in shards_of(split, out):
                move_to_backup(storage.join(out, stale))
            continue
        table = pack(tables[split], split, out, request.stage(f"shards-{split}", f"Packing {split}"))
        say(*table.skipped)
        lost[split] += len(table.skipped)
        if len(table):
            packed[split] = table
        elif split == "train":
            raise W2vError("None of the training clips could be decoded.")
    return packed
