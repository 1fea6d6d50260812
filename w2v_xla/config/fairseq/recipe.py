"""Translates fairseq's recipes into ours.

Whatever decides the starting weights, the data or the size of an update there is honoured or refused.
"""

import ast
import logging
import re
from collections.abc import Mapping
from typing import Any

from w2v_xla import storage
from w2v_xla.config.build import DEFAULTS, TEXT_KEYS, refuse_placeholders
from w2v_xla.config.data import DataConfig, Sources
from w2v_xla.config.fairseq import keys
from w2v_xla.config.fairseq.finetuning import FINE_TUNING, UNREAD, fine_tuning_settings, is_fine_tuning
from w2v_xla.config.fairseq.start import START_KEYS, recipe_start
from w2v_xla.config.refusals import Refusals
from w2v_xla.config.schema import RecipeNotes
from w2v_xla.config.setting import suggest_key
from w2v_xla.config.training import TrainConfig
from w2v_xla.errors import W2vError, nearest

log = logging.getLogger(__name__)

_SECTIONS = ("task", "criterion", "dataset", "optimization", "lr_scheduler", "distributed_training", "common")
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
RECIPE_TEXT_KEYS = TEXT_KEYS | set(keys.PATH_KEYS)


def is_recipe(settings: Mapping[str, Any]) -> bool:
    """Tells whether the settings are a fairseq recipe. A stray key of fairseq's in a config of ours is not enough."""
    return "model._name" in settings or len({key.partition(".")[0] for key in settings} & set(_SECTIONS)) > 2


def dialect_of(settings: Mapping[str, Any]) -> keys.Dialect:
    return FINE_TUNING if is_fine_tuning(settings) else keys.PRETRAINING


def refuse_fairseqs_keys(settings: Mapping[str, Any], origin: str) -> None:
    """Raises an error for a key of fairseq's in a config of ours, naming our key for it if there is one."""
    limits = dialect_of(settings).limits
    for key in (key for key in settings if key not in DEFAULTS):
        refuse_unsupported({key: settings[key]}, limits, origin)
        if ours := FINE_TUNING.renamed.get(key) or FINE_TUNING.derived.get(key):
            fix = f"The nearest valid one is {ours}."
        elif key in limits or key in keys.ANNOUNCED or key.partition(".")[0] in _SECTIONS:
            fix = "It has no counterpart here: leave it out."
        else:
            continue
        raise W2vError(f"{origin}: {key} is a key of fairseq's, and the config is not a fairseq recipe. {fix}")


def reject_aliased_overrides(overrides: Mapping[str, Any], dialect: keys.Dialect, origin: str) -> None:
    """Raise W2vError if `overrides` set one value by both fairseq's key and ours, as only ours would count."""
    aliases = dialect.renamed | {"optimization.lr": "optimizer.lr"}
    for key, own_key in aliases.items():
        if key in keys.PATH_KEYS:  # checkpoint.save_dir also says where fairseq would resume from.
            continue
        if overrides.get(key) is not None and overrides.get(own_key, overrides[key]) != overrides[key]:
            raise W2vError(f"{origin}: {key} and {own_key} are one setting, and have two values. Remove one.")


