"""Opens the files of a table in parallel, and says what they hold."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from w2v_xla import storage
from w2v_xla.config import Config, TrainConfig
from w2v_xla.data import audio
from w2v_xla.data.cores import usable_cores
from w2v_xla.data.decoders.base import BadAudio, MissingAudio
from w2v_xla.data.outages import raise_if_outage
from w2v_xla.data.table import LEFT_OUT, UNKNOWN_LENGTH, WHOLE, ClipTable, evenly_spread
from w2v_xla.errors import W2vError, shell
from w2v_xla.retry import never, with_retries

SPOT_CHECKS = 256
# Opening more files than this at every start would make each resume slow.
MAX_ROWS_TO_CORRECT = 200_000
WHY_COUNTS_DIFFER = " at the training rate: the count is in other units or a header's guess, or the file changed"
_FILES_AT_ONCE = 4_096

Inspector = Callable[[str, int], audio.AudioInfo]


@dataclass(frozen=True)
class RetryPolicy:
    seconds: float = TrainConfig.storage_timeout_seconds
    skip_missing: bool = False

    @classmethod
    def of(cls, config: Config) -> "RetryPolicy":
        return cls(config.train.storage_timeout_seconds, config.data.skip_missing)

    def read[Result](
        self, table: ClipTable, clip: int, action: Callable[[], Result], give_up: Callable[[], bool] = never
    ) -> Result | BadAudio:
        """Returns `action()`, which opens the clip, or else what is wrong with its file. An outage is waited for."""

        def attempt() -> Result:
            try:
                return action()
            except MissingAudio as missing:
                if self.skip_missing:
                    raise
                raise_if_outage(table, clip, missing)
            return action()  # The storage is there now, but may not have been a moment ago.

        try:
            return with_retries(attempt, self.seconds, give_up)
        except BadAudio as cause:
            cause.__context__ = None  # Its frames hold buffers, and there may be very many of these.
            return cause.with_traceback(None)


DEFAULT_RETRY = RetryPolicy()


@dataclass
class Scan:
    clips: np.ndarray  # that were tried
    lengths: np.ndarray  # of each, or LEFT_OUT. A listed count that is near enough stays.
    opened: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    rates: Counter[int] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    left_out: dict[int, BadAudio] = field(default_factory=dict)
    stale: dict[int, int] = field(default_factory=dict)  # clip -> the count that it was listed with
    cancelling: list[int] = field(default_factory=list)  # clips whose channels are in opposite phase
    entire: dict[int, int] = field(default_factory=dict)  # clip that is all of its recording -> that one's length

    def applied_to(self, table: ClipTable) -> ClipTable:
        return table.with_lengths(self.clips, self.lengths)

    def wrong_counts(self, corrected: ClipTable) -> Iterator[str]:
        for clip, count in self.stale.items():
            yield f"{corrected.describe(clip)} is listed with {count:,} samples but has {corrected.lengths[clip]:,}"


def scan_files(
    table: ClipTable,
    clips: np.ndarray,
    sample_rate: int,
    retry: RetryPolicy = DEFAULT_RETRY,
    inspect: Inspector = audio.inspect,
) -> Scan:
    scan, ended = Scan(clips, table.lengths[clips]), threading.Event()

    def look_at(clip: int) -> audio.AudioInfo | BadAudio:
        return retry.read(table, clip, lambda: inspect(table.path(clip), sample_rate), ended.is_set)

    progress = tqdm(total=len(clips), desc="Reading audio", unit=" clips", disable=None, leave=False, delay=1)
    pool = ThreadPoolExecutor(32 if storage.is_url(table.root) else min(32, 2 * usable_cores()))
    try:
        for start in range(0, len(clips), _FILES_AT_ONCE):
            places = defaultdict(list)  # A recording is opened once for all its segments.
            for place, key in enumerate(table.path_hashes[clips[start : start + _FILES_AT_ONCE]].tolist(), start):
                places[key].append(place)
            infos = pool.map(look_at, [int(clips[same[0]]) for same in places.values()])
            for same, info in zip(places.values(), infos):
                progress.update(len(same))
                for place in same:
                    _note(scan, table, place, info, sample_rate)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
        progress.close()
    scan.opened = np.setdiff1d(clips, list(scan.left_out))
    return scan


def _note(scan: Scan, table: ClipTable, place: int, info: audio.AudioInfo | BadAudio, sample_rate: int) -> None:
    clip, listed = int(scan.clips[place]), int(scan.lengths[place])
    if table.offsets[clip] != WHOLE and not isinstance(info, BadAudio):
        try:
            samples = audio.length_within(table, clip, info.samples, sample_rate)
        except BadAudio as cause:
            info = cause.with_traceback(None)
        else:
            if table.offsets[clip] == 0 and not audio.count_is_stale(samples, info.samples, sample_rate):
                scan.entire[clip] = info.samples
            info = info._replace(samples=samples)
    if isinstance(info, BadAudio):
        scan.left_out[clip], scan.lengths[place] = info, LEFT_OUT
        return
    scan.rates[info.rate] += 1
    scan.channels[info.channels] += 1
    if info.cancels:
        scan.cancelling.append(clip)
    if listed == UNKNOWN_LENGTH:
        scan.lengths[place] = info.samples
    elif audio.count_is_stale(listed, info.samples, sample_rate):
        scan.stale[clip], scan.lengths[place] = listed, info.samples
    elif listed != info.samples and table.offsets[clip] == WHOLE:
        scan.entire[clip] = info.samples


def spread_of(clips: np.ndarray) -> np.ndarray:
    return evenly_spread(clips, SPOT_CHECKS)


def settle_lengths(
    table: ClipTable, sample_rate: int, retry: RetryPolicy, inspect: Inspector = audio.inspect
) -> tuple[ClipTable, Scan]:
    """Measures the rows that have no count. Compares a spread of the others with their files, and all if one is wrong.

    An unreadable row keeps its count, so that it keeps its place when its file is mended.
    """
    counted, unknown = np.flatnonzero(table.lengths != UNKNOWN_LENGTH), np.flatnonzero(table.lengths == UNKNOWN_LENGTH)
    scan = scan_files(table, spread_of(counted), sample_rate, retry, inspect)
    if len(scan.left_out) == len(scan.clips) > 0:
        raise none_can_be_read(table, scan)
    if scan.stale:
        if len(np.unique(table.path_hashes) if table.has_segments else table) > MAX_ROWS_TO_CORRECT:
            first = next(scan.wrong_counts(scan.applied_to(table))) + WHY_COUNTS_DIFFER
            command = f"w2v-manifest --check {shell(table.source)} --out DIR"
            raise W2vError(f"{first}. Write a corrected manifest with: {command}")
        scan = scan_files(table, counted, sample_rate, retry, inspect)
    readable = scan.lengths != LEFT_OUT
    rest = scan_files(table, unknown, sample_rate, retry, inspect)
    scan.opened = np.union1d(scan.opened, rest.opened)
    scan.left_out |= rest.left_out
    scan.cancelling += rest.cancelling
    return rest.applied_to(table.with_lengths(scan.clips[readable], scan.lengths[readable])), scan


def none_can_be_read(corpus: ClipTable, scan: Scan) -> W2vError:
    clip, cause = next(iter(scan.left_out.items()))
    return W2vError(
        f"None of the {len(scan.left_out)} files tried can be read. The first is {corpus.describe(clip)}: {cause}."
        + (" Check the manifest's paths: in a .tsv, the root on the first line." * (not corpus.is_folder))
    )
