"""Pretrain and fine-tune wav2vec 2.0 on TPUs and GPUs. The names in __all__ are public; see docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from w2v_xla.config import Config
from w2v_xla.errors import W2vError

__all__ = [
    "Alignment",
    "Config",
    "PretrainedModel",
    "TrainResult",
    "Transcript",
    "Utterance",
    "W2vError",
    "Word",
    "convert_model",
    "index_put",
    "load_config",
    "load_model",
    "train",
]

# These load when they are first used. Importing torch takes seconds, which --help and a typo should not wait for.
if TYPE_CHECKING:
    from w2v_xla.api import (
        Alignment,
        PretrainedModel,
        TrainResult,
        Transcript,
        Utterance,
        Word,
        convert_model,
        index_put,
        load_model,
        train,
    )
    from w2v_xla.config.loading import load_config
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            home = "config.loading" if name == "load_config" else "api"
            return getattr(importlib.import_module(f"w2v_xla.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
