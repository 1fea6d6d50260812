"""Keeps held-out sound out of a run, without decoding a large corpus at its start."""

import logging
import posixpath
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.config.data import SYNTHETIC, as_sources
from w2v_xla.data.held_out.discovery import read_held_out_tables, read_neighbouring_splits
from w2v_xla.data.held_out.fingerprints import estimate_lengths, find_stored_path, fingerprint_table, read_header
from w2v_xla.data.held_out.hashes import QUERY_HOP
from w2v_xla.data.held_out.registry import FingerprintCache, HeldOutClip, HeldOutRegistry
from w2v_xla.data.held_out.run_record import RunRecord, TrainingAudio, is_allowed_path, read_run_record
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.manifests.split_layout import get_layout_split, list_spellings
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError, shell

log = logging.getLogger(__name__)

# A run decodes at most this much training audio at its start. It checks the crops of other corpora as it reads them.
MAX_DECODED_HOURS = 10


def require_training_sources(sources: Sequence[str]) -> None:
    """Raise if one of `sources`, the entries of data.train, is a corpus's test split."""
    for source in sources:
        if source != SYNTHETIC and get_layout_split(source) == "test":
            raise W2vError(
                f"data.train has {source}, which is the test split of its corpus. Remove it, or to train on it all the "
                f"same, give the output of: w2v-manifest --train {shell(source)} --out DIR"
            )


def collect_held_out_tables(train: Mixture, valid: Mixture | None, config: Config) -> list[ClipTable]:
    """Return the validation clips, and all that the corpora of data.train and data.valid hold out."""
    reading, tables = Reading.of(config), [table for each in train.tables for table in each.held_out]
    tables += read_neighbouring_splits(train.sources, reading, train.sources)
    if valid:
        tables += valid.tables
        for source, table in zip(valid.sources, valid.tables):
            if source not in train.sources and table.split != "all":  # It is a corpus with splits.
                tables += read_held_out_tables([source], reading)
        tables += read_neighbouring_splits([x for x in valid.sources if x not in train.sources], reading, train.sources)
    return tables


def build_run_record(
    train: Mixture, tables: list[ClipTable], config: Config, parent: RunRecord | None = None
) -> RunRecord:
    """Return a new run's record. It inherits the test clips and the training audio of the run that it starts from."""
    tests = [each for each in parent.registry.fingerprinted_clips if each.clip.split == "test"] if parent else []
    registry = _build_registry(tables, tests, config)
    entries = _describe_training_audio(train.sources, train.tables, config, storage.absolute(config.run_dir))
    for audio in entries:
        audio.absent_digests = registry.digests.tolist()
    inherited = [*parent.training_audio, *parent.inherited_audio] if parent else []
    return RunRecord(registry, entries, inherited, _get_table_fingerprints(tables))


def _build_registry(tables: list[ClipTable], stored_clips: Sequence[HeldOutClip], config: Config) -> HeldOutRegistry:
    sample_rate = config.data.sample_rate
    return HeldOutRegistry(sample_rate, tables, stored_clips, FingerprintCache(sample_rate, RetryPolicy.of(config)))


def _get_table_fingerprints(tables: Sequence[ClipTable]) -> list[str]:
    return sorted({table.fingerprint() for table in tables})


def _describe_training_audio(
    sources: Sequence[str], tables: Sequence[ClipTable], config: Config, run_dir: str
) -> list[TrainingAudio]:
    """Find or compute the fingerprints of each table. The smallest tables get the hours that may be decoded."""
    sample_rate, hours_left = config.data.sample_rate, float(MAX_DECODED_HOURS)
    entries = [
        TrainingAudio(run_dir, source, float(estimate_lengths(table, sample_rate).sum() / sample_rate / 3600))
        for source, table in zip(sources, tables)
    ]
    for entry, table in sorted(zip(entries, tables), key=lambda pair: pair[0].hours):
        entry.path = find_stored_path(table, sample_rate, QUERY_HOP)
        if not entry.path and entry.hours <= hours_left:
            entry.blocks = list(fingerprint_table(table, sample_rate, QUERY_HOP, RetryPolicy.of(config)))
            hours_left -= entry.hours
    return entries


