"""Reads the keys of fairseq's CTC fine-tuning that its pretraining lacks, or that mean something else there."""

from collections.abc import Mapping
from typing import Any

from w2v_xla.config.fairseq import keys
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.errors import W2vError

_NAMES = {"model._name": "wav2vec_ctc", "task._name": "audio_finetuning", "criterion._name": "ctc"}
_STAGES = tuple(f"lr_scheduler.{stage}_steps" for stage in ("warmup", "hold", "decay"))
_BEST_BY = {"wer": "wer", "raw_wer": "wer", "uer": "cer", "loss": "loss", "nll_loss": "loss"}
_GREEDY = "validation decodes greedily, and only w2v-eval --lm takes a language model"
_NOT_SHARED = ("criterion.infonce", "optimization.sentence_avg", "task.labels", "checkpoint.best_checkpoint_metric")


def _shared(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in _NOT_SHARED}


FINE_TUNING = keys.Dialect(
    renamed=keys.RENAMED
    | {
        "model.layerdrop": "model.encoder_layerdrop",
        "model.final_dropout": "ctc.final_dropout",
        "model.freeze_finetune_updates": "ctc.freeze_updates",
        "lr_scheduler.phase_ratio": "optimizer.phase_ratio",
        "lr_scheduler.init_lr_scale": "optimizer.init_lr_scale",
        "lr_scheduler.final_lr_scale": "optimizer.final_lr_scale",
    },
    derived=keys.DERIVED
    | dict.fromkeys((*_STAGES, "lr_scheduler.max_update"), "optimizer.phase_ratio")
    | {
        "model.w2v_path": "init_from",
        "model.apply_mask": "masking.mask_prob",
        "checkpoint.best_checkpoint_metric": "ctc.best_by",
    },
    limits=_shared(keys.PRETRAINING.limits)
    | _NAMES
    | {
        "lr_scheduler._name": ("tri_stage", "polynomial_decay"),
        "task.labels": ("ltr", "phn"),
        "task.autoregressive": False,
        "criterion.post_process": ("letter", "none"),
        "model.no_pretrained_weights": False,
        "model.blank_weight": 0,
    },
    announced=_shared(keys.ANNOUNCED)
    | {
        "optimization.sentence_avg": (True, "gradients are divided by the number of clips, not of letters"),
        "criterion.zero_infinity": (True, "a clip that is too short for its text is left out"),
        "criterion.wer_kenlm_model": (None, _GREEDY),
        "criterion.wer_args": (None, _GREEDY),
    },
    ignored=(
        *keys.IGNORED,
        *("task.eval_", "criterion.wer_", "criterion.sentence_avg", "model.blank_mode", "model.w2v_args"),
        *("model.normalize", "model.data", "model.ddp_backend", "model.offload_activations", "model.min_params_to"),
    ),
    defaults={key: value for key, value in keys.FAIRSEQ_DEFAULTS.items() if key not in ARCHITECTURE_KEYS}
    | {
        "model.dropout": 0.0,
        "model.attention_dropout": 0.0,
        "model.feature_grad_mult": 0.0,
        "masking.mask_prob": 0.5,
        "optimizer.final_lr_scale": 0.01,
        "train.validate_every": 1_000,  # fairseq validates by epochs.
    },
    implied={"optimization.sentence_avg": False, "model.w2v_path": "???"},
)
# The architecture is the starting model's, whatever these say.
UNREAD = ("model.conv_feature_layers", "model.encoder_embed_dim")


def is_fine_tuning(recipe: Mapping[str, Any]) -> bool:
    return any(recipe.get(key) == name for key, name in _NAMES.items())


def fine_tuning_settings(recipe: Mapping[str, Any], origin: str) -> dict[str, Any]:
    metric = str(recipe.get("checkpoint.best_checkpoint_metric", "loss"))
    if metric not in _BEST_BY:
        raise W2vError(f"{origin}: checkpoint.best_checkpoint_metric={metric} is not supported. Use wer, uer or loss.")
    settings: dict[str, Any] = {"objective": "ctc", "ctc.best_by": _BEST_BY[metric], "data.fit": "pad"}
    settings["ctc.labels"] = "symbols" if recipe.get("task.labels") == "phn" else "letters"
    settings["data.max_samples"] = recipe.get("task.max_sample_size", recipe["dataset.max_tokens"])
    # A bucket's lengths differ more than those of fairseq's batches, so thinning would unmask much more.
    settings["masking.require_same_masks"] = recipe.get("model.require_same_masks", False)
    if not recipe.get("model.apply_mask"):
        settings |= {"masking.mask_prob": 0.0, "masking.mask_channel_prob": 0.0}
    if recipe.get("lr_scheduler._name") == "tri_stage" and "lr_scheduler.phase_ratio" not in recipe:
        stages = [recipe.get(key, 0) for key in _STAGES]
        if not all(isinstance(steps, int) for steps in stages) or sum(stages) <= 0:
            raise W2vError(f"{origin}: tri_stage needs lr_scheduler.phase_ratio, or counts for {', '.join(_STAGES)}.")
        settings["optimizer.phase_ratio"] = [steps / sum(stages) for steps in stages]
        settings["optimizer.decay_updates"] = sum(stages)
    return settings
