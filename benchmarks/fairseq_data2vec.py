"""fairseq's own data2vec 2.0, on wav2vec 2.0's encoder. It runs in fairseq's environment, with timm and scikit-learn.

No release of fairseq has this model, so PYTHONPATH must name a copy of fairseq's source, as of commit 3d262bb.
"""

from pathlib import Path
from typing import Any

import fairseq
import torch
from examples.data2vec.models.data2vec2 import Data2VecMultiConfig
from examples.data2vec.models.modalities.audio import AudioEncoder
from fairseq.criterions.model_criterion import ModelCriterionConfig
from fairseq.models.wav2vec.wav2vec2 import make_conv_pos
from fairseq.modules import TransposeLast
from fairseq.optim.lr_scheduler.cosine_lr_scheduler import CosineLRScheduleConfig
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

from benchmarks.fairseq_trainer import SCHEMAS, make_trainer

RECIPE = Path(fairseq.__file__).parent.parent / "examples/data2vec/config/v2/base_audio_only_task.yaml"


def data2vec_trainer(changes: dict[str, Any], device: str = "cpu", positional_taps: int = 128) -> Trainer:
    """The published Base recipe, with one positional convolution in place of five, and without ALiBi or LayerDrop."""
    make_encoder = AudioEncoder.__init__

    def with_stock_positions(encoder: AudioEncoder, settings: Any, width: int, *arguments: Any) -> None:
        make_encoder(encoder, settings, width, *arguments)
        conv = make_conv_pos(width, positional_taps, settings.conv_pos_groups)
        encoder.relative_positional_encoder = torch.nn.Sequential(TransposeLast(), conv, TransposeLast())

    AudioEncoder.__init__ = with_stock_positions
    SCHEMAS.update(model=Data2VecMultiConfig, criterion=ModelCriterionConfig, lr_scheduler=CosineLRScheduleConfig)
    shared = {
        "common": {"fp16": False, "user_dir": None, "tpu": device != "cpu", "cpu": device == "cpu"},
        "task": {"data": "unused", "precompute_mask_config": None},
        "distributed_training": {"distributed_world_size": 1},
        "model": {"layerdrop": 0.0, "log_norms": False, "modalities": {"audio": {"use_alibi_encoder": False}}},
    }
    return make_trainer(OmegaConf.load(RECIPE), shared, changes)
