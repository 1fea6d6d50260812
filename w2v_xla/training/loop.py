"""The training loop: load, accumulate, update, then log, validate and save when due."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from tqdm import tqdm

from w2v_xla.checkpoint.series import is_multiple
from w2v_xla.data.reader import LoadedStep
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.errors import RunStopped
from w2v_xla.training.compile_all import compile_all
from w2v_xla.training.lockstep import Outage, StopRequested, lockstep
from w2v_xla.training.monitoring.monitor import Monitor, Tally
from w2v_xla.training.monitoring.profiler import Profiler
from w2v_xla.training.saving import Saver
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import StepSizes
from w2v_xla.training.validation import Validation
from w2v_xla.training.warm_up import warm_up


class Trainer:
    def __init__(
        self,
        learner: Learner,
        loader: Iterator[LoadedStep],
        schedule: TrainingSchedule,
        validation: Validation | None,
        monitor: Monitor,
        sizes: StepSizes,
    ):
        self.learner, self.config, self.backend = learner, learner.config, learner.backend
        self.loader, self.schedule, self.validation = loader, schedule, validation
        self.monitor, self.progress, self.folder = monitor, monitor.progress, monitor.folder
        self.saver, self.sizes = Saver(learner, monitor, self.folder), sizes

    def run(self, stop_requested: Callable[[], bool]) -> bool:
        """Trains up to train.max_updates and returns True, or saves on a request to stop and returns False."""
        if self.validation:
            self.validation.stop_requested = stop_requested
        try:
            with self.monitor.stopwatch.timing("compile"):
                compile_all(
                    self.learner, self.schedule, self.validation, self.sizes, self.progress.update, stop_requested
                )
                warm_up(self.learner, self.schedule.buckets, self.sizes, self.progress.update, stop_requested)
            if self.progress.validation_due:
                self._validate()
            self._train(stop_requested)
        except StopRequested:
            self.saver.save_and_wait()
            return False
        except Outage as outage:
            self.saver.save_and_wait()
            saved = f", and saved at update {self.progress.update:,}" if self.progress.update else ""
            raise RunStopped(f"{outage} The run has stopped{saved}. Run the same command to continue.") from None
        self.saver.save_and_wait()
        return True

    def _train(self, stop_requested: Callable[[], bool]) -> None:
        train, backend, start = self.config.train, self.backend, self.progress.update
        loaded = lockstep(self.loader, backend.peers, stop_requested, interruptible=False)
        bar = tqdm(total=train.max_updates, initial=start, unit=" updates", disable=None if self.folder else True)
        with bar, contextlib.closing(Profiler(backend, self.config, start)) as profiler:
            for update in range(start + 1, train.max_updates + 1):
                with profiler.around(update):
                    self._train_one_update(loaded, update)
                bar.update()
                is_last = update == train.max_updates
                # Signals and clocks differ between processes, so they vote.
                stop, save = backend.peers.any(stop_requested(), self.saver.timer.is_due(update))
                warnings = self.monitor.log_training() if is_last or is_multiple(update, train.log_every) else []
                if self.validation and (is_last or is_multiple(update, train.validate_every)):
                    self.progress.validation_due = True
                    self.saver.save_and_wait()  # Validation is long, and may be the first to meet a shape or a file.
                    self._validate()
                elif save:
                    self.saver.save()
                if self.folder:
                    self.folder.check()
                if self.monitor.health.must_stop:
                    self.saver.save_and_wait()
                    raise RunStopped(f"Stopped at update {update:,}. {' '.join(warnings)} health.stop=false goes on.")
                if stop and not is_last:
                    raise StopRequested

    def _train_one_update(self, loaded: Iterator[LoadedStep], update: int) -> None:
        """Until its last lines it changes nothing that a checkpoint holds, so a run can save from its middle."""
        learner, backend, monitor, layout = self.learner, self.backend, self.monitor, self.backend.layout
        schedule, tally = learner.schedule(update - 1), Tally()
        learner.freeze(frozen := learner.objective.is_frozen(update - 1))
        phase = "frozen " * frozen
        taken = 0
        while taken < self.sizes.total:
            with monitor.stopwatch.timing("data_wait"):
                parts = [next(loaded)]
                parts += itertools.islice(loaded, self.sizes.of(parts[0].batch.waveforms.shape[1]) - 1)
            batch = backend.put_batch(*(part.batch for part in parts))
            for part in parts:
                tally.add(part)
            backend.seed(hash((self.config.train.seed, update, layout.share(taken).start)))
            taken += len(parts)
            with monitor.compilations.graph(f"{phase}training", batch.waveforms.shape, update):
                learner.accumulate(batch, schedule)
        with monitor.compilations.graph(f"{phase}optimizer", schedule.shape, update):
            record = learner.update(schedule)
        monitor.add_update(record, tally, frozen)
        self.progress.update = update

    def _validate(self) -> None:
        """Validates the first weights or saved ones, and then notes in their checkpoint whether they are the best."""
        if self.validation:
            self.backend.wait()
            with self.monitor.stopwatch.timing("validation"):
                metrics = self.validation.run(self.learner.scorer, self.monitor.compilations, self.progress.update)
            self.monitor.log_validation(metrics, self.validation)
        self.progress.validation_due = False
        self.saver.amend()
