"""Computes the fingerprints of a table's clips, and reads and writes files of them."""

import contextlib
import hashlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from w2v_xla import storage
from w2v_xla.data import audio
from w2v_xla.data.cores import in_order, own_cores
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.held_out.hashes import INDEX_HOP, QUERY_HOP, compute_hashes
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.sequential import group_rows, map_clips
from w2v_xla.data.table import UNKNOWN_LENGTH, WHOLE, ClipTable
from w2v_xla.errors import W2vError
from w2v_xla.progress import Progress

DIRECTORY = ".fingerprints"
# A shorter table is decoded again each time, which takes seconds and notices a file that was replaced.
MIN_STORED_SECONDS = 3_600
_JOB_SECONDS, _READ_SECONDS, _ASSUMED_CLIP_SECONDS = 900, 60, 10
_WORKERS_FOR_URLS = 16


class Fingerprint(NamedTuple):
    digest: int  # of the decoded samples. It identifies an exact copy of a clip that is too short or steady to hash.
    hashes: np.ndarray


UNREADABLE = Fingerprint(0, np.zeros(0, np.uint32))


class FingerprintBlock(NamedTuple):
    """The fingerprints of consecutive clips."""

    digests: np.ndarray  # uint64 [clips]
    hash_counts: np.ndarray  # int64 [clips]
    hashes: np.ndarray  # uint32 [sum(hash_counts)]

    @classmethod
    def from_clips(cls, fingerprints: Sequence[Fingerprint]) -> "FingerprintBlock":
        digests = np.array([fingerprint.digest for fingerprint in fingerprints], np.uint64)
        hash_counts = np.array([len(fingerprint.hashes) for fingerprint in fingerprints], np.int64)
        return cls(digests, hash_counts, np.concatenate([each.hashes for each in (UNREADABLE, *fingerprints)]))

    def split_clips(self) -> list[Fingerprint]:
        return list(map(Fingerprint, self.digests.tolist(), np.split(self.hashes, self.hash_counts.cumsum())))

    def select_clips(self, mask: np.ndarray) -> "FingerprintBlock":
        return FingerprintBlock(self.digests[mask], self.hash_counts[mask], self.hashes[mask.repeat(self.hash_counts)])


def fingerprint_samples(blocks: Iterable[np.ndarray], sample_rate: int, hop: int) -> Fingerprint:
    """Return the fingerprint of the waveform that the float32 `blocks` make up."""
    digest = hashlib.sha256()

    def update_digest(block: np.ndarray) -> np.ndarray:
        digest.update((block := np.ascontiguousarray(block)).data)
        return block

    hashes = compute_hashes(map(update_digest, blocks), sample_rate, hop)
    return Fingerprint(int.from_bytes(digest.digest()[:8]), hashes)


def thin_out_hashes(fingerprint: Fingerprint) -> Fingerprint:
    """Return the fingerprint at QUERY_HOP for one at INDEX_HOP."""
    return fingerprint._replace(hashes=fingerprint.hashes[:: QUERY_HOP // INDEX_HOP])


def estimate_lengths(table: ClipTable, sample_rate: int) -> np.ndarray:
    return np.where(table.lengths == UNKNOWN_LENGTH, _ASSUMED_CLIP_SECONDS * sample_rate, table.lengths)


def fingerprint_table(table: ClipTable, sample_rate: int, hop: int, retry: RetryPolicy) -> Iterator[FingerprintBlock]:
    """Decode the rows of `table` on all cores, and yield their fingerprints in order, in constant memory."""
    lengths = estimate_lengths(table, sample_rate)
    jobs, read_size = group_rows(lengths, _JOB_SECONDS * sample_rate), _READ_SECONDS * sample_rate

    def fingerprint_row(recording: audio.Recording, row: int) -> Fingerprint:
        start, stop = table.offsets.item(row), recording.samples
        if start != WHOLE and table.lengths[row] > 0:
            stop = min(stop, start + table.lengths.item(row))
        blocks = (
            recording.read(first, min(read_size, stop - first)) for first in range(max(0, start), stop, read_size)
        )
        return fingerprint_samples(blocks, sample_rate, hop)

    def fingerprint_rows(rows: range) -> FingerprintBlock:
        # A run may be given a corpus without its test audio, which must not be waited for as an outage.
        results = map_clips(fingerprint_row, table, rows, sample_rate, replace(retry, skip_missing=True))
        return FingerprintBlock.from_clips([UNREADABLE if isinstance(x, BadAudio) else x for _, x in results])

    hours = lengths / (sample_rate * 3600)
    workers = max(own_cores(), _WORKERS_FOR_URLS) if jobs and storage.is_url(table.path(0)) else own_cores()
    with contextlib.closing(Progress("Fingerprinting", hours.sum())) as progress:
        for block, rows in zip(in_order(fingerprint_rows, jobs, max(1, min(workers, len(jobs)))), jobs):
            yield block
            progress.advance(hours[rows.start : rows.stop].sum())


def is_worth_storing(table: ClipTable, sample_rate: int) -> bool:
    return bool(table.lengths.sum() >= MIN_STORED_SECONDS * sample_rate)


def get_stored_path(table: ClipTable, hop: int) -> str:
    """Return the path for the fingerprints of `table`, beside its manifest. The name is a hash of its rows."""
    source = storage.absolute(table.source)
    directory = source if storage.is_folder(source) else posixpath.dirname(source)
    return storage.join(directory, f"{DIRECTORY}/{table.fingerprint()}-{hop}.npy")


def find_stored_path(table: ClipTable, sample_rate: int, hop: int) -> str | None:
    """Return the path of the fingerprints that w2v-manifest stored for exactly these rows, if there are any."""
    return (
        path if is_worth_storing(table, sample_rate) and storage.is_file(path := get_stored_path(table, hop)) else None
    )


def load_fingerprints(table: ClipTable, sample_rate: int, hop: int, retry: RetryPolicy) -> Iterator[FingerprintBlock]:
    """Yield the stored fingerprints of `table`, or else compute them."""
    path = find_stored_path(table, sample_rate, hop)
    return read_blocks(path) if path else fingerprint_table(table, sample_rate, hop, retry)


def write_arrays(file: IO[bytes], arrays: Iterable[np.ndarray]) -> None:
    for array in arrays:
        np.save(file, array, allow_pickle=False)


def write_blocks(file: IO[bytes], blocks: Iterable[FingerprintBlock], absent_digests: Iterable[int] = ()) -> None:
    """Write a header with the digests of clips that are known to share no sound with `blocks`, and then those."""
    write_arrays(file, itertools.chain([np.fromiter(absent_digests, np.uint64)], itertools.chain.from_iterable(blocks)))


def read_arrays(path: str) -> Iterator[np.ndarray]:
    with storage.open_binary(path) as file, storage.client_errors(path):
        size = storage.size(path)
        try:
            while file.tell() != size:
                yield np.load(file, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise W2vError(f"{path} is damaged ({error}). Restore it or delete it.") from None


def read_header(path: str) -> np.ndarray:
    return next(read_arrays(path))


def read_blocks(path: str) -> Iterator[FingerprintBlock]:
    return itertools.starmap(FingerprintBlock, itertools.batched(itertools.islice(read_arrays(path), 1, None), 3))
