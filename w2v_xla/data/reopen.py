"""Opens the corpus of a run that has begun: in the run's own order, with each change to the files named."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace

import numpy as np

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.data import audio, upgrade
from w2v_xla.data.clip_list import clip_list_name, read_clip_list
from w2v_xla.data.decoders.base import BadAudio, MissingAudio, PartialHeader
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.mixture import Mixture, labels_by_table, stored_labels
from w2v_xla.data.outages import raise_if_outage
from w2v_xla.data.scan import RetryPolicy, Scan, none_can_be_read, scan_files, spread_of
from w2v_xla.data.sources import BAD_FILES_ALWAYS_ALLOWED, report_faults, training_sources
from w2v_xla.data.table import LEFT_OUT, UNKNOWN_LENGTH, WHOLE, Clip, ClipTable, TableBuilder
from w2v_xla.errors import RunFailed, W2vError, first_few
from w2v_xla.retry import with_retries

log = logging.getLogger(__name__)


class OtherCorpus(Exception):
    """The corpus is not the one that the run began on. The message gives the first differences."""


@dataclass
class Earlier:
    """Holds what a run has stored of its corpus."""

    run_dir: str
    fingerprint: str
    hours: float | None
    bad_files: list[str]  # that failed in training
    unreadable: list[str] | None  # at its last start; None from the first release
    release: int  # that began it, whose rules for manifests it keeps
    place: int = 0  # in data.train

    @property
    def known_bad(self) -> set[str]:
        return {*self.bad_files, *(self.unreadable or ())}


def reopen_mixture(config: Config, earlier: Earlier) -> Mixture:
    sources, fingerprints = training_sources(config.data), earlier.fingerprint.split("+")
    if len(sources) != len(fingerprints):
        raise OtherCorpus(f"it had {len(fingerprints)} entries and has {len(sources)}")
    bad, unreadable = (labels_by_table(each or (), len(sources)) for each in (earlier.bad_files, earlier.unreadable))
    tables = []
    for place, source in enumerate(sources):
        own = replace(earlier, fingerprint=fingerprints[place], bad_files=bad[place], place=place)
        own.unreadable = None if earlier.unreadable is None else unreadable[place]
        try:
            tables.append(_reopen(source, config, own))
        except OtherCorpus as difference:
            raise OtherCorpus(f"in {source}, {difference}") if len(sources) > 1 else difference from None
    return Mixture(tables, sources)


def _as_begun(source: str, config: Config, earlier: Earlier) -> tuple[ClipTable, ClipTable, list[str]]:
    """Returns the source's clips today, the run's clips at their place today, and notes on what else is there."""

    def matched(listed: ClipTable) -> tuple[ClipTable, ClipTable, list[str]]:
        if listed.fingerprint() == earlier.fingerprint:
            return listed, listed, []
        begun = read_clip_list(storage.join(earlier.run_dir, clip_list_name(earlier.place)), earlier.fingerprint)
        begun = begun or upgrade.recover_release_1(listed, earlier.fingerprint, earlier.hours, config)
        if begun is None:
            name = clip_list_name(earlier.place)
            raise OtherCorpus(f"in names, lengths or order; without its {name}, the run cannot say where")
        corpus, notes = _in_order_of(begun, listed, earlier, config)
        if _languages(begun) != _languages(corpus):
            notes.append(f"{source}: the clips' languages have changed. The run goes on with those that it began with.")
        return listed, replace(corpus, languages=begun.languages), notes

    try:
        list_source = upgrade.list_as_release_2 if earlier.release == 2 else list_clips
        reading = upgrade.use_release_3_rules(Reading.of(config)) if earlier.release == 3 else Reading.of(config)
        return matched(list_source(source, "train", reading))
    except RunFailed:
        raise
    except (OtherCorpus, W2vError):
        with contextlib.suppress(OtherCorpus, W2vError):
            listed, corpus, notes = matched(upgrade.list_as_release_1(source, config.data.sample_rate))
            note = f"The run began on {listed.source} as a plain folder or manifest, and goes on so."
            return listed, corpus, [note, *notes]
        raise


def _languages(table: ClipTable) -> list[str | None]:
    return np.array(table.languages.values)[table.languages.ids].tolist() if table.has_languages else []


def _reopen(source: str, config: Config, earlier: Earlier) -> ClipTable:
    listed, corpus, added = _as_begun(source, config, earlier)
    now, scan = with_retries(lambda: _rescan(corpus, listed, earlier, config), config.train.storage_timeout_seconds)
    notes = [*_length_changes(corpus, now, scan, config), *added]
    for clip, cause in list(scan.left_out.items()):
        if isinstance(cause, PartialHeader) and _is_header_corrected(corpus, clip, now, config):
            notes.append(f"{corpus.describe(clip)}: {cause}. The run goes on with the part that it began with.")
            del scan.left_out[clip]
    if not len(scan.opened) and len(scan.left_out) > BAD_FILES_ALWAYS_ALLOWED:
        raise none_can_be_read(corpus, scan)
    report_faults(corpus, scan, config.data)
    for note in notes:
        log.warning(note)
    return replace(corpus, seen=scan.opened, unreadable=frozenset(scan.left_out), resized=frozenset(scan.stale))


def still_bad(mixture: Mixture, stored: list[str], config: Config) -> list[str]:
    """Returns those of the clips that failed in training which fail now too."""
    whole = functools.partial(audio.inspect, whole=True)
    rate, retry = config.data.sample_rate, replace(RetryPolicy.of(config), skip_missing=True)
    bad = []
    for corpus, labels in zip(mixture.tables, labels_by_table(stored, len(mixture.tables))):
        bad.append(set(map(corpus.label, scan_files(corpus, corpus.find(labels), rate, retry, whole).left_out)))
        if mended := sorted(set(labels) - bad[-1]):
            log.info(f"These files failed earlier in the run, and can be read now: {first_few(mended, 10)}.")
    return stored_labels(bad)


def _in_order_of(begun: ClipTable, listed: ClipTable, earlier: Earlier, config: Config) -> tuple[ClipTable, list[str]]:
    """Returns the clips of `begun` at the place of `listed`, and notes on what else that holds."""
    if begun.names == listed.names and np.array_equal(begun.offsets, listed.offsets):
        return replace(listed, lengths=begun.lengths), []
    before, now = ([table.label(clip) for clip in range(len(table))] for table in (begun, listed))
    places, known = {label: clip for clip, label in enumerate(now)}, set(before)
    # Deleting a file that the run has named as bad, or adding one that it could not use, changes nothing.
    expendable = earlier.known_bad
    absent = (clip for clip, label in enumerate(before) if label not in places)
    gone = [before[clip] for clip in absent if begun.lengths[clip] and before[clip] not in expendable]
    new = [clip for clip, name in enumerate(now) if name not in known]
    tried = spread_of(np.array(new, int))
    unusable = scan_files(listed, tried, config.data.sample_rate, RetryPolicy.of(config)).left_out
    is_loose = listed.is_folder and listed.byte_range(0) is None
    ignored = {clip for clip in new if is_loose and upgrade.was_ignored(now[clip])}
    extra = [now[clip] for clip in new if clip not in unusable and clip not in ignored]
    differences = [f"{first_few(names)} {verb}" for names, verb in ((gone, "missing"), (extra, "new")) if names]
    shared = [[name for name in before if name in places], [name for name in now if name in known]]
    if not differences and shared[0] != shared[1]:
        pairs = zip([*shared[0], "the end"], [*shared[1], "the end"])
        differences = [next(f"{is_now} stands where {was} stood" for was, is_now in pairs if was != is_now)]
    if differences:
        raise OtherCorpus("; ".join(differences))
    builder = TableBuilder(listed.source, listed.root)
    for clip, label in enumerate(before):
        row = listed[places[label]] if label in places else Clip(begun.name(clip), offset=int(begun.offsets[clip]))
        builder.add(*row._replace(length=int(begun.lengths[clip])))
    notes = [f"Left out {listed.describe(clip)}: {unusable.get(clip, 'the run began without it')}." for clip in new]
    builder.take_remarks(listed)
    table = replace(builder.build(), has_validation=listed.has_validation, held_out=listed.held_out)
    return replace(table, is_legacy=listed.is_legacy), notes


def _rescan(corpus: ClipTable, listed: ClipTable, earlier: Earlier, config: Config) -> tuple[ClipTable, Scan]:
    """Returns the corpus with today's lengths for the files that a new run would open, and their scan."""
    now, clips = corpus, np.arange(len(corpus))
    known, retry = earlier.known_bad, RetryPolicy.of(config)
    if measured := (listed.lengths == UNKNOWN_LENGTH).all():
        now = corpus.with_lengths(clips, UNKNOWN_LENGTH)
    else:
        clips = np.union1d(spread_of(clips), np.flatnonzero(corpus.lengths == LEFT_OUT))
        clips = np.union1d(clips, corpus.find(earlier.unreadable or ()))
    # The run knows which files were missing before, so it can judge the others better than a scan does.
    scan = scan_files(now, clips, config.data.sample_rate, replace(retry, skip_missing=True))
    now = scan.applied_to(now)
    if measured:  # Then the run's lengths are exact, and so is the comparison.
        changed = np.flatnonzero((now.lengths != corpus.lengths) & (now.lengths != LEFT_OUT))
        scan.stale = dict(zip(changed.tolist(), corpus.lengths[changed].tolist()))
    if retry.skip_missing:
        return now, scan
    # The first release did not say which files it had missed, so there only those that open now count as expected.
    remembers = earlier.unreadable is not None
    expected = np.array([clip for clip in clips.tolist() if corpus.label(clip) not in known], int)
    for clip, cause in scan.left_out.items():
        if isinstance(cause, MissingAudio) and corpus.label(clip) not in known and corpus.lengths[clip]:
            raise_if_outage(corpus, clip, cause, expected if remembers else None if cause.refused else scan.opened)
            with contextlib.suppress(BadAudio):
                audio.inspect(corpus.path(clip), config.data.sample_rate)
                return _rescan(corpus, listed, earlier, config)  # The storage has come back meanwhile.
    return now, scan


