"""MMS in transformers, where it is wav2vec 2.0 with `adapter_attn_dim`. Without adapters it is of that family."""

from typing import Any, ClassVar

from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.families.base import Json
from w2v_xla.families.wav2vec2.family import Wav2Vec2Family

_OURS, _THEIRS = "encoder.stack.layers.{}.adapter", "encoder.layers.{}.adapter_layer"


class MmsFamily(Wav2Vec2Family):
    title, stack = "MMS", "mms"

    weights: ClassVar = [
        *Wav2Vec2Family.weights,
        (f"{_OURS}.norm", f"{_THEIRS}.norm"),
        (f"{_OURS}.down", f"{_THEIRS}.linear_1"),
        (f"{_OURS}.up", f"{_THEIRS}.linear_2"),
    ]
    settings: ClassVar = Wav2Vec2Family.settings | {"adapter_attn_dim": "mms.adapter_dim"}
    fixed: ClassVar = {key: value for key, value in Wav2Vec2Family.fixed.items() if key != "adapter_attn_dim"}

    def describes(self, theirs: Json) -> bool:
        return super().describes(theirs) and theirs.get("adapter_attn_dim") is not None

    def read(self, theirs: Json, preprocessor: Json, path: str) -> dict[str, Any]:
        if not theirs.get("do_stable_layer_norm"):
            raise W2vError(f"{path}: adapter_attn_dim needs do_stable_layer_norm, without which there are no adapters.")
        return super().read(theirs, preprocessor, path)

    def write(self, config: Config) -> tuple[Json, Json]:
        if not config.model.layer_norm_first:
            raise W2vError("transformers cannot express adapters with model.layer_norm_first=false.")
        return super().write(config)
