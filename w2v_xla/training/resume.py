"""Decides whether a checkpoint and a command describe the same run, and carries its progress over."""

import dataclasses
import logging
import math

from w2v_xla import storage
from w2v_xla.checkpoint.contents import Checkpoint, Progress
from w2v_xla.checkpoint.series import is_milestone, saved_updates
from w2v_xla.checkpoint.upgrade import upgraded_settings
from w2v_xla.config import Config, differences, with_settings
from w2v_xla.config.groups import SCHEDULE_KEYS
from w2v_xla.config.parts import PARTS
from w2v_xla.data.held_out.runs import find_held_out_clips, restore_run_record
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.overlap import overlapping
from w2v_xla.data.reopen import Earlier, OtherCorpus, reopen_mixture, still_bad
from w2v_xla.errors import W2vError, first_few, shell
from w2v_xla.objectives.base import Settings, objective_of
from w2v_xla.training.history import stored_hours
from w2v_xla.training.monitoring.best import forget_incomparable_best
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)

# The corpus is compared by its content, as it may have moved.
_PLACES = ("run_dir", "device", "init_from", "data.train")
# A finished run cannot follow a change of these.
_OF_TRAINING = ("model.", "masking.", "optimizer.")
_OF_MEMORY = ("model.checkpoint_activations", "optimizer.shard_state")


def new_run_arguments(config: Config) -> str:
    """Returns what to add to the command for a new run that keeps this one's weights."""
    folder = config.run_dir.rstrip("/")
    return f"--init-from {shell(folder)} run_dir={shell(folder + '-2')}"


def micro_batch_arguments(config: Config, seconds: float) -> str:
    """Returns the settings for a micro-batch of this size, which must hold a whole crop."""
    arguments = f"train.device_batch_seconds={seconds:.10g}"
    if (longest := int(seconds * config.data.sample_rate)) < config.data.max_samples:
        arguments += f" data.max_samples={longest} data.min_samples={min(longest, config.data.min_samples)}"
    return arguments


def stored_settings(config: Config, checkpoint: Checkpoint) -> Settings:
    """Returns all that the run settled when it began, for the command's config to take."""
    notes, resumed = config.recipe_notes, checkpoint.config
    if notes.unmet_start and not resumed.init_from and not config.init_from:
        log.warning(f"{config.run_dir} holds a run that began from random weights, and that run continues.")
    if config.init_from and not resumed.init_from:
        raise W2vError(f"{config.run_dir} holds a run that did not start from {config.init_from}. Set another run_dir.")
    named = None if notes.unmet_start and config.init_from == notes.init_from else config.init_from
    if named and resumed.init_from and not storage.is_same_place(named, resumed.init_from):
        raise W2vError(
            f"{config.run_dir} holds a run that started from {resumed.init_from}, and not from {config.init_from}. "
            "Nothing was changed. Set another run_dir, or to continue that run give --init-from "
            f"{shell(resumed.init_from)}, which is not read again."
        )
    # The source is not read again: it may have gone with the last machine.
    settings = {"init_from": resumed.init_from, **upgraded_settings(config, checkpoint)}
    if config.objective == resumed.objective:
        settings |= objective_of(with_settings(config, settings)).settings_from_run(resumed, checkpoint.progress.update)
    settings["train.device_batch_seconds"] = config.train.device_batch_seconds or resumed.train.device_batch_seconds
    return settings


def check_same_settings(checkpoint: Checkpoint, config: Config) -> None:
    updates, done = config.train.max_updates, checkpoint.progress.update
    if done > updates:
        raise W2vError(
            f"{config.run_dir} is at update {done:,} already, past train.max_updates={updates}. Nothing was changed. "
            "For a shorter run, set another run_dir."
        )
    changed = differences(checkpoint.config, config)
    sections, architecture = list(map(config.section_of, PARTS)), config.architecture().keys()
    fixed = {"objective", *SCHEDULE_KEYS, *architecture}
    fixed |= {key for section in sections for key in section.dotted_keys("weights", "start")}
    if done == updates:
        fixed |= {key for key in changed if key.startswith(_OF_TRAINING) and key not in _OF_MEMORY}
        fixed |= {key for section in sections for key in section.dotted_keys("end")}
    conflicts = [f"{key} was {old!r} and is now {new!r}" for key, (old, new) in changed.items() if key in fixed]
    if "objective" in changed:  # Then all the others follow from that.
        conflicts = [conflict for conflict in conflicts if conflict.startswith("objective")]
    if conflicts:
        weights_fit = not changed.keys() & architecture
        raise _another_run(checkpoint, config, "; ".join(conflicts), "those settings", weights_fit)
    for key, (old, new) in changed.items():
        if key not in _PLACES:
            log.info(f"Changed since the checkpoint: {key} was {old!r} and is now {new!r}.")


