"""What to know before pretraining goes on from trained weights. The figures are those of the published recipes."""

from w2v_xla.config import Config, differences
from w2v_xla.config.limits import rough_parameters

_BASES_GRADIENT_SCALE = 0.1
# Getman et al.'s, for Finnish. The other recipes take 1e-4.
_HIGHEST_BASE_LR, _HIGHEST_LARGE_LR = 6e-4, 3e-4


def settings_warnings(config: Config, trained_with: Config | None) -> list[str]:
    """Warns of settings that do not suit trained weights, but of none that they were `trained_with`."""
    model, optimizer, flat = config.model, config.optimizer, config.flat()
    penalty, is_large_kind = config.loss.feature_penalty_weight, model.extractor_mode == "layer_norm"
    preset = "continue_large" if is_large_kind else "continue_base"
    highest = _HIGHEST_LARGE_LR if model.encoder_embed_dim >= 1024 else _HIGHEST_BASE_LR
    is_trained = model.feature_grad_mult > 0
    faults = {
        "loss.feature_penalty_weight": (
            is_trained and (penalty > 0) == is_large_kind,
            "is Base's way; a feature encoder with layer norms, as XLS-R's, is trained with 0"
            if is_large_kind
            else "leaves a feature encoder of Base's kind free to grow; it is trained with 10",
        ),
        "model.feature_grad_mult": (
            not is_large_kind and model.feature_grad_mult > _BASES_GRADIENT_SCALE,
            f"is Large's way; a feature encoder of Base's kind is trained with {_BASES_GRADIENT_SCALE}",
        ),
        "optimizer.lr": (
            model.encoder_embed_dim >= 512 and optimizer.lr > highest,
            f"may undo what the model has learned; published recipes continue such a model at 0.0001 to {highest:g}",
        ),
        "optimizer.warmup_updates": (
            optimizer.warmup_updates > config.train.max_updates,
            f"is longer than the run, which has train.max_updates={config.train.max_updates}",
        ),
    }
    new = differences(trained_with, config) if trained_with else flat
    found = [f"{key}={flat[key]:g} {fault}." for key, (holds, fault) in faults.items() if holds and key in new]
    if not found:
        return []
    return [f"These settings do not suit {config.init_from}. {' '.join(found)} For its kind, see --config {preset}."]


def missing_parts_warning(config: Config, missing: list[str]) -> str:
    lacks = f"{config.init_from} has no {', '.join(missing)}"
    if not {"quantizer", "target_projection", "prediction_projection"} & set(missing):
        return f"{lacks}. That part starts from random weights."
    return (
        f"{lacks}, as is usual after fine-tuning or data2vec. These parts start from random weights, so the targets "
        "are random at first: validation begins near chance, its fall does not show that the encoder has improved, and "
        "early updates can harm the encoder. Start from a model that has them, or use --config data2vec_continue, "
        "which needs none."
    )


def cold_start_warning(config: Config) -> str | None:
    if config.init_from or rough_parameters(config.model) < 5e8 or config.train.max_updates > 100_000:
        return None
    return (
        f"This large model starts from random weights, and {config.train.max_updates:,} updates are far too few for "
        "that. To continue a released one, add --init-from, such as --init-from facebook/wav2vec2-xls-r-1b."
    )
