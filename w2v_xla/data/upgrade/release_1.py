"""Lists a corpus as the first release did. Its runs hold only a hash of that, so a resume has to see it again.

That release believed every header and had libsndfile alone, so `inspect` gives lengths by its rules. The names come
from today's readers of folders and of .tsv files, which must therefore keep their order and spelling.
"""

import hashlib
import itertools
from dataclasses import replace

import numpy as np
import soundfile

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.data.audio import AudioInfo
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.decoders.sndfile import failing_clearly, open_sndfile
from w2v_xla.data.decoders.source import open_source
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.fairseq import read_manifest
from w2v_xla.data.manifests.folder import list_audio
from w2v_xla.data.scan import RetryPolicy, settle_lengths
from w2v_xla.data.table import LEFT_OUT, ClipTable, TableBuilder
from w2v_xla.errors import W2vError

_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist", ".aif", ".aiff", ".aifc", ".au"),
    *(".caf", ".w64", ".rf64", ".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr"),
)
_MAX_GUESSES = 20_000


def list_as_release_1(source: str, sample_rate: int) -> ClipTable:
    """Takes any file for a manifest of fairseq's, and any folder without a train.tsv for one of audio."""
    manifest = storage.join(source, "train.tsv") if storage.is_folder(source) else source
    if not storage.is_file(manifest) and manifest == source:
        raise W2vError(f"There is no {source}.")
    reading = Reading(sample_rate, transcripts=False)
    table = read_manifest(manifest) if storage.is_file(manifest) else list_audio(source, reading)
    return replace(table, is_legacy=True, has_validation=storage.is_file(storage.join(source, "valid.tsv")))


def was_ignored(name: str) -> bool:
    """Says whether the first release passed over a file of this name in a folder."""
    return not name.lower().endswith(_SUFFIXES)


def inspect(path: str, sample_rate: int) -> AudioInfo:
    with open_source(path) as source, open_sndfile(source, soundfile.SoundFile) as file, failing_clearly(source):
        sound = file.channels <= 64 and 1_000 <= file.samplerate <= 768_000 and 0 < file.frames <= 2**40
        if sound and file.subtype in ("FLOAT", "DOUBLE"):
            blocks = file.blocks(1 << 18, dtype="float32", always_2d=True)
            sound = all(np.isfinite(block.mean(1)).all() for block in blocks)
        elif sound and file.format not in ("MP3", "OGG"):
            file.seek(file.frames - 1)
            sound = len(file.read(1)) == 1
        if not sound or path.lower().endswith(".raw"):
            raise BadAudio("the first release left it out")
        return AudioInfo(file.frames * sample_rate // file.samplerate, file.samplerate, file.channels)


def recover_release_1(table: ClipTable, fingerprint: str, hours: float | None, config: Config) -> ClipTable | None:
    """Returns the clips and lengths that have this fingerprint, or None. `hours` is the total in the run's run.json."""
    corpus = table
    if table.is_folder:
        builder = TableBuilder(table.source, table.root)
        for name in itertools.filterfalse(was_ignored, map(table.name, range(len(table)))):
            builder.add(name)
        corpus = builder.build()
    if corpus.has_segments or not len(corpus):
        return None
    corpus, scan = settle_lengths(corpus, config.data.sample_rate, RetryPolicy.of(config), inspect)
    if corpus.fingerprint() == fingerprint:
        return corpus
    if hours is None:
        return None
    # If one file has been damaged or mended since, the total gives its old length and the hash says which it is.
    used = np.where(corpus.lengths >= config.shortest_clip, corpus.lengths, 0)
    lost = round(hours * 3600 * config.data.sample_rate) - int(used.sum())
    of_names, lengths = hashlib.sha256(corpus.names.content), corpus.lengths.copy()
    guesses = itertools.chain(scan.left_out, np.flatnonzero(used == -lost).tolist(), range(len(corpus)))
    for clip in itertools.islice(guesses, _MAX_GUESSES):
        lengths[clip], digest = max(LEFT_OUT, used[clip] + lost), of_names.copy()
        digest.update(lengths.data)
        if digest.hexdigest().startswith(fingerprint):
            return replace(corpus, lengths=lengths)
        lengths[clip] = corpus.lengths[clip]
    return None
