"""HuBERT in transformers."""

from typing import ClassVar

import torch
from torch import Tensor

from w2v_xla.config import Config
from w2v_xla.families.wav2vec2.family import Wav2Vec2Family

_OURS, _THEIRS = "encoder.stack.positional_conv", "encoder.pos_conv_embed"


class HubertFamily(Wav2Vec2Family):
    title, front_end, stack = "HuBERT", "hubert", "hubert"
    model_type, module = "hubert", "hubert"
    encoder_class, recogniser_class = "HubertModel", "HubertForCTC"
    has_pretraining_head = False

    weights: ClassVar = [
        *Wav2Vec2Family.weights,
        (f"{_OURS}.conv", f"{_THEIRS}.conv"),
        (f"{_OURS}.gain", f"{_THEIRS}.batch_norm.weight"),
        (f"{_OURS}.shift", f"{_THEIRS}.batch_norm.bias"),
        (f"{_OURS}.running_mean", f"{_THEIRS}.batch_norm.running_mean"),
        (f"{_OURS}.running_var", f"{_THEIRS}.batch_norm.running_var"),
    ]
    settings: ClassVar = Wav2Vec2Family.settings | {
        "feat_proj_layer_norm": "hubert.feature_norm",
        "conv_pos_batch_norm": "hubert.positional_batch_norm",
    }

    def unused_weights(self, config: Config) -> dict[str, Tensor]:
        counter = {f"{self.module}.{_THEIRS}.batch_norm.num_batches_tracked": torch.tensor(0)}
        return counter if config.flat()["hubert.positional_batch_norm"] else {}
