"""Finds the weights that fairseq would start a recipe from."""

from collections.abc import Mapping
from typing import Any

from w2v_xla import storage
from w2v_xla.config.fairseq.keys import RESETS
from w2v_xla.errors import shell

_LAST = "checkpoint_last.pt"
START_KEYS = ("checkpoint.finetune_from_model", "checkpoint.restore_file", "checkpoint.continue_once", "model.w2v_path")


def recipe_start(recipe: Mapping[str, Any], unfilled: list[str]) -> tuple[str | None, str | None]:
    """Returns the recipe's init_from and, if fairseq would start otherwise, why a new run needs --init-from."""
    init_from = recipe.get("checkpoint.finetune_from_model") or recipe.get("model.w2v_path")
    restored = recipe.get("checkpoint.restore_file", _LAST)
    if keys := [key for key in unfilled if key in START_KEYS]:
        return init_from, f"{keys[0]} is ???, to be filled in. Name the model to start from with --init-from MODEL."
    if restored != _LAST:
        if all(recipe.get(key) is True for key in RESETS):
            return str(restored), None
        return init_from, _cannot_continue(str(restored), "checkpoint.restore_file")
    if last := _last_checkpoint(recipe):
        return init_from, _cannot_continue(last, "checkpoint.save_dir")
    if first := recipe.get("checkpoint.continue_once"):
        return init_from, _cannot_continue(str(first), "checkpoint.continue_once")
    return init_from, None


def _last_checkpoint(recipe: Mapping[str, Any]) -> str | None:
    """Returns the checkpoint_last.pt that fairseq would find, whose save_dir is relative to Hydra's run folder."""
    folder = storage.join(str(recipe.get("hydra.run.dir", ".")), str(recipe.get("checkpoint.save_dir", "checkpoints")))
    name = f"checkpoint_last{recipe.get('checkpoint.checkpoint_suffix', '')}.pt"
    places = [folder.removeprefix("./"), *filter(None, [recipe.get("checkpoint.save_dir"), recipe.get("run_dir")])]
    return next((path for place in places if storage.is_file(path := storage.join(str(place), name))), None)


def _cannot_continue(path: str, origin: str) -> str:
    return (
        f"fairseq would continue from {path} ({origin}), with its optimizer and its count of updates, which w2v_xla "
        f"cannot take over. To start from its weights at update 0, add: --init-from {shell(path)}"
    )
