"""Settings: their schema and checks, and loading them from files, presets and fairseq's recipes."""

from w2v_xla.config.data import DataConfig, MaskingConfig
from w2v_xla.config.model import ModelConfig
from w2v_xla.config.schema import Config, differences, with_settings
from w2v_xla.config.training import TrainConfig

__all__ = ["Config", "DataConfig", "MaskingConfig", "ModelConfig", "TrainConfig", "differences", "with_settings"]
