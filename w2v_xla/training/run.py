"""Sets a run up, new or resumed, and takes it to its end."""

import contextlib
import logging
import logging.handlers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from w2v_xla import storage
from w2v_xla.backends import Backend, open_backend
from w2v_xla.backends.peers import is_of_a_collective, lost_contact
from w2v_xla.backends.self_check.attention import check_faster_attention
from w2v_xla.backends.self_check.run import self_check
from w2v_xla.checkpoint.contents import Checkpoint, Progress
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.config import Config
from w2v_xla.convert.source import FoundModel
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.loader import load_steps
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.reader import LoadedStep, StepReader
from w2v_xla.data.schedule import Step, TrainingSchedule
from w2v_xla.errors import RunFailed, RunStopped, W2vError, is_out_of_memory, shell
from w2v_xla.objectives.base import objective_of
from w2v_xla.training import resume
from w2v_xla.training.history import find_checkpoint
from w2v_xla.training.hosts import name_the_writer, require_shared
from w2v_xla.training.lease import OwnershipCheck, exclusive
from w2v_xla.training.loop import Trainer
from w2v_xla.training.memory import out_of_memory_message
from w2v_xla.training.monitoring.monitor import Monitor
from w2v_xla.training.run_folder import RunFolder
from w2v_xla.training.signals import Stop, stop_on_signals
from w2v_xla.training.start import check_left_out, first_state, starting_point, with_data
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import StepSizes
from w2v_xla.training.summary import describe_buckets, describe_corpora, describe_data, summary_lines
from w2v_xla.training.tracker import require_wandb
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)
package_log = logging.getLogger("w2v_xla")


@dataclass(frozen=True)
class TrainResult:
    run_dir: str
    update: int
    finished: bool  # False if a signal stopped the run; it was saved and can be continued


def run_training(config: Config, debug_report: bool = False) -> TrainResult:
    if config.train.wandb_project:
        require_wandb()
    backend = open_backend(config.device, config.train)
    with stop_on_signals() as stop:
        # Closing waits for every process, so none leaves while the first still writes. After a failure of this one
        # alone it would wait for ever: the others would take the silence for a process still at work.
        try:
            result = run_on(backend, config, stop, debug_report)
        except RunStopped:
            backend.peers.close()
            raise
        backend.peers.close()
    return result


def run_on(backend: Backend, config: Config, stop: Stop, debug_report: bool = False) -> TrainResult:
    with contextlib.ExitStack() as cleanup:
        return _run(config, backend, debug_report, stop, cleanup)


def _run(
    config: Config, backend: Backend, debug_report: bool, stop: Stop, cleanup: contextlib.ExitStack
) -> TrainResult:
    run_dir, is_first = storage.absolute(config.run_dir), backend.layout.process == 0
    cleanup.callback(package_log.setLevel, package_log.level)
    package_log.setLevel(logging.INFO if is_first else logging.ERROR)
    # Holds what is logged until there is a train.log to put it in.
    early_log = logging.handlers.MemoryHandler(capacity=1)
    package_log.addHandler(early_log)
    cleanup.callback(package_log.removeHandler, early_log)
    check_owner = cleanup.enter_context(exclusive(run_dir, config.train.peer_timeout_seconds)) if is_first else None
    name_the_writer(backend.peers)  # The others wait here until nobody else can be writing to the folder.
    require_shared(run_dir, backend.peers)

    checkpoint = find_checkpoint(run_dir, backend.peers)
    try:
        config, source = starting_point(config, checkpoint, backend.layout)
        config, mixture, valid = with_data(config, checkpoint, source)
        with contextlib.ExitStack() as loaders:  # They end last: one that is stuck must not hold up the save.

            def load(reader: StepReader, steps: Iterable[Step]) -> Iterator[LoadedStep]:
                return loaders.enter_context(load_steps(reader, steps, backend.pin_memory, lambda: stop.requested))

            trainer = _prepare(config, backend, mixture, valid, checkpoint, source, check_owner, debug_report, load)
            del checkpoint, source  # They hold what was read ahead, and all of a model from before PyTorch 1.6.
            if trainer.folder:
                cleanup.callback(trainer.folder.close)
                early_log.setTarget(trainer.folder.log_file)
                early_log.flush()
                backend.peers.before_leaving = trainer.folder.wait
            stop.defer = True
            finished = trainer.run(lambda: stop.requested)
    except (W2vError, RuntimeError, ValueError, MemoryError) as error:
        failure = error
        if is_out_of_memory(error):
            backend.peers.before_leaving()
            fills_memory = backend.hbm_bytes or backend.free_memory()
            larger = (config.train.batches_per_step or (2 if fills_memory else 1)) > 1
            failure = RunFailed(
                out_of_memory_message(config, bool(saved_updates(run_dir)), backend.layout.devices, larger)
            )
        elif is_of_a_collective(error):
            failure = lost_contact(error)
        if early_log.target and isinstance(failure, W2vError):
            early_log.target.handle(logging.makeLogRecord({"msg": str(failure), "levelname": "ERROR"}))
        raise failure from failure.__cause__
    update = trainer.progress.update
    if finished:
        log.info(f"Finished at update {update:,}. To see the curves: w2v-report {shell(config.run_dir)}")
    else:
        saved = f", and saved at update {update:,}" if update else " before the first update"
        log.info(f"Interrupted{saved}. Run the same command to continue.")
    return TrainResult(config.run_dir, update, finished)


