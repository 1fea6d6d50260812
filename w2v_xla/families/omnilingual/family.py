"""Omnilingual's recognisers in transformers. Those in fairseq2's files are plain wav2vec 2.0."""

from typing import Any, ClassVar

from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.families.base import Json
from w2v_xla.families.wav2vec2.family import CONVS, Wav2Vec2Family

_OURS = "encoder.front_end"
_SHARED = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "conv_bias", "layerdrop"),
    *("hidden_dropout", "attention_dropout", "activation_dropout"),
    *("num_conv_pos_embeddings", "num_conv_pos_embedding_groups"),
)
_ALWAYS = {"extractor_mode": "layer_norm", "layer_norm_first": True}


class OmnilingualFamily(Wav2Vec2Family):
    title, stack = "Omnilingual", "omnilingual"
    model_type, module = "omniasr_ctc", "model"
    encoder_class, recogniser_class = "OmniASRCTCModel", "OmniASRForCTC"
    feature_extractor, processor = "OmniASRFeatureExtractor", "OmniASRCTCProcessor"
    has_pretraining_head, has_fast_tokenizer, works_in_pipeline = False, True, False

    weights: ClassVar = [
        (f"{_OURS}.feature_encoder.convs.{{}}", "audio_tower.subsampling.conv_layers.{}.conv"),
        (f"{_OURS}.feature_encoder.norms.{{}}", "audio_tower.subsampling.conv_layers.{}.layer_norm"),
        (f"{_OURS}.feature_norm", "audio_tower.subsampling.layer_norm"),
        (f"{_OURS}.feature_projection", "audio_tower.subsampling.projection"),
        ("encoder.mask_embedding", ""),
        ("encoder.stack.positional_conv.conv", "audio_tower.encode_positions.conv"),
        *(
            (ours, theirs.replace("encoder.", "audio_tower."))
            for ours, theirs in Wav2Vec2Family.weights
            if ours.startswith(("encoder.stack.layers", "encoder.stack.norm"))
        ),
        ("head", "*ctc_head"),
    ]
    settings: ClassVar = {key: Wav2Vec2Family.settings[key] for key in _SHARED}
    defaults: ClassVar = {
        **{"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16},
        **{"conv_bias": True, "attention_dropout": 0.0, "activation_dropout": 0.1, "layerdrop": 0.1},
    }
    fixed: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-5}

    def flattened(self, theirs: Json, path: str) -> Json:
        audio = theirs.get("audio_config") or {}
        if not isinstance(audio, dict) or audio.get("model_type", "omniasr_audio") != "omniasr_audio":
            raise W2vError(f"{path}: audio_config must be that of an omniasr_audio.")
        return self.defaults | audio | {"feat_extract_norm": "layer"}

    def nested(self, theirs: Json) -> Json:
        audio = {key: value for key, value in theirs.items() if key in (*self.settings, *self.fixed, *CONVS)}
        outer = {key: value for key, value in theirs.items() if key not in audio}
        return outer | {"audio_config": audio | {"model_type": "omniasr_audio"}}

    def read(self, theirs: Json, preprocessor: Json, path: str) -> dict[str, Any]:
        if type(taps := theirs.get("num_conv_pos_embeddings", 128)) is int and taps % 2:
            raise W2vError(f"{path}: num_conv_pos_embeddings must be even, as transformers drops a frame; got {taps}.")
        return super().read(theirs, preprocessor, path) | {f"model.{key}": value for key, value in _ALWAYS.items()}

    def write(self, config: Config) -> tuple[Json, Json]:
        if config.model.conv_pos % 2 or any(getattr(config.model, key) != value for key, value in _ALWAYS.items()):
            raise W2vError(
                "transformers has this model only with an even model.conv_pos, model.extractor_mode=layer_norm and "
                "model.layer_norm_first=true."
            )
        theirs, preprocessor = super().write(config)
        return {key: theirs[key] for key in CONVS}, preprocessor
