"""Puts a config together: the defaults, a file of ours or of fairseq's, the environment and the command line."""

import dataclasses
import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from w2v_xla.config.build import DEFAULTS, build_config, checked_copy, refuse_placeholders
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.config.fairseq import recipe
from w2v_xla.config.files import COMMAND_LINE, find_config, parse_overrides, read_settings, split_list
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.config.refusals import Refusals
from w2v_xla.config.schema import Config, RecipeNotes
from w2v_xla.errors import W2vError

_FALLBACK, _FOR_LARGE = "unless_init_from.", "for_large."
_OF_A_RECIPE = ("ctc.freeze_", "masking.", "model.", "optimizer.")
_POLYNOMIAL_KEYS = ("optimizer.warmup_updates", "optimizer.end_lr", "optimizer.power")


def load_config(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a YAML file of ours, a fairseq recipe or a preset's name, then applies "key=value" overrides."""
    path, usual_data = find_config(os.fspath(source)), split_list(os.environ.get("W2V_DATA", ""), "W2V_DATA")
    settings, defaults = read_settings(path, recipe.RECIPE_TEXT_KEYS), {"run_dir": f"runs/{Path(path).stem}"}
    refusals, for_large = Refusals(), _take_section(settings, _FOR_LARGE)
    if not settings:
        refusals.add(
            f"{path} holds no settings, so the defaults apply: those of Base.", "For Base, give --config tpu_base."
        )
    if recipe.is_recipe(settings):
        overridden, typed = {}, parse_overrides(overrides, recipe.RECIPE_TEXT_KEYS)
        settings |= typed
        recipe.reject_aliased_overrides(typed, recipe.dialect_of(settings), COMMAND_LINE)
        defaults |= recipe.dialect_of(settings).defaults
        settings, notes = recipe.read_recipe(settings, path, usual_data)
    else:
        fallback = _take_fallback(settings, path)
        defaults |= fallback
        overridden = typed = parse_overrides(overrides)
        notes = RecipeNotes(yielding=tuple(fallback))
        if settings.get("init_from") == "???":
            del settings["init_from"]
            unmet = f"{source} continues a trained model. Name it with --init-from MODEL."
            notes = RecipeNotes(unmet_start=unmet, takes_architecture=True, yielding=notes.yielding)
        for origin, written in ((path, settings), (COMMAND_LINE, overridden)):
            refuse_placeholders(written, origin)
            recipe.refuse_fairseqs_keys(written, origin)
    config = build_config((path, defaults | settings), (COMMAND_LINE, overridden))
    config.stated_keys = frozenset(settings | overridden)
    # Stages that are typed over a file replace that file's schedule.
    _refuse_two_schedules(config, typed if "optimizer.phase_ratio" in typed else config.stated_keys, refusals)
    changes = _changes_for_large(config, {key: x for key, x in for_large.items() if key not in typed}, path)
    config.recipe_notes = dataclasses.replace(notes, refusals=notes.refusals + refusals.found, for_large=changes)
    if config.data.train in (None, SYNTHETIC) and "data.train" not in overridden:
        config.data.train = usual_data or config.data.train
    if config.data.train == SYNTHETIC and "run_dir" not in config.stated_keys:
        config.run_dir += "-synthetic"  # So that a trial does not take the folder of the real run that follows.
    return config


def _refuse_two_schedules(config: Config, stated: Container[str], refusals: Refusals) -> None:
    flat = config.flat()
    idle = ", ".join(key for key in _POLYNOMIAL_KEYS if key in stated and flat[key] != DEFAULTS[key])
    if config.optimizer.phase_ratio and idle:
        refusals.add(
            f"Beside optimizer.phase_ratio, {idle} has no effect.",
            f"Leave out {idle}, or add optimizer.phase_ratio=null for a linear warm-up and a polynomial decay.",
        )


def _take_fallback(settings: dict[str, Any], path: str) -> dict[str, Any]:
    """Takes out of `settings` the architecture for a run that has no model to start from."""
    fallback = _take_section(settings, _FALLBACK)
    if others := [key for key in fallback if key not in ARCHITECTURE_KEYS]:
        raise W2vError(f"{path}: {others[0]} is no key of the architecture. Move it out of unless_init_from.")
    return fallback


def _take_section(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): settings.pop(key) for key in list(settings) if key.startswith(prefix)}


def _changes_for_large(config: Config, settings: dict[str, Any], path: str) -> tuple[tuple[str, Any, Any], ...]:
    if others := [key for key in settings if not key.startswith(_OF_A_RECIPE) or key in ARCHITECTURE_KEYS]:
        raise W2vError(f"{path}: {others[0]} cannot depend on the model's size. Move it out of for_large.")
    usual, large = config.flat(), checked_copy(config, settings, f"{path}, for_large").flat() if settings else {}
    return tuple((key, usual[key], large[key]) for key in settings)