def check_same_update_size(config: Config, layout: Layout) -> None:
    """The micro-batches of an update are fixed when a run begins, and its devices must share them evenly."""
    batches = Layout().accumulation_steps(config.train)
    if batches % layout.devices:
        counts = [str(count) for count in range(1, layout.devices) if batches % count == 0]
        share = config.train.batch_seconds / math.ceil(batches / layout.devices) / layout.devices
        raise W2vError(
            f"{config.run_dir} holds a run with {batches} micro-batch(es) in an update, which {layout.devices} "
            f"devices cannot share. Nothing was changed. Continue it on {' or '.join(counts[-3:])} device(s); "
            "CUDA_VISIBLE_DEVICES chooses GPUs. Or start a new run from its weights, by replacing or adding: "
            f"{new_run_arguments(config)} {micro_batch_arguments(config, share)}"
        )


def same_mixture(checkpoint: Checkpoint, config: Config) -> Mixture:
    progress, run_dir = checkpoint.progress, storage.absolute(config.run_dir)
    files = (progress.bad_files, progress.unreadable)
    earlier = Earlier(run_dir, progress.corpus, stored_hours(run_dir), *files, progress.release)
    try:
        mixture = reopen_mixture(config, earlier).without(progress.unused)
    except OtherCorpus as difference:
        conflict = (
            f"the clips of data.train ({config.data.train}) differ from those it was trained on "
            f"({checkpoint.config.data.train}): {difference}"
        )
        raise _another_run(
            checkpoint, config, conflict, "those clips (an empty file keeps a lost one's place)"
        ) from None
    if progress.transcripts and progress.transcripts != mixture.text_fingerprint():
        _check_new_transcripts(checkpoint, config, mixture)
    return mixture


def _check_new_transcripts(checkpoint: Checkpoint, config: Config, mixture: Mixture) -> None:
    """A run may go on with corrected text, but not with clips that it can no longer learn from."""
    if causes := objective_of(config).unusable_clips(mixture):
        named = first_few([f"{mixture.describe(clip)}: {cause}" for clip, cause in causes.items()])
        raise _another_run(
            checkpoint, config, f"{len(causes):,} of its clips are of no use now ({named})", "their text"
        )
    if checkpoint.progress.update == config.train.max_updates:
        raise _another_run(checkpoint, config, "it has finished, with other transcripts than these", "those")
    log.warning(
        "The training transcripts have changed since the checkpoint. The run goes on with the new text, and with the "
        "clips that it began with."
    )


def check_still_held_out(checkpoint: Checkpoint, config: Config, mixture: Mixture, valid: Mixture | None) -> None:
    """Refuse to go on with clips that are held out now, and give `mixture` the run's record."""
    if checkpoint.progress.release > 3:
        mixture.record = record = restore_run_record(mixture, valid, config)
        shared = [] if record.is_stored else find_held_out_clips(mixture, record)
    else:  # Those releases compared paths alone.
        held_out = [*(valid.tables if valid else ()), *(table for each in mixture.tables for table in each.held_out)]
        found = (start + overlapping(table, held_out) for table, start in zip(mixture.tables, mixture.starts))
        shared = [clip for clips in found for clip in clips.tolist() if mixture.lengths[clip]]
    if not shared:
        return
    leak = f"it trains on {len(shared):,} clips that are held out, such as {mixture.describe(shared[0])}"
    if checkpoint.progress.release > 2:
        raise _another_run(checkpoint, config, leak, "the splits that it began with")
    log.warning(f"The run goes on with the clips that it began with, and {leak}. Do not publish a score on those.")


def _another_run(
    checkpoint: Checkpoint, config: Config, conflict: str, what: str, weights_fit: bool = True
) -> W2vError:
    afresh = f"start a new run from its weights, by replacing or adding: {new_run_arguments(config)}"
    return W2vError(
        f"{config.run_dir} holds another run, at update {checkpoint.progress.update:,}: {conflict}. Nothing was "
        f"changed. Restore {what} to continue it, or {afresh if weights_fit else 'set another run_dir.'}"
    )


def carried_over(checkpoint: Checkpoint, config: Config, mixture: Mixture, validation: Validation | None) -> Progress:
    progress, before = dataclasses.replace(checkpoint.progress), checkpoint.config
    progress.bad_files = still_bad(mixture, progress.bad_files, config)
    saved = saved_updates(storage.absolute(config.run_dir))
    milestones = (update for update in saved if update <= progress.update and is_milestone(update, before.checkpoint))
    progress.kept = sorted({*progress.kept, *milestones})
    if validation:
        forget_incomparable_best(progress, before, validation)
    return progress
