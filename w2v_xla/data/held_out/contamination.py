"""Finds the scored clips whose sound a model, or a probe, was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from w2v_xla.config import Config
from w2v_xla.data.held_out.fingerprints import UNREADABLE, FingerprintBlock, load_fingerprints, thin_out_hashes
from w2v_xla.data.held_out.hashes import INDEX_HOP
from w2v_xla.data.held_out.index import FingerprintIndex
from w2v_xla.data.held_out.run_record import TrainingAudio
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.errors import first_few, printable


def find_contamination(scored: Mixture, training_audio: Sequence[TrainingAudio], config: Config) -> dict[str, Any]:
    """Return the `clips` of `scored` that `training_audio` has, its `corpora` that do, and those `not_compared`."""
    clips, corpora, not_compared = set[int](), list[str](), list[str]()
    if training_audio:
        block = _fingerprint_mixture(scored, config)
        index, is_scored = FingerprintIndex(block), (block.digests != UNREADABLE.digest) & (scored.lengths > 0)
    for audio in training_audio:
        name = f"{audio.source} of the run {audio.run_dir}"
        if np.isin(block.digests[is_scored], np.array(audio.absent_digests, np.uint64)).all():
            continue
        if not audio.has_fingerprints:
            not_compared.append(name)
            continue
        matches = (match for each in audio.read_blocks() for match in index.find_matches(each))
        if found := {match.indexed_clip for match in matches if is_scored[match.indexed_clip]}:
            clips |= found
            corpora.append(name)
    return {"clips": list(map(scored.describe, sorted(clips))), "corpora": corpora, "not_compared": not_compared}


def describe_contamination(contamination: dict[str, Any]) -> list[str]:
    """Return the lines that go with a score, for a result of `find_contamination`."""
    clips, lines = contamination["clips"], []
    if clips:
        lines.append(
            f"Not a held-out score: the model was trained on the sound of {len(clips):,} of these clips, in "
            f"{first_few(contamination['corpora'])}. They are {first_few(clips)}"
        )
    if names := contamination["not_compared"]:
        lines.append(f"These clips could not be compared with {first_few(names)}, which has no fingerprints")
    return list(map(printable, lines))


def find_copies(mixture: Mixture, config: Config) -> list[tuple[int, int]]:
    """Return the pairs of different clips of `mixture` that share sound."""
    block = _fingerprint_mixture(mixture, config)
    query = FingerprintBlock.from_clips(list(map(thin_out_hashes, block.split_clips())))
    matches = FingerprintIndex(block).find_matches(query)
    return [(match.query_clip, match.indexed_clip) for match in matches if match.query_clip != match.indexed_clip]


def _fingerprint_mixture(mixture: Mixture, config: Config) -> FingerprintBlock:
    options = (config.data.sample_rate, INDEX_HOP, RetryPolicy.of(config))
    blocks = (block for table in mixture.tables for block in load_fingerprints(table, *options))
    return FingerprintBlock(*map(np.concatenate, zip(*blocks)))
