"""The one step from what an earlier release stored to what this one would have. Its corpus is data/upgrade's work.

The old names here are spelt out: they must not follow later changes to the package.
"""

import logging
import re
from typing import Any

from w2v_xla.checkpoint.contents import Checkpoint, Progress
from w2v_xla.config import Config

log = logging.getLogger(__name__)

_FIRST_STREAKS = {"collapsed", "at_chance", "skipped"}
_FIRST_SUMS = {
    *("loss", "contrastive_loss", "diversity_loss", "feature_penalty", "accuracy", "code_perplexity"),
    *("prob_perplexity", "masked_frames", "grad_norm", "applied", "updates", "batch_samples", "audio_samples"),
}
# How a name of formats 1 and 2 begins, after the name of Adam's moment, and how it begins now.
_RENAMED = {
    "(feature_encoder|feature_norm|feature_projection|input_quantizer|input_projection)": r"encoder.front_end.\2",
    "mask_embedding": "encoder.mask_embedding",
    "transformer": "encoder.stack",
    "late_steps": "unfrozen_steps",
}
# What the second release's presets for continuing had, and what they have now.
_CORRECTED_PRESETS = {"train.batch_seconds": (3000, 1500), "optimizer.warmup_updates": (7500, 10_000)}


def upgraded_index(index: dict[str, Any], has_checksum: bool) -> dict[str, Any]:
    """Returns the index as this release would have written it. Raises ValueError for one that no release wrote."""
    if not has_checksum and not _has_the_first_releases_form(index):
        raise ValueError("a name or a value in it is not a checkpoint's")
    if index["format"] >= 3:
        return index
    progress = dict(index["progress"])
    progress.pop("attention", None)
    progress = {"release": progress.pop("listing_rules", 2)} | progress
    return index | {"progress": progress, "config": {"ctc.text_rules": 2} | index["config"]}


def upgraded_name(name: str, stored_format: int) -> str:
    """Returns today's name of a tensor of the model, the optimizer or the average."""
    for old, new in _RENAMED.items() if stored_format < 3 else ():
        name = re.sub(rf"^(first_moment\.|second_moment\.|){old}\b", rf"\1{new}", name)
    return name


def upgraded_settings(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the stored settings that a run keeps, where the command that began it now gives other values."""
    if checkpoint.progress.release == 3 and config.objective == "data2vec":  # data2vec_large decayed everything.
        if not config.optimizer.decay_biases_and_norms:
            log.info(f"{config.run_dir} keeps optimizer.decay_biases_and_norms=true, with which its run began.")
        return {"optimizer.decay_biases_and_norms": True}
    if checkpoint.progress.release > 2:
        return {}
    stored, given = checkpoint.config.flat(), config.flat()
    keys = ["ctc.text_rules", *(key for key, pair in _CORRECTED_PRESETS.items() if (stored[key], given[key]) == pair)]
    if given["ctc.freeze_updates"] is None:
        keys += ["ctc.freeze_updates", "ctc.freeze_fraction"]
    # The first release dropped a recipe's subsets, unless task.data gave their folder.
    if stored["data.train"] == config.recipe_notes.data_folder != config.data.train:
        log.warning(
            f"{config.run_dir} holds a run that began on {stored['data.train']} and not on {config.data.train}, and "
            "that run continues. To train on the recipe's subset, set another run_dir."
        )
        keys.append("data.train")
    return {key: stored[key] for key in keys}


def adapt_selection_score(
    score: float | None, metrics: dict[str, Any], config: Config, progress: Progress
) -> float | None:
    """Return `score` on the scale of the run's stored `best_loss`. Before release 4, the WER was not capped at 1."""
    if score is not None and progress.release < 4 and (config.objective, config.ctc.best_by) == ("ctc", "wer"):
        return metrics["wer"] + 1e-7 * metrics["cer"]
    return score


def _has_the_first_releases_form(index: dict[str, Any]) -> bool:
    """Checks the form of an index, which is all that can be checked: the first release wrote no checksum."""
    progress = index["progress"]
    counts = [progress["update"], progress["best_update"] or 0, *progress["streaks"].values()]
    return (
        (index.keys(), index["format"]) == ({"format", "files", "progress", "config"}, 1)
        and {"model", "optimizer"} <= index["files"].keys() <= {"model", "optimizer", "ema"}
        and all(type(count) is int and count >= 0 for count in counts)
        and re.fullmatch("[0-9a-f]{16}", progress["corpus"]) is not None
        and progress["streaks"].keys() == _FIRST_STREAKS
        and progress["interval"].keys() <= _FIRST_SUMS
    )
