"""The settings of wav2vec 2.0's loss. Those of its quantizer and negatives are under `model`, as in fairseq."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting

_OF_THE_MODEL = (
    *("model.logit_temp", "model.num_negatives", "model.cross_sample_negatives", "model.codebook_negatives"),
    "model.negatives_from_everywhere",
)


@dataclass
class LossConfig(Section):
    section = "loss"

    diversity_weight: float = setting(0.1, "Of the term that spreads the use of codes.")
    feature_penalty_weight: float = setting(10.0, "Of the features' mean square.")

    def scoring_keys(self) -> tuple[str, ...]:
        return (*super().scoring_keys(), *_OF_THE_MODEL)

    def check(self) -> None:
        Checks("loss.", self).at_least(0, "diversity_weight", "feature_penalty_weight")
