"""Turns data.train and data.valid into mixtures whose lengths can be trusted."""

import logging
import unicodedata
from collections import defaultdict
from dataclasses import replace

import numpy as np

from w2v_xla.config import Config, DataConfig
from w2v_xla.config.data import as_sources
from w2v_xla.data import upgrade
from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.decoders.select import MEDIA_SUFFIXES
from w2v_xla.data.held_out.run_record import RunRecord
from w2v_xla.data.held_out.runs import (
    build_run_record,
    collect_held_out_tables,
    find_held_out_clips,
    require_training_sources,
)
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.folder import passed_over_lines
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.scan import DEFAULT_RETRY, WHY_COUNTS_DIFFER, RetryPolicy, Scan, settle_lengths
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError, first_few

log = logging.getLogger(__name__)

# A small corpus may lose this many files whatever data.max_bad_fraction says, as long as most of it is left.
BAD_FILES_ALWAYS_ALLOWED = 10
_SLOW_TO_SEEK_SECONDS = 600


def open_data(config: Config, parent: RunRecord | None = None) -> tuple[Mixture, Mixture | None]:
    """Opens a new run's training and validation clips. Whatever is held out is taken out of the first.

    `parent` is the record of the run that this one starts from.
    """
    require_training_sources(training_sources(config.data))
    train = open_training(config)
    valid = open_validation(train, config)
    train.record = build_run_record(train, collect_held_out_tables(train, valid, config), config, parent)
    if shared := find_held_out_clips(train, train.record):
        first, train = train.describe(shared[0]), train.without(shared)
        for place, source in enumerate(train.sources):
            if not train.lengths[train.starts[place] : train.starts[place + 1]].any():
                inherited = f" The test clips of {config.init_from} count too." * bool(parent and parent.registry)
                raise W2vError(
                    f"Every clip of {source} is also a validation or test clip, or a copy of one, so none may be "
                    'trained on. Give data.valid other clips, or "" for none. w2v-manifest can set some aside.'
                    + inherited
                )
        log.warning(f"{len(shared):,} training clips are also held out, and are not trained on. The first is {first}.")
    return train, valid


def open_training(config: Config) -> Mixture:
    return open_mixture(training_sources(config.data), "train", config)


def training_sources(config: DataConfig) -> list[str]:
    if not config.train:
        raise W2vError(
            "No training data. Add data.train=PATH (a folder of audio, or a manifest such as a .tsv) to the "
            "command or the config file, or set W2V_DATA."
        )
    return as_sources(config.train)


def open_validation(train: Mixture, config: Config, as_release_2: bool = False) -> Mixture | None:
    if config.data.valid is not None:
        sources, split = as_sources(config.data.valid), None
    else:
        sources, split = [source for source, own in zip(train.sources, train.tables) if own.has_validation], "valid"
    return open_mixture(sources, split, config, as_release_2, train.tables[0].is_legacy) if sources else None


def open_mixture(
    sources: list[str], split: str | None, config: Config, as_release_2: bool = False, is_legacy: bool = False
) -> Mixture:
    reading = upgrade.use_release_3_rules(Reading.of(config)) if is_legacy else Reading.of(config)
    how = (config.data, RetryPolicy.of(config), reading, as_release_2)
    return Mixture([open_corpus(source, split, *how) for source in sources], sources)


def open_corpus(
    source: str,
    split: str | None,
    config: DataConfig,
    retry: RetryPolicy = DEFAULT_RETRY,
    reading: Reading | None = None,
    as_release_2: bool = False,
) -> ClipTable:
    reading = reading or Reading(config.sample_rate, transcripts=False)
    table = (upgrade.list_as_release_2 if as_release_2 else list_clips)(source, split, reading)
    for note in table.notes:
        log.warning(note)
    table, scan = settle_lengths(table, config.sample_rate, retry)
    corpus = replace(table, seen=scan.opened, unreadable=frozenset(scan.left_out))
    if scan.stale:
        first = next(scan.wrong_counts(corpus)) + WHY_COUNTS_DIFFER
        log.warning(f"{first}. Corrected {len(scan.stale):,} counts from the files.")
    report_faults(corpus, scan, config, is_new=not as_release_2)
    return corpus