def read_recipe(stated: Mapping[str, Any], origin: str, data: Sources = None) -> tuple[dict[str, Any], RecipeNotes]:
    """Returns our settings for what the recipe states, and the notes that only a new run has to act on.

    The settings go over the dialect's defaults. Our own keys pass through. `data` stands in for a missing task.data.
    """
    dialect, refusals = dialect_of(stated), Refusals()
    fine_tunes = dialect is FINE_TUNING
    filled, unread = _resolve_references(stated), UNREAD if fine_tunes else ()
    stated = dialect.implied | {key: value for key, value in filled.items() if value is not None and key not in unread}
    recipe = {key: value for key, value in stated.items() if value != "???"}
    refuse_unsupported(recipe, dialect.limits, origin)
    precomputed = keys.PRECOMPUTED if recipe.get("task.precompute_mask_indices") else {}
    read = [*dialect.renamed, *dialect.derived, *dialect.limits, *precomputed]
    refuse_placeholders({key: recipe[key] for key in recipe if key in read or key in DEFAULTS}, origin)
    _check_unread_keys(recipe, read, dialect, origin)

    own = {key: value for key, value in recipe.items() if key in DEFAULTS and key not in keys.RENAMED}
    if isinstance(own.get("optimizer.lr"), list):  # fairseq's copy of optimization.lr
        del own["optimizer.lr"]
    settings = {ours: recipe[key] for key, ours in precomputed.items() if key in recipe}
    settings |= renamed_settings(recipe, dialect) | _derived(recipe, origin)
    settings |= (fine_tuning_settings if fine_tunes else loss_weights)(recipe, origin)
    for key in ("train.max_updates", "optimizer.decay_updates"):
        if settings.get(key) == 0:  # In fairseq, 0 means that it is not set.
            del settings[key]

    unfilled = [key for key, value in stated.items() if value == "???" and key in read and key != "task.data"]
    init_from, unmet_start = recipe_start(recipe, unfilled)
    folder = own.pop("data.train", None) or recipe.get("task.data") or data
    settings |= {"init_from": init_from} if init_from else {}
    if isinstance(folder, list):
        settings["data.train"], folder = folder, None
        _refuse_subsets(recipe, "data.train is a list", refusals)
    settings |= (_data_settings(recipe, str(folder), refusals) if folder else {}) | own
    if recipe.get("dataset.disable_validation") and "data.valid" not in own:
        settings["data.valid"] = ""
    _refuse_unfollowed(recipe, dialect, origin, refusals)
    _refuse_omissions(recipe, settings, origin, refusals)
    unfilled = [
        key for key in unfilled if key not in START_KEYS and (dialect.derived | dialect.renamed).get(key) not in own
    ]
    unmet_start = unmet_start and f"{origin}: {unmet_start}"
    notes = RecipeNotes(unmet_start, init_from, tuple(unfilled), folder or None, fine_tunes, refusals=refusals.found)
    return settings, notes


