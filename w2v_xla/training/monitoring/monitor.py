"""Takes what each update reports, and makes the lines of the log from it."""

import dataclasses
import datetime
import logging
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from w2v_xla.checkpoint.contents import Progress
from w2v_xla.checkpoint.upgrade import adapt_selection_score
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.reader import LoadedStep, Problem
from w2v_xla.errors import RunStopped
from w2v_xla.objectives.base import Metrics
from w2v_xla.training.monitoring.bad_files import BadFiles
from w2v_xla.training.monitoring.best import compare_with_start, note_score
from w2v_xla.training.monitoring.compilations import CompilationWatch
from w2v_xla.training.monitoring.health import Health
from w2v_xla.training.monitoring.metrics import Stopwatch, figure_cells, format_line
from w2v_xla.training.monitoring.mfu import Mfu
from w2v_xla.training.run_folder import RunFolder
from w2v_xla.training.step import Learner
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Counts what this process has loaded for one update."""

    audio_samples: int = 0
    batch_samples: int = 0
    rows: int = 0
    problems: list[Problem] = field(default_factory=list)

    def add(self, step: LoadedStep) -> None:
        self.audio_samples += int(step.batch.lengths.sum())
        self.batch_samples += step.batch.waveforms.numel()
        self.rows += len(step.batch.lengths)
        self.problems += step.problems


class Monitor:
    def __init__(
        self,
        learner: Learner,
        mixture: Mixture,
        progress: Progress,
        folder: RunFolder | None,  # None in every process but the first
        debug_report: bool,
    ):
        self.learner, self.config, self.objective = learner, learner.config, learner.objective
        self.backend, self.progress, self.folder, self.debug_report = learner.backend, progress, folder, debug_report
        # Sums since the last line of the log, in double precision. A checkpoint has them, to complete that line.
        self.interval: Counter[str] = Counter(progress.interval)
        self.health = Health(self.config.health, self.objective.alarms(), progress.streaks)
        self.bad_files = BadFiles(mixture, self.config.data, progress.bad_files)
        self.stopwatch, self.mfu = Stopwatch(), Mfu(self.config, self.backend)
        self.compilations = CompilationWatch(self.backend, self.config.train.on_recompile, self.stopwatch)
        self.records: list[Tensor] = []  # on the device, one for each update
        self.tallies: list[Tally] = []
        self.skipped_updates = 0
        self.lap_samples, self.lap_start = 0, progress.update

    def add_update(self, record: Tensor, tally: Tally, frozen: bool) -> None:
        self.mfu.add(tally.rows, tally.batch_samples // tally.rows, frozen)
        self.records.append(record)
        self.tallies.append(tally)

    def read_device(self) -> None:
        """Brings the interval up to date. It raises before a run in trouble can log or save."""
        if not self.records:
            return
        for record in self.backend.fetch(self.records):
            values = dict(zip(self.learner.record_fields, record.tolist()))
            if applied := bool(values["applied"]):  # A skipped update would turn the sums to NaN.
                self.interval.update(values)
            self.health.count_update(applied)
            self.skipped_updates += not applied
        tallies = [tally for of_one in self.backend.peers.gather(self.tallies) for tally in of_one]
        padded, audio = sum(each.batch_samples for each in tallies), sum(each.audio_samples for each in tallies)
        self.interval.update({"updates": len(self.records), "batch_samples": padded, "audio_samples": audio})
        self.lap_samples += audio
        self.records, self.tallies = [], []
        self.bad_files.add([p for tally in tallies for p in tally.problems], sum(tally.rows for tally in tallies))
        if self.health.too_many_skipped:
            raise RunStopped(f"Stopped at update {self.progress.update:,}. {self.health.skipped_message()}")

    def log_training(self) -> list[str]:
        """Logs the interval that has ended, and returns its health warnings."""
        self.read_device()
        config, update, times = self.config, self.progress.update, self.stopwatch.lap()
        sums = self.interval
        metrics = {"update": update, "split": "train", **self.objective.metrics(sums)}
        metrics["grad_norm"] = sums["grad_norm"] / sums["applied"] if sums["applied"] else None
        metrics["padding_fraction"] = 1 - sums["audio_samples"] / sums["batch_samples"]
        warnings = self.health.check(metrics, int(self.interval["updates"]))
        metrics |= {
            **self.learner.scheduled_values(update - 1),
            "audio_seconds_per_second": self.lap_samples / config.data.sample_rate / times["seconds"],
            **self.mfu.lap(times["seconds"]),
            "skipped_updates": self.skipped_updates,
            "bad_files": len(self.bad_files),
            **self.backend.compiler.counters()._asdict(),
            **times,
            "warnings": warnings,
        }
        pace = (times["seconds"] - times["compile_seconds"]) / (update - self.lap_start)
        left = datetime.timedelta(seconds=round(min(pace * (config.train.max_updates - update), 1e12)))
        self._publish(metrics, f" | {left} left")
        self.interval, self.lap_samples, self.lap_start = Counter(), 0, update
        for warning in warnings:
            log.warning(warning)
        if self.debug_report:
            log.info(self.backend.compiler.debug_report())
        return warnings

    def log_validation(self, metrics: Metrics, validation: Validation) -> None:
        self._publish({"update": self.progress.update, "split": "valid", **metrics})
        if len(corpora := metrics.get("corpora", {})) > 1:
            for name, figures in corpora.items():
                log.info(" | ".join([f"  {name}", *figure_cells(figures, self.objective)]))
        score = adapt_selection_score(self.objective.score(metrics), metrics, self.config, self.progress)
        note_score(self.progress, score, validation)
        if self.progress.update == self.config.train.max_updates:
            compare_with_start(self.progress, self.config)

    def progress_to_save(self) -> Progress:
        return dataclasses.replace(
            self.progress,
            interval=dict(self.interval),
            streaks=dict(self.health.streaks),
            bad_files=self.bad_files.stored(),
        )

    def _publish(self, metrics: Metrics, suffix: str = "") -> None:
        log.info(format_line(metrics, self.objective) + suffix)
        if self.folder:
            self.folder.add_metrics(metrics)
