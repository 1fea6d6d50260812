"""Scores a model on all the audio of some corpora once, with the same random choices each time."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v_xla.config import Config, with_settings
from w2v_xla.data.buckets import cover_whole_clips
from w2v_xla.data.loader import load_steps
from w2v_xla.data.manifests.folder import lost_lines
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.reader import StepReader
from w2v_xla.data.schedule import NO_CLIP, Step, validation_steps
from w2v_xla.data.table import evenly_spread
from w2v_xla.errors import printable
from w2v_xla.objectives.base import ClipScore, Metrics, Objective, Prediction, objective_of
from w2v_xla.retry import never
from w2v_xla.training.lockstep import lockstep
from w2v_xla.training.monitoring.compilations import CompilationWatch
from w2v_xla.training.step import Scorer

log = logging.getLogger(__name__)

_EXAMPLES = 5


class Validation:
    def __init__(self, mixture: Mixture, config: Config, num_buckets: int, objective: Objective | None = None):
        self.config, self.objective = config, objective or objective_of(config)
        self.unscorable = self.objective.unscorable_clips(mixture)
        self.mixture = mixture.without_named(self.unscorable)
        settings, windows = self.objective.validation_buckets(self.mixture)
        self.reader = StepReader(self.mixture, config, self.objective.collater(training=False))
        self.pieces, self.buckets = cover_whole_clips(
            self.mixture, with_settings(config, settings), num_buckets, windows
        )
        # A transcript counts even if its clip is too short for the model to hear.
        self.covered = (
            np.flatnonzero(self.mixture.lengths) if config.needs_transcripts else np.unique(self.pieces.clips)
        )
        self.clips = len(self.covered)
        self.missing: list[str] = []  # a sentence for each clip that the last run did not score
        self.scores: dict[int, ClipScore] = {}  # of the others
        self.reported: set[str] = set()
        self.stop_requested: Callable[[], bool] = never

    def fingerprint(self) -> str:
        """Hashes the clips and settings of validation. Two scores can be compared only if the hash is the same."""
        parts: list[object] = [self.mixture.fingerprint(), self.config.scoring_settings()]
        if self.config.needs_transcripts:
            parts += [self.mixture.text_fingerprint(), self.mixture.unused]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def run(self, scorer: Scorer, watch: CompilationWatch, update: int) -> Metrics:
        backend, stop = scorer.backend, self.stop_requested
        totals, problems, own_scores, own_windows = [], [], {}, []
        corpora, steps = zip(*validation_steps(self.pieces, self.buckets, backend.layout))
        with load_steps(self.reader, steps, backend.pin_memory, stop) as loaded:
            for (batch, found), step in zip(
                lockstep(loaded, backend.peers, stop, interruptible=True), steps, strict=True
            ):
                with watch.graph("validation", batch.waveforms.shape, update):
                    results = scorer.score(backend.put_batch(batch))
                totals.append(results[0])
                problems += found
                for clip, prediction in self._predictions(step, backend.fetch_rows(results[1:])):
                    if prediction.samples == self.mixture.lengths[clip]:  # At once, as predictions may be large.
                        own_scores[clip] = self.objective.score_clip(self.mixture.row(clip), [prediction])
                    else:
                        own_windows.append((clip, prediction))
        backend.peers.sum(totals)
        sums = torch.stack(backend.fetch(totals)).double()  # [steps, totals]
        problems = [problem for share in backend.peers.gather(problems) for problem in share]
        for message in sorted({problem.message for problem in problems} - self.reported):
            log.warning(message)
            self.reported.add(message)
        failed = {problem.clip: problem.message for problem in problems if problem.left_out}
        scored, self.missing = np.setdiff1d(self.covered, list(failed)), self._missing(failed)
        scores = self._all_scores(backend.peers.gather((own_scores, own_windows)))
        self.scores = {clip: scores[clip] for clip in scored.tolist() if scores}
        by_corpus = {
            name: self._metrics(sums[torch.tensor(corpora) == n], scored[self.mixture.corpus_ids[scored] == n], scores)
            for n, name in enumerate(self.mixture.names)
        }
        examples = {"examples": self._examples(scored, scores)} if scores else {}
        whole = self._metrics(sums, scored, scores) | {"missing_clips": len(self.missing)}
        return whole | {"corpora": by_corpus} | examples

    def _predictions(self, step: Step, predictions: Sequence[Tensor]) -> list[tuple[int, Prediction]]:
        rows = [row for batch in step.micro_batches for row in zip(batch.clips, batch.spans or ())]
        return [
            (clip, Prediction(start, samples, [each.numpy() for each in row]))
            for (clip, span), *row in zip(rows, *predictions, strict=True)
            if row and clip != NO_CLIP
            for start, samples in [span or (0, self.mixture.lengths.item(clip))]
        ]

    def _all_scores(self, shares: list[tuple[dict[int, ClipScore], list[Any]]]) -> dict[int, ClipScore]:
        """Joins each process's scores, and adds those of clips that came in windows, or that gave the model nothing."""
        scores, of_clip = {clip: each for own, _ in shares for clip, each in own.items()}, defaultdict(list)
        for clip, prediction in sorted((x for _, windows in shares for x in windows), key=lambda pair: pair[1].start):
            of_clip[clip].append(prediction)
        others = [clip for clip in self.covered.tolist() if clip not in scores] if scores or of_clip else []
        return scores | {clip: self.objective.score_clip(self.mixture.row(clip), of_clip[clip]) for clip in others}

    def _missing(self, failed: dict[int, str]) -> list[str]:
        mixture, lines = self.mixture, dict(failed)
        for clip in np.setdiff1d(np.arange(len(mixture)), self.covered).tolist():
            cause = "it is shorter than data.min_samples allows" if mixture.lengths[clip] else "it cannot be read"
            lines[clip] = f"Left out {mixture.describe(clip)}: {self.unscorable.get(clip, cause)}."
        unlisted = [line for table in mixture.tables for line in lost_lines(table)]
        return list(map(printable, [*unlisted, *(line for _, line in sorted(lines.items()))]))

    def _metrics(self, totals: Tensor, clips: np.ndarray, scores: dict[int, ClipScore]) -> Metrics:
        sums: Counter[str] = Counter(dict(zip(self.objective.totals, totals.sum(0).tolist())))
        if scores:
            sums.update(dict.fromkeys(next(iter(scores.values())).sums, 0))  # For a corpus with no clip left.
            for clip in clips.tolist():
                sums.update(scores[clip].sums)
        return self.objective.metrics(sums) | {"clips": len(clips)}

    def _examples(self, clips: np.ndarray, scores: dict[int, ClipScore]) -> list[dict[str, str]]:
        chosen = {clip: self.mixture.locate(clip) for clip in evenly_spread(clips, _EXAMPLES).tolist()}
        return [{"clip": printable(table.label(row)), **scores[clip].example} for clip, (table, row) in chosen.items()]