def _resolve_references(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each value that is just ${another.key} with that key's value. Nothing is evaluated."""

    def value_of(key: str, depth: int = 0) -> Any:
        value = recipe[key]
        match = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
        return value_of(match[1], depth + 1) if match and match[1] in recipe and depth < 8 else value

    return {key: value_of(key) for key in recipe}


def _check_unread_keys(recipe: Mapping[str, Any], read: list[str], dialect: keys.Dialect, origin: str) -> None:
    """Refuses the keys that fairseq does not have, and lists those that have no effect."""
    known = [*read, *dialect.announced]
    ignored = [key for key in recipe if key not in known and key not in DEFAULTS]
    for key in ignored:
        section, _, name = key.partition(".")
        siblings = [each.partition(".")[2] for each in known if each.startswith(f"{section}.")]
        is_typo = key not in keys.LOOK_ALIKES and nearest(name, siblings, cutoff=0.88)
        if not key.startswith(dialect.ignored) and (section not in keys.IGNORED_SECTIONS or is_typo):
            raise W2vError(f"{origin}: {key} is not supported. {suggest_key(key, [*known, *DEFAULTS])}")
    if ignored:
        log.info(f"{origin} is a fairseq recipe. These keys mean nothing here: {', '.join(ignored)}.")


def _refuse_unfollowed(recipe: Mapping[str, Any], dialect: keys.Dialect, origin: str, refusals: Refusals) -> None:
    if others := [str(entry) for entry in _as_list(recipe.get("defaults")) if _merges_a_file(entry)]:
        refusals.add(
            f"{origin}: Hydra would merge in {', '.join(others)} (defaults). Only this one file is read here.",
            "Copy their settings into it and add defaults=null, or give the .hydra/config.yaml of a run of fairseq's.",
        )
    for key, (neutral, instead) in dialect.announced.items():
        if recipe.get(key, neutral) == neutral:
            continue
        cause = f"{origin}: {key}={recipe[key]} is not followed: {instead}."
        if _only_warns(key, recipe):
            log.warning(cause)
        else:
            refusals.add(cause, f"To train so, add {key}=null.")


def _only_warns(key: str, recipe: Mapping[str, Any]) -> bool:
    if key == "dataset.batch_size":  # In fairseq's Large recipe, it leaves a batch of whole crops as it is.
        rows, crop, tokens = (recipe.get(each, 0) for each in (key, "task.max_sample_size", "dataset.max_tokens"))
        are_counts = all(isinstance(each, int | float) and each > 0 for each in (rows, crop, tokens))
        return are_counts and rows >= tokens // crop
    if key == "checkpoint.keep_best_checkpoints":
        return recipe[key] in (0, 1)
    return key in keys.WARN_ONLY or (key.startswith("ema.") and not recipe.get("ema.store_ema"))


def _merges_a_file(entry: Any) -> bool:
    """Tells whether an entry of Hydra's `defaults` would merge in settings from another file."""
    if isinstance(entry, dict):
        return any(choice is not None and "hydra/" not in str(group) for group, choice in entry.items())
    return entry not in (None, "_self_", [])


def _refuse_omissions(recipe: Mapping[str, Any], settings: Mapping[str, Any], origin: str, refusals: Refusals) -> None:
    """Adds a refusal for each key that the recipe omits and whose default in fairseq cannot be followed here."""
    world_size = "distributed_training.distributed_world_size"
    if world_size not in recipe and "train.batch_seconds" not in recipe:
        refusals.add(
            f"{origin} has no {world_size}. It is taken as 1, where fairseq would count the machine's GPUs.",
            f"It sets the size of an update, so add {world_size}=N with the number that the recipe is meant for.",
            devices=2,
        )
    if "data.max_samples" not in settings:
        refusals.add(
            f"{origin} has no task.max_sample_size. Clips are cropped to {DataConfig.max_samples:,} samples, "
            "where fairseq would take them whole.",
            "Add task.max_sample_size=N with the longest crop that you want.",
        )
    if "train.max_updates" not in settings:
        refusals.add(
            f"{origin} sets no optimization.max_update. The run ends at update {TrainConfig.max_updates:,}.",
            "Add optimization.max_update=N with the length that you want.",
        )
    if "lr_scheduler._name" not in recipe:
        refusals.add(
            f"{origin} has no lr_scheduler._name. The rate decays, where fairseq would hold it fixed.",
            "Name the schedule. For a fixed rate, add lr_scheduler._name=polynomial_decay "
            f"lr_scheduler.end_learning_rate={settings['optimizer.lr']}",
        )
    if "dataset.required_batch_size_multiple" not in recipe:
        log.info("A micro-batch holds as many rows as fit. fairseq rounds more than 8 down to a multiple of 8.")


def refuse_unsupported(settings: Mapping[str, Any], limits: Mapping[str, Any], origin: str) -> None:
    for key, supported in limits.items():
        choices = supported if isinstance(supported, tuple) else (supported,)
        if settings.get(key) not in (*choices, None):
            only = " and ".join(map(str, choices))
            raise W2vError(f"{origin}: {key}={settings[key]} is not supported; w2v_xla implements only {only}.")


def renamed_settings(settings: Mapping[str, Any], dialect: keys.Dialect = keys.PRETRAINING) -> dict[str, Any]:
    renamed = {ours: settings[key] for key, ours in dialect.renamed.items() if settings.get(key) is not None}
    lists = ("model.latent_temp", "optimizer.betas", "optimizer.phase_ratio")
    return renamed | {key: _as_list(renamed[key]) for key in lists if key in renamed}


def loss_weights(settings: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Returns our two loss weights from fairseq's list, which has one for each extra loss or one for all."""
    weights = _as_list(settings.get("criterion.loss_weights") or 0)
    if len(weights) > 2:
        raise W2vError(f"{origin}: criterion.loss_weights must be [diversity, feature penalty]; got {weights}.")
    return {"loss.diversity_weight": weights[0], "loss.feature_penalty_weight": weights[-1]}


def _derived(recipe: Mapping[str, Any], origin: str) -> dict[str, Any]:
    def number(key: str, default: float | None = None) -> float:
        values = _as_list(recipe.get(key, default))
        if len(values) != 1 or not isinstance(values[0], int | float) or not 0 < values[0] < 1e100:
            raise W2vError(f"{origin}: {key} must be one number above 0; got {recipe.get(key)!r}.")
        return values[0]

    device_seconds = number("dataset.max_tokens") / number("task.sample_rate", 16_000)
    micro_batches = number("distributed_training.distributed_world_size", 1) * number("optimization.update_freq", 1)
    settings: dict[str, Any] = {
        "train.device_batch_seconds": device_seconds,
        "train.batch_seconds": device_seconds * micro_batches,
        "optimizer.lr": number("lr_scheduler.lr" if "lr_scheduler.lr" in recipe else "optimization.lr"),
        "data.fit": "pad" if recipe.get("task.enable_padding") else "crop",
        # fairseq's default, but not with padding, where one short clip would unmask all the others.
        "masking.require_same_masks": recipe.get("model.require_same_masks", not recipe.get("task.enable_padding")),
    }
    if recipe.get("task.num_batch_buckets"):
        settings["data.num_buckets"] = recipe["task.num_batch_buckets"]
    for key in ("checkpoint.keep_interval_updates", "checkpoint.keep_interval_updates_pattern"):
        if recipe.get(key, -1) not in (-1, 0):
            settings[keys.DERIVED[key]] = recipe[key]
    is_pruned = "checkpoint.keep_last" in settings or "checkpoint.keep_last" in recipe
    if not is_pruned and recipe.get("checkpoint.save_interval_updates"):  # Then fairseq keeps every one.
        settings["checkpoint.keep_every_updates"] = recipe["checkpoint.save_interval_updates"]
    for device in ("cpu", "tpu"):
        if recipe.get(f"common.{device}"):
            settings["device"] = device
    if recipe.get("ema.store_ema"):
        settings["optimizer.ema_decay"] = recipe.get("ema.ema_decay", 0.9999)
    return settings


def _data_settings(recipe: Mapping[str, Any], folder: str, refusals: Refusals) -> dict[str, Any]:
    """Returns data.train and data.valid for the subsets in `folder`. Those called train and valid need no naming."""
    settings = {"data.train": folder}
    if storage.is_file(folder):
        _refuse_subsets(recipe, f"{folder} is a file and not a folder", refusals, given=folder)
        return settings
    for split, subset in _subsets(recipe).items():
        if subset != split:
            settings[f"data.{split}"] = storage.join(folder, f"{subset}.tsv")
    moved_from_folder = settings["data.train"] != folder and "data.valid" not in settings
    if moved_from_folder and storage.is_file(valid := storage.join(folder, "valid.tsv")):
        settings["data.valid"] = valid
    first, *others = _subsets(recipe)["valid"].split(",")
    if others and _validates_on_subsets(recipe):
        pooled = "The validation subsets are scored as one. fairseq chooses its best checkpoint by the first alone."
        if any("test" in name.lower() for name in others):
            fix = f"So that no test set chooses it, add dataset.valid_subset={first}, and score the rest with w2v-eval."
            refusals.add(pooled, fix)
        else:
            log.info(pooled)
    return settings


def _refuse_subsets(recipe: Mapping[str, Any], reason: str, refusals: Refusals, given: str = "") -> None:
    """Adds a refusal for each named subset when the data is no folder. `given` is the manifest in its place, if any."""
    train, valid = _subsets(recipe).values()
    if train != "train" and not f"/{given}".endswith(f"/{train}.tsv"):
        refusals.add(
            f"dataset.train_subset={train} is not followed, as {reason}.",
            "Give the subset's folder as task.data, or add dataset.train_subset=null to train on what is named.",
        )
    if valid != "valid" and _validates_on_subsets(recipe):
        refusals.add(
            f"dataset.valid_subset={valid} is not followed, as {reason}.",
            "Give the subset's folder as task.data, or name its manifest with data.valid=FILE.",
        )


def _subsets(recipe: Mapping[str, Any]) -> dict[str, str]:
    return {split: str(recipe.get(f"dataset.{split}_subset", split)) for split in ("train", "valid")}


def _validates_on_subsets(recipe: Mapping[str, Any]) -> bool:
    return "data.valid" not in recipe and not recipe.get("dataset.disable_validation")


def _as_list(value: Any) -> list[Any]:
    """Returns the value as a list, parsing one that fairseq wrote as text, such as "(0.9,0.98)"."""
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [value]
    return list(value) if isinstance(value, list | tuple) and value else [value]
