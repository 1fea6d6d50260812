"""Builds fairseq's own trainer from a recipe. It runs in fairseq's environment."""

from typing import Any

from fairseq import tasks
from fairseq.criterions.ctc import CtcCriterionConfig
from fairseq.criterions.wav2vec_criterion import Wav2VecCriterionConfig
from fairseq.dataclass.configs import FairseqConfig
from fairseq.models.wav2vec import Wav2Vec2Config
from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig
from fairseq.optim.adam import FairseqAdamConfig
from fairseq.optim.lr_scheduler.polynomial_decay_schedule import PolynomialDecayLRScheduleConfig
from fairseq.optim.lr_scheduler.tri_stage_lr_scheduler import TriStageLRScheduleConfig
from fairseq.tasks.audio_finetuning import AudioFinetuningConfig
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

SCHEMAS = {
    "model": Wav2Vec2Config,
    "task": AudioPretrainingConfig,
    "criterion": Wav2VecCriterionConfig,
    "optimizer": FairseqAdamConfig,
    "lr_scheduler": PolynomialDecayLRScheduleConfig,
}
CTC_SCHEMAS = {
    "model": Wav2Vec2CtcConfig,
    "task": AudioFinetuningConfig,
    "criterion": CtcCriterionConfig,
    "lr_scheduler": TriStageLRScheduleConfig,
}


def whole_config(*recipes: Any) -> Any:
    """Every key of the schema. Later recipes override earlier ones."""

    def defaults(schema: type) -> Any:
        return OmegaConf.to_container(OmegaConf.structured(schema), enum_to_str=True)

    return OmegaConf.merge(defaults(FairseqConfig) | {key: defaults(s) for key, s in SCHEMAS.items()}, *recipes)


def make_trainer(*recipes: Any) -> Trainer:
    cfg = whole_config(*recipes)
    task = tasks.setup_task(cfg.task)
    trainer = Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))
    trainer.lr_step_begin_epoch(1)
    return trainer