def _length_changes(corpus: ClipTable, now: ClipTable, scan: Scan, config: Config) -> list[str]:
    """Returns notes on a few files of another length, which were damaged or mended. Many raise OtherCorpus."""
    notes, changed = [], []
    for clip, length in scan.stale.items():
        change = f"{corpus.describe(clip)} has {now.lengths[clip]:,} samples and had {length:,}"
        if length == LEFT_OUT:
            notes.append(
                f"{corpus.describe(clip)} can be read now. It was left out when the run began and stays out, so that "
                "the order of the clips does not change. A new run will use it."
            )
        elif _is_header_corrected(corpus, clip, now, config):
            crops = "are no longer empty" if now.lengths[clip] < length else "stay in that part until a new run"
            notes.append(f"Corrected: {change} by its header. It keeps its place in the run, and its crops {crops}.")
        else:
            changed.append(change)
    if len(changed) > max(1, config.data.max_bad_fraction * len(scan.opened)):
        raise OtherCorpus(first_few(changed))
    return notes + [f"{change}. It keeps its place in the run." for change in changed]


def _is_header_corrected(corpus: ClipTable, clip: int, now: ClipTable, config: Config) -> bool:
    """Says whether the file is as it was, and the run has its length from an earlier release's misreading."""
    lengths = (corpus.lengths.item(clip), now.lengths.item(clip))
    was_misread = functools.partial(upgrade.was_misread, corpus.path(clip), *lengths, config.data.sample_rate)
    return corpus.offsets.item(clip) == WHOLE and with_retries(was_misread, config.train.storage_timeout_seconds)