def report_faults(corpus: ClipTable, scan: Scan, config: DataConfig, is_new: bool = False) -> None:
    """Names what is wrong, and refuses a corpus with too much of it."""
    for line in left_out_lines(corpus, scan) + remarks(corpus, scan, config.sample_rate):
        log.warning(line)
    check_bad_files(len(scan.left_out), corpus, config, is_new)
    if repeated := corpus.repeated_rows():
        log.warning(f"{corpus.source}: {repeated:,} of its {len(corpus):,} rows repeat an earlier row.")


def left_out_lines(corpus: ClipTable, scan: Scan) -> list[str]:
    """Returns a sentence on each file that is left out. A recording is named once for all its segments."""
    alike = defaultdict(list)
    for clip, cause in sorted(scan.left_out.items()):
        alike[corpus.path(clip), str(cause)].append(clip)
    lines = [
        f"Left out {corpus.describe(first)}{f' and {len(more):,} more of its rows' if more else ''}: {cause}."
        for (_, cause), (first, *more) in alike.items()
    ]
    return [*corpus.skipped, *lines, *passed_over_lines(corpus)]


def remarks(corpus: ClipTable, scan: Scan, sample_rate: int, is_read_in_place: bool = True) -> list[str]:
    """Returns sentences on files that are used, but that their owner should know about."""
    lines = []
    if scan.cancelling:
        names = first_few(list(dict.fromkeys(map(corpus.path, scan.cancelling))))
        lines.append(f"{names}: the channels are in opposite phase and would cancel, so one of them is used.")
    spellings = defaultdict(list)
    for language in filter(None, corpus.language_groups()[0]):
        spellings["".join(filter(str.isalnum, unicodedata.normalize("NFKC", language).casefold()))].append(language)
    lines += (
        f"{corpus.source}: the languages {first_few(list(map(repr, alike)))} are separate corpora, each with a share "
        "of its own. If they are one, spell them alike."
        for alike in spellings.values()
        if len(alike) > 1
    )
    limit, opened = _SLOW_TO_SEEK_SECONDS * sample_rate, scan.opened
    far = np.union1d(np.flatnonzero(corpus.lengths > limit), opened[corpus.offsets[opened] > limit])
    long = dict.fromkeys(split_channel(corpus.path(clip))[0] for clip in far.tolist())
    if slow := [path for path in long if is_read_in_place and path.lower().endswith((".mp3", *MEDIA_SUFFIXES))]:
        lines.append(
            f"{first_few(slow)}: in this format, reaching a crop can take a pass over the whole file, which is slow "
            f"for one of more than {_SLOW_TO_SEEK_SECONDS // 60} minutes. Convert such files to FLAC, as "
            "w2v-manifest --pack does."
        )
    return lines


def are_too_many(bad: int, rows: int, max_fraction: float = DataConfig.max_bad_fraction, is_new: bool = True) -> bool:
    """Says whether so many bad files stop a run. Only a new run needs half of a small corpus to be readable."""
    allowed = min(BAD_FILES_ALWAYS_ALLOWED, rows / 2) if is_new else BAD_FILES_ALWAYS_ALLOWED
    return bad >= rows or bad > max(allowed, max_fraction * rows)


def check_bad_files(bad: int, corpus: ClipTable, config: DataConfig, is_new: bool = False) -> None:
    bad, rows = bad + len(corpus.skipped), len(corpus) + len(corpus.skipped)
    unit = "segments" if corpus.has_segments else "files"
    if are_too_many(bad, rows, config.max_bad_fraction, is_new):
        raise W2vError(
            f"{corpus.source}: {bad:,} of its {rows:,} {unit} cannot be read, over the limit of "
            f"{config.max_bad_fraction:.0%} (data.max_bad_fraction). w2v-manifest lists each with its cause."
        )
