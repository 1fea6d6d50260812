"""data2vec's parts, as the trainer asks for them."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.data.silence import silence_warning
from w2v_xla.errors import W2vError
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.base import Alarm, Figure, Metrics, Objective, Weights, encoder_of
from w2v_xla.objectives.data2vec import health
from w2v_xla.objectives.data2vec.collater import Data2VecCollater
from w2v_xla.objectives.data2vec.loss import Totals, data2vec_loss
from w2v_xla.objectives.data2vec.model import Data2Vec, Outputs, settings_of
from w2v_xla.torch_private import foreach

log = logging.getLogger(__name__)

_STUDENT, _TEACHER, _DECODER = "encoder.stack.", "teacher.", "decoder."


class Data2VecObjective(Objective):
    totals = Totals._fields
    count = "masked_frames"

    def __init__(self, config: Config):
        super().__init__(config)
        self.settings = settings_of(config)
        masking, width, groups = config.masking, self.settings.decoder_dim, config.model.conv_pos_groups
        if masking.mask_selection != "static" or masking.no_mask_overlap:
            raise W2vError(
                "data2vec masks spans of one length, which may overlap. "
                "Leave out masking.mask_selection and masking.no_mask_overlap."
            )
        if not 0 < masking.mask_prob < 1:
            raise W2vError(
                "masking.mask_prob is the share of frames that data2vec masks, so it must be between 0 and 1, "
                f"such as 0.5; got {masking.mask_prob:g}"
            )
        if width and width % groups:
            raise W2vError(f"data2vec.decoder_dim must be a multiple of model.conv_pos_groups, {groups}; got {width}")

    def model(self, kernels: Kernels) -> Data2Vec:
        return Data2Vec(self.config, kernels)

    def collater(self, training: bool = True) -> Data2VecCollater:
        return Data2VecCollater(self.config, training)

    def loss(self, outputs: Outputs, batch: Batch, kernels: Kernels) -> Totals:
        return data2vec_loss(outputs)

    def schedules(self, updates_done: int) -> dict[str, float]:
        config, (first, last) = self.config, self.settings.teacher_decay
        updates = self.settings.teacher_decay_updates or config.optimizer.decay_updates or config.train.max_updates
        return {"teacher_decay": first + (last - first) * min(1, (updates_done + 1) / updates)}

    def after_update(self, state: Mapping[str, Tensor], applied: Tensor, **schedules: Tensor) -> None:
        names = [name.removeprefix(_TEACHER) for name in state if name.startswith(_TEACHER)]
        teacher, student = ([state[prefix + name] for name in names] for prefix in (_TEACHER, _STUDENT))
        foreach.lerp_(teacher, student, [applied * (1 - schedules["teacher_decay"])] * len(names))

    def taken_over(self, trained: Weights, source: Config, new: Callable[[], Weights]) -> Weights:
        """The teacher starts as the student, unless the source has one. Its decoder is kept if it fits."""
        stack = {name: weight for name, weight in trained.items() if name.startswith(_STUDENT)}
        kept = {_TEACHER + name.removeprefix(_STUDENT): weight for name, weight in stack.items()}
        kept |= encoder_of(trained)
        if source.objective != self.config.objective:
            return kept
        theirs, ours = ({name: x.shape for name, x in each.items()} for each in (trained, new()))
        return {name: weight for name, weight in trained.items() if theirs == ours or not name.startswith(_DECODER)}

    def check_start(self, missing: list[str], head_fault: str | None) -> None:
        log.info("The decoder is new." if "decoder" in missing else "Its teacher and its decoder are kept.")

    def warm_start_warnings(self, trained_with: Config | None) -> list[str]:
        return health.rate_warnings(self.config, trained_with)

    def warnings(self, data: Mapping[str, Any]) -> list[str]:
        return list(filter(None, [silence_warning(data)]))

    def start_notes(self) -> list[str]:
        masks, share = self.settings.masks, self.config.masking.mask_prob
        return [f"Masks       {masks} of each clip, each over {share:.0%} of its frames"]

    def figures(self) -> list[Figure]:
        return [
            Figure("loss", "Loss", "loss"),
            Figure("target_std", "Spread of the targets", "targets", level=("collapse", health.LEAST_TARGET_STD)),
            Figure("prediction_std", "Spread of the predictions", "predictions", from_zero=True),
            Figure("teacher_decay", "Teacher's decay", form=".5f"),
        ]

    def alarms(self) -> list[Alarm]:
        return health.alarms(self.config)

    def score(self, validation: Metrics) -> None:
        """No checkpoint is the best: each is scored against its own teacher, and poorer targets are easier."""
        return None

    def result_lines(self, results: Metrics) -> list[str]:
        caution = "This loss is against the model's own teacher, and ranks no models. Probe or fine-tune them for that."
        return [*super().result_lines(results), caution]

    def export(self, weights: Weights) -> tuple[str, Weights]:
        return "pretrain", encoder_of(weights)