def find_held_out_clips(train: Mixture, record: RunRecord) -> list[int]:
    """Return the clips in use of `train` that share sound with a clip of the registry, as far as that can be known."""
    registry, clips = record.registry, list[int]()
    for table, audio, start in zip(train.tables, record.training_audio, train.starts) if registry else ():
        rows = registry.find_by_path(table, compares_bytes=audio.blocks is not None)
        was_checked = audio.path and audio.has_fingerprints and np.isin(registry.digests, read_header(audio.path)).all()
        if audio.has_fingerprints and not was_checked:
            rows = np.union1d(rows, registry.find_by_sound(replace(audio, unused_rows=[]).read_blocks()))
        clips += [clip for clip in (start + rows).tolist() if train.lengths[clip]]
    return clips


def note_unused_rows(train: Mixture, config: Config) -> None:
    """Add the rows that `train` does not use to its record, so that no score counts them as trained on."""
    for audio, start, stop in zip(train.record.training_audio if train.record else (), train.starts, train.starts[1:]):
        if audio.has_fingerprints:
            audio.unused_rows = np.flatnonzero(train.lengths[start:stop] < max(1, config.shortest_clip)).tolist()


def restore_run_record(train: Mixture, valid: Mixture | None, config: Config) -> RunRecord:
    """Return the record for a resumed run: the stored one, with any clips that have been held out since."""
    tables = collect_held_out_tables(train, valid, config)
    stored = read_run_record(storage.absolute(config.run_dir), config.data.sample_rate)
    if stored is None:
        return build_run_record(train, tables, config)
    if (fingerprints := _get_table_fingerprints(tables)) == stored.table_fingerprints:
        return stored
    registry = _build_registry(tables, stored.registry.stored_clips, config)
    return replace(stored, registry=registry, table_fingerprints=fingerprints, is_stored=False)


def load_model_record(checkpoint: str | None, config: Config, needs_training_audio: bool = True) -> RunRecord:
    """Return the record of the run that the directory `checkpoint` is in, which has `config`.

    A model that is not a run of ours has an empty one. For a run without one, it is made from the run's corpora.
    """
    sample_rate = config.data.sample_rate
    if checkpoint is None:
        return RunRecord(HeldOutRegistry(sample_rate), [])
    run_dir = posixpath.dirname(posixpath.dirname(list_spellings(checkpoint)[-1]))
    if record := read_run_record(run_dir, sample_rate):
        return record
    # The run's relative paths began where its own did.
    working_directory = run_dir.removesuffix(posixpath.normpath(config.run_dir)) if not storage.is_url(run_dir) else ""
    reading, training, held_out, lost = Reading.of(config), dict[str, ClipTable](), list[ClipTable](), []
    training_sources = as_sources(config.data.train or [])
    for source in (*training_sources, *as_sources(config.data.valid or [])):
        if source == SYNTHETIC or not is_allowed_path(source):
            continue
        path = storage.join(working_directory, source) if working_directory.endswith("/") else source
        try:
            table = list_clips(path, "train" if source in training_sources else None, reading)
            if source in training_sources:
                training[source] = table
                held_out += [*table.held_out, *read_neighbouring_splits([path], reading, [path])]
            else:
                held_out += [table, *read_held_out_tables([path], reading)]
        except (W2vError, OSError) as error:
            log.warning(
                f"{checkpoint} does not record what its corpus {source} holds out, which cannot be read: {error}"
            )
            lost += [TrainingAudio(run_dir, source, 0)] * (source in training_sources)
    registry = HeldOutRegistry(sample_rate, held_out)
    if not needs_training_audio:
        return RunRecord(registry, [])
    entries = _describe_training_audio(list(training), list(training.values()), config, run_dir)
    for audio, table in zip(entries, training.values()):
        audio.unused_rows = registry.find_by_path(table).tolist()
    return RunRecord(registry, [*entries, *lost])


def open_registry(
    sources: Sequence[str], reading: Reading, checkpoint: str | None, config: Config, tables: Sequence[ClipTable]
) -> HeldOutRegistry:
    """Return a registry of `tables`, of what `sources` hold out, and of what the run of `checkpoint` held out."""
    stored = load_model_record(checkpoint, config, needs_training_audio=False).registry
    tables = [*tables, *read_held_out_tables(sources, reading), *stored.tables]
    return _build_registry(tables, stored.stored_clips, config)
