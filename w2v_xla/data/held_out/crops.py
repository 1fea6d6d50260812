"""Checks crops as a run reads them, in the corpora that were too large to check at its start."""

import logging

import numpy as np

from w2v_xla.data.held_out.fingerprints import FingerprintBlock, fingerprint_samples
from w2v_xla.data.held_out.hashes import QUERY_HOP
from w2v_xla.data.mixture import Mixture

log = logging.getLogger(__name__)


class CropFilter:
    def __init__(self, mixture: Mixture):
        self.mixture, self.table_indices = mixture, set[int]()
        if (record := mixture.record) and record.registry:
            self.table_indices = {n for n, audio in enumerate(record.training_audio) if not audio.has_fingerprints}
        if record and self.table_indices:
            # It is built before the loader's workers are forked, so that they share it.
            self.index, self.sample_rate = record.registry.index, record.registry.sample_rate
            log.info(
                f"Crops of {', '.join(mixture.sources[n] for n in sorted(self.table_indices))} are compared with the "
                "held-out clips as they are read. A manifest from w2v-manifest is compared once, and loads faster."
            )

    def is_held_out(self, clip: int, waveform: np.ndarray) -> bool:
        if self.mixture.place_of(clip) not in self.table_indices:
            return False
        fingerprint = fingerprint_samples([waveform], self.sample_rate, QUERY_HOP)
        return bool(self.index.find_matches(FingerprintBlock.from_clips([fingerprint])))
