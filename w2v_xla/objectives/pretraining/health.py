"""The ways in which pretraining goes wrong."""

import math

from w2v_xla.config import Config
from w2v_xla.objectives.base import Alarm, Metrics

# Healthy runs go as low as 7 codes per codebook early on.
_COLLAPSED_CODES_PER_CODEBOOK = 2.0
_NEAR_CHANCE = 0.98
_PAPER_LR, _PAPER_BATCH_SECONDS = 5e-4, 5_600


def chance_loss(config: Config) -> float:
    return math.log(config.model.distractors + 1)


def is_collapsed(metrics: Metrics, config: Config) -> bool:
    model, perplexity = config.model, metrics["code_perplexity"]
    if not model.quantize_targets or perplexity is None:
        return False
    return perplexity / model.latent_groups < min(_COLLAPSED_CODES_PER_CODEBOOK, (1 + model.latent_vars) / 2)


def collapse(config: Config) -> Alarm:
    def warning(metrics: Metrics, updates: int) -> str:
        codes = config.model.latent_groups * config.model.latent_vars
        return (
            f"Codebook collapse: code perplexity is {metrics['code_perplexity']:.1f} of {codes} and has been this "
            f"low for {updates:,} updates. Accuracy means nothing now, as negatives equal to the "
            "positive drop out. Start again in a new run_dir, with a lower optimizer.lr, a larger "
            "train.batch_seconds or a higher loss.diversity_weight."
        )

    return Alarm(
        "collapsed",
        config.health.collapse_updates,
        lambda metrics: is_collapsed(metrics, config),
        warning,
        is_final=True,
    )


def loss_at_chance(config: Config) -> Alarm:
    chance = chance_loss(config)

    def is_at_chance(metrics: Metrics) -> bool:
        return not is_collapsed(metrics, config) and metrics["contrastive_loss"] > _NEAR_CHANCE * chance

    def warning(metrics: Metrics, updates: int) -> str:
        return (
            f"Not learning: the contrastive loss is {metrics['contrastive_loss']:.3f} and has been at chance "
            f"({chance:.3f}) for {updates:,} updates. Try another optimizer.lr, or in a new run_dir a larger "
            "train.batch_seconds or model.layer_norm_first=true. Check that the audio is not silence or noise."
        )

    return Alarm("at_chance", config.health.chance_updates, is_at_chance, warning)


def batch_size_warning(config: Config) -> str | None:
    """Warns of a rate too high for the batch, near the paper's size only: small presets train well at 1e-3."""
    lr, seconds = config.optimizer.lr, config.train.batch_seconds
    suggested = _PAPER_LR * math.sqrt(seconds / _PAPER_BATCH_SECONDS)
    if config.model.encoder_embed_dim < 512 or seconds > _PAPER_BATCH_SECONDS / 10 or lr < 3 * suggested:
        return None
    return (
        f"optimizer.lr={lr:g} suits updates of about 1.6 hours of audio, but train.batch_seconds is {seconds:g}. "
        f"Such runs tend to collapse. Try optimizer.lr={suggested:.0e}, "
        "or in a new run_dir a larger train.batch_seconds, which costs no memory."
    )
