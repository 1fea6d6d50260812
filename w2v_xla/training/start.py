"""Settles a run's config, by what it starts from and then by its data. From there on the config is only read."""

import dataclasses
import logging
from typing import Any

import numpy as np

from w2v_xla.checkpoint.contents import Checkpoint, State
from w2v_xla.checkpoint.models import complete_weights, fitted_into, lazy_initial_weights
from w2v_xla.config import Config, differences, with_settings
from w2v_xla.config.build import DEFAULTS, checked_copy
from w2v_xla.convert.source import FoundModel, find_model
from w2v_xla.data.held_out.runs import load_model_record, note_unused_rows
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.sources import open_data, open_validation
from w2v_xla.errors import W2vError
from w2v_xla.objectives.base import objective_of
from w2v_xla.training import resume
from w2v_xla.training.memory import check_host_memory

log = logging.getLogger(__name__)


def starting_point(
    config: Config, checkpoint: Checkpoint | None, layout: Layout, only_planned: bool = False
) -> tuple[Config, FoundModel | None]:
    """Returns the config to run, but for what the data decides, and the model that a new run starts from."""
    seconds = config.train.device_batch_seconds or config.train.batch_seconds / layout.devices
    settings: dict[str, Any] = {"train.device_batch_seconds": seconds}
    is_new, source = not checkpoint and not only_planned, None
    if is_new:
        _check_recipe(config, layout)
    if checkpoint:
        config = suited_to(checkpoint.config, config, is_resumed=True)
        settings |= resume.stored_settings(config, checkpoint)
    elif config.init_from:
        stated = {key: value for key, value in config.flat().items() if key in config.stated_keys}
        source = find_model(config.init_from, stated=stated)
        config = suited_to(source.config, config)
    notes = dataclasses.replace(config.recipe_notes, derives_micro_batch=config.train.device_batch_seconds is None)
    config = with_settings(config, settings | {"recipe_notes": notes})
    if config.init_from and (origin := source or checkpoint):
        own = config.flat()
        inherited = {
            key: value for key, value in origin.config.get_inherited_settings().items() if own.get(key) is None
        }
        config = checked_copy(config, architecture_from(origin.config, config) | inherited, config.init_from)
    if source:
        for warning in objective_of(config).warm_start_warnings(source.config if source.is_run else None):
            log.warning(warning)
    if is_new:
        check_host_memory(config, layout)
    return config, source


def suited_to(model: Config, config: Config, is_resumed: bool = False) -> Config:
    """Applies the file's `for_large` if the run starts from such a model, but not over what a program has set since.

    A run that began with a usual value keeps it.
    """
    if not model.model.is_large or (is_resumed and not model.init_from):
        return config
    ours, stored = config.flat(), model.flat() if is_resumed else {}
    changes = {
        key: large for key, usual, large in config.recipe_notes.for_large if ours[key] == usual != stored.get(key)
    }
    if changes:
        log.info(f"For a Large model, the config has {' '.join(f'{key}={value}' for key, value in changes.items())}.")
    return with_settings(config, changes)


def with_data(
    config: Config, checkpoint: Checkpoint | None, source: FoundModel | None
) -> tuple[Config, Mixture, Mixture | None]:
    """Returns the final config, the clips to train on, and those to validate on."""
    objective = objective_of(config)
    if checkpoint:
        resume.check_same_settings(checkpoint, config)
        mixture = resume.same_mixture(checkpoint, config)
        valid = open_validation(mixture, config, checkpoint.progress.release == 2)
        resume.check_still_held_out(checkpoint, config, mixture, valid)
    else:
        parent = load_model_record(source.open().checkpoint, source.config) if source and source.is_run else None
        listed, valid = open_data(config, parent)
        mixture = listed.without_named(objective.unusable_clips(listed))
        check_left_out(listed, np.where(mixture.lengths >= config.shortest_clip, mixture.lengths, 0), config)
    note_unused_rows(mixture, config)
    settings = objective.settings_from_data(mixture, source.config if source else None)
    return with_settings(config, settings), mixture, valid


def check_left_out(mixture: Mixture, used: np.ndarray, config: Config) -> None:
    """Refuses a corpus that would lose too much of its audio. `used` has the length of each clip, or 0."""
    data = config.data
    for source, start, stop in zip(mixture.sources, mixture.starts, mixture.starts[1:]):
        whole, kept = (lengths[start:stop].sum() / data.sample_rate for lengths in (mixture.lengths, used))
        if not kept or 1 - kept / whole > data.max_left_out_fraction:
            fix = f"Clips must have at least data.min_samples={data.min_samples}"
            if config.needs_transcripts:
                fix += f", at most data.max_samples={data.max_samples}, and a transcript that fits them"
            allow = ", or raise data.max_left_out_fraction to go on without them" * bool(kept)
            raise W2vError(
                f"{source}: only {kept:,.1f} s of its {whole:,.1f} s of audio can be used. {fix}. Change those "
                f"settings or the clips{allow}."
            )


def _check_recipe(config: Config, layout: Layout) -> None:
    """Refuses a new run that would not be the one that its config file asks for."""
    notes = config.recipe_notes
    if notes.unmet_start and config.init_from == notes.init_from:
        raise W2vError(notes.unmet_start)
    if notes.unfilled:
        raise W2vError(f"The recipe leaves {', '.join(notes.unfilled)} as ???. Give each a value on the command line.")
    if refusals := [why for why, devices in notes.refusals if layout.devices >= devices]:
        raise W2vError("\n".join(refusals))


def first_state(config: Config, source: FoundModel | None) -> State:
    """Returns a new run's weights. That may fetch gigabytes, so it is left until all else has been checked."""
    if source is None:
        return State(lazy_initial_weights(config))
    saved, objective = source.open(), objective_of(config)
    model = fitted_into(config, objective.taken_over(saved.weights, saved.config, lambda: lazy_initial_weights(config)))
    log.info(f"Starting at update 0 from the weights of {config.init_from}, with a new optimizer.")
    objective.check_start(model.missing, saved.head_fault)
    return State(complete_weights(model))


def architecture_from(source: Config, config: Config) -> dict[str, Any]:
    """Returns the architecture of `source`, with which the values that `config` states must agree."""
    architecture, yielding = source.architecture(), config.recipe_notes.yielding
    conflicts = [
        f"{key} is {ours!r} in the config but {theirs!r} there"
        for key, (ours, theirs) in differences(config, source).items()
        if key in architecture
        and (key in config.stated_keys or (ours != DEFAULTS.get(key, ours) and key not in yielding))
    ]
    if conflicts:
        raise W2vError(
            f"The config does not fit {config.init_from}: {'; '.join(conflicts)}. "
            "Leave those keys out of the config, and they are taken from the model. The presets for continuing and "
            "for CTC state none."
        )
    return architecture
