"""Pretraining's parts, as the trainer asks for them."""

import logging
from collections.abc import Mapping
from typing import Any

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.data.silence import silence_warning
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.base import Alarm, Figure, Metrics, Objective, Weights
from w2v_xla.objectives.pretraining import continuing, health
from w2v_xla.objectives.pretraining.collater import PretrainingCollater
from w2v_xla.objectives.pretraining.loss import Outputs, Totals, pretraining_loss
from w2v_xla.objectives.pretraining.model import Wav2Vec2

log = logging.getLogger(__name__)


class Pretraining(Objective):
    totals = Totals._fields
    count = "masked_frames"

    def model(self, kernels: Kernels) -> Wav2Vec2:
        return Wav2Vec2(self.config, kernels)

    def collater(self, training: bool = True) -> PretrainingCollater:
        return PretrainingCollater(self.config, training)

    def loss(self, outputs: Outputs, batch: Batch, kernels: Kernels) -> Totals:
        return pretraining_loss(outputs, self.config.model, self.config.loss)

    def schedules(self, updates_done: int) -> dict[str, float]:
        start, floor, decay = self.config.model.latent_temp
        return {"temperature": max(start * decay**updates_done, floor)}

    def score(self, validation: Metrics) -> float | None:
        return None if health.is_collapsed(validation, self.config) else validation["loss"]

    def figures(self) -> list[Figure]:
        model, chance = self.config.model, self.baselines()
        codes = model.latent_groups * model.latent_vars
        return [
            Figure("loss", "Total loss", "loss"),
            Figure(
                "contrastive_loss", "Contrastive loss, nats", "contrastive", level=("chance", chance["chance_loss"])
            ),
            Figure("accuracy", "Accuracy", "accuracy", level=("chance", chance["chance_accuracy"])),
            Figure("code_perplexity", "Code perplexity", "perplexity", ".1f", level=("all codes", codes)),
            Figure("temperature", "Gumbel temperature"),
        ]

    def baselines(self) -> Metrics:
        config = self.config
        return {"chance_loss": health.chance_loss(config), "chance_accuracy": 1 / (config.model.distractors + 1)}

    def alarms(self) -> list[Alarm]:
        return [health.collapse(self.config), health.loss_at_chance(self.config)]

    def warnings(self, data: Mapping[str, Any]) -> list[str]:
        of_settings = (warning(self.config) for warning in (health.batch_size_warning, continuing.cold_start_warning))
        return list(filter(None, [*of_settings, silence_warning(data)]))

    def check_start(self, missing: list[str], head_fault: str | None) -> None:
        start = self.schedules(0)["temperature"]
        log.info(
            f"The Gumbel temperature starts at {start:g}; set the first value of model.latent_temp to change that."
        )
        if missing:
            log.warning(continuing.missing_parts_warning(self.config, missing))

    def warm_start_warnings(self, trained_with: Config | None) -> list[str]:
        return continuing.settings_warnings(self.config, trained_with)

    def export(self, weights: Weights) -> tuple[str, Weights]:
        return "pretrain", weights
