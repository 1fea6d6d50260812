"""The ways in which data2vec goes wrong."""

from w2v_xla.config import Config
from w2v_xla.objectives.base import Alarm, Metrics

LEAST_TARGET_STD, LEAST_PREDICTION_STD = 0.1, 0.01  # fairseq's
_HIGHEST_WARM_LR = 3e-4


def alarms(config: Config) -> list[Alarm]:
    def collapse(name: str, least: float, patience: int) -> Alarm:
        def warning(metrics: Metrics, updates: int) -> str:
            return (
                f"Collapse: the {name}s are nearly the same for every frame. Their spread is {metrics[key]:.3f}, and "
                f"has been under {least} for {updates:,} updates. Start again in a new run_dir, with a lower "
                "optimizer.lr or a higher data2vec.teacher_decay, and check that the audio is not silence."
            )

        key = f"{name}_std"
        return Alarm(f"flat_{name}s", patience, lambda metrics: metrics[key] < least, warning, is_final=True)

    return [
        collapse("target", LEAST_TARGET_STD, config.health.collapse_updates),
        # A new decoder first learns to predict the mean, which is zero, so this one waits for longer.
        collapse("prediction", LEAST_PREDICTION_STD, config.health.chance_updates),
    ]


def rate_warnings(config: Config, trained_with: Config | None) -> list[str]:
    """Warns of a rate that suits only a new model, unless the weights were `trained_with` it."""
    lr = config.optimizer.lr
    if (
        config.model.encoder_embed_dim < 512
        or lr <= _HIGHEST_WARM_LR
        or (trained_with and trained_with.optimizer.lr == lr)
    ):
        return []
    return [f"optimizer.lr={lr:g} may undo what {config.init_from} has learned. See --config data2vec_continue."]