def _prepare(
    config: Config,
    backend: Backend,
    mixture: Mixture,
    valid: Mixture | None,
    checkpoint: Checkpoint | None,
    source: FoundModel | None,
    check_owner: OwnershipCheck | None,  # None in every process but the first
    debug_report: bool,
    load: Callable[[StepReader, Iterable[Step]], Iterator[LoadedStep]],
) -> Trainer:
    """Builds the trainer. It writes nothing to the run folder until the command is known to fit what is there."""
    layout = backend.layout
    if checkpoint:
        resume.check_same_update_size(config, layout)
    steps = layout.accumulation_steps(config.train)
    schedule = TrainingSchedule(
        make_buckets(mixture, config, config.data.num_buckets), config.train.seed, steps * layout.devices
    )
    validation = Validation(valid, config, len(schedule.buckets)) if valid else None
    if checkpoint:
        progress = resume.carried_over(checkpoint, config, mixture, validation)
    else:  # Trained weights are validated first, to show what this run adds.
        if valid and validation:
            check_left_out(valid, validation.mixture.lengths, config)
            validation.objective.check_validation(validation.mixture)
        progress = Progress(validation_due=bool(config.init_from and validation), unused=mixture.unused)
    progress.corpus, progress.unreadable = mixture.fingerprint(), mixture.unreadable()
    progress.transcripts = mixture.text_fingerprint() if config.needs_transcripts else None
    seen = (progress.corpus, progress.transcripts, validation and validation.fingerprint())
    if len(set(backend.peers.gather(seen))) > 1:
        raise W2vError("The processes of this run see different corpora. Give each machine the same data.")

    backend, sizes = _checked(backend, config, schedule)
    # Before the weights are read: a worker that is forked after that keeps a copy of each as it changes.
    reader = StepReader(mixture, config, objective_of(config).collater())
    loader = load(reader, schedule.steps(progress.update, config.train.max_updates, layout))
    learner = Learner(config, backend, checkpoint.state if checkpoint else first_state(config, source))
    summary = {
        "device": backend.description,
        "devices": layout.devices,
        "processes": layout.processes,
        "precision": backend.precision,
        "accumulation_steps": steps,
        "parameters": sum(weight.numel() for weight in learner.model.parameters()),
        "data": describe_data(mixture, schedule, config),
        "corpora": describe_corpora(mixture, schedule, config),
        "valid_clips": validation.clips if validation else 0,
        "buckets": describe_buckets(schedule, config),
        "config": config.flat(),
    }
    folder = RunFolder(config, progress, mixture, summary, check_owner) if check_owner else None
    _announce(summary, learner, progress, sizes)
    return Trainer(
        learner, loader, schedule, validation, Monitor(learner, mixture, progress, folder, debug_report), sizes
    )


def _checked(backend: Backend, config: Config, schedule: TrainingSchedule) -> tuple[Backend, StepSizes]:
    """Settles how this device will do the work, before a model is built on it."""
    sizes = StepSizes(config, backend, schedule.buckets)
    backend = backend.for_larger_steps() if sizes.first > 1 else backend
    backend = backend if backend.is_checked else self_check(backend, config)[0]
    if not (backend.compiler.compiles_ahead or config.train.batches_per_step):
        sizes.first = 1  # The self-check has taken away the means to try a larger step.
    shapes = {config.model.frames(bucket.samples): bucket.rows for bucket in schedule.buckets}
    return check_faster_attention(backend, config.model, shapes), sizes


def _announce(summary: dict[str, Any], learner: Learner, progress: Progress, sizes: StepSizes) -> None:
    config, backend, compiler = learner.config, learner.backend, learner.backend.compiler
    for line in [*summary_lines(summary, config), *sizes.notes(), *learner.objective.start_notes()]:
        log.info(line)
    for warning in learner.objective.warnings(summary["data"]):
        log.warning(warning)
    if config.train.shard_weights and backend.layout.devices == 1:
        log.info("There is one device, so train.shard_weights has nothing to split.")
    elif config.optimizer.shard_state and not backend.can_shard:
        log.warning("optimizer.shard_state alone has an effect on XLA only. Elsewhere, use train.shard_weights=true.")
    if config.init_from and not summary["valid_clips"]:
        log.info("Without data.valid, nothing will show whether this run improves on the model that it starts from.")
    if progress.update:
        log.info(f"Resuming after update {progress.update:,} of {config.train.max_updates:,}.")
    compiles_lazily = compiler.static_shapes and not (compiler.cuts_steps or compiler.compiles_ahead)
    if compiles_lazily and progress.update < config.train.max_updates:
        phases = {learner.objective.is_frozen(done) for done in (progress.update, config.train.max_updates - 1)}
        graphs = len(phases) * (len(summary["buckets"]) + 1)
        log.info(f"{graphs} training graphs will compile, each when it is first needed.")
