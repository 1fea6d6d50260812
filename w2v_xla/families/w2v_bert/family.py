"""w2v-BERT 2.0 in transformers."""

import math
from typing import Any, ClassVar, cast

from w2v_xla.config import Config
from w2v_xla.config.fairseq.recipe import refuse_unsupported
from w2v_xla.errors import W2vError
from w2v_xla.families.base import STACK_SETTINGS, Family, Json
from w2v_xla.families.w2v_bert.front_end import as_conv_layers
from w2v_xla.families.w2v_bert.settings import ConformerConfig

_IN_A_LAYER = {
    "first_feed_forward.norm": "ffn1_layer_norm",
    "first_feed_forward.expand": "ffn1.intermediate_dense",
    "first_feed_forward.contract": "ffn1.output_dense",
    "attention_norm": "self_attn_layer_norm",
    "attention.query": "self_attn.linear_q",
    "attention.key": "self_attn.linear_k",
    "attention.value": "self_attn.linear_v",
    "attention.output": "self_attn.linear_out",
    "attention.distance_keys": "self_attn.distance_embedding.weight",
    "convolution.norm": "conv_module.layer_norm",
    "convolution.expand": "conv_module.pointwise_conv1",
    "convolution.depthwise": "conv_module.depthwise_conv",
    "convolution.depthwise_norm": "conv_module.depthwise_layer_norm",
    "convolution.contract": "conv_module.pointwise_conv2",
    "last_feed_forward.norm": "ffn2_layer_norm",
    "last_feed_forward.expand": "ffn2.intermediate_dense",
    "last_feed_forward.contract": "ffn2.output_dense",
    "norm": "final_layer_norm",
}
_IN_THE_ADAPTER = {
    "residual.norm": "residual_layer_norm",
    "residual.conv": "residual_conv",
    "before_attention.norm": "self_attn_layer_norm",
    "before_attention.conv": "self_attn_conv",
    **{ours: theirs for ours, theirs in _IN_A_LAYER.items() if ours.startswith("attention.")},
    "feed_forward.norm": "ffn_layer_norm",
    "feed_forward.expand": "ffn.intermediate_dense",
    "feed_forward.contract": "ffn.output_dense",
}
_FIXED_IN_THE_ADAPTER = {"adapter_kernel_size": 3, "adapter_stride": 2, "adapter_act": "relu"}


class W2vBertFamily(Family):
    title, front_end, stack = "w2v-BERT 2.0", "filterbanks", "conformer"
    model_type, module = "wav2vec2-bert", "wav2vec2_bert"
    encoder_class, recogniser_class = "Wav2Vec2BertModel", "Wav2Vec2BertForCTC"
    feature_extractor, processor = "SeamlessM4TFeatureExtractor", "Wav2Vec2BertProcessor"

    weights: ClassVar = [
        ("encoder.front_end.feature_norm", "feature_projection.layer_norm"),
        ("encoder.front_end.feature_projection", "feature_projection.projection"),
        ("encoder.mask_embedding", "masked_spec_embed"),
        *((f"encoder.stack.layers.{{}}.{x}", f"encoder.layers.{{}}.{theirs}") for x, theirs in _IN_A_LAYER.items()),
        *((f"subsampling.{{}}.{x}", f"adapter.layers.{{}}.{theirs}") for x, theirs in _IN_THE_ADAPTER.items()),
        ("head", "*lm_head"),
    ]
    settings: ClassVar = STACK_SETTINGS | {
        "conv_depthwise_kernel_size": "conformer.kernel",
        "left_max_position_embeddings": "conformer.left_positions",
        "right_max_position_embeddings": "conformer.right_positions",
    }
    defaults: ClassVar = {
        **{"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16},
        **{"layerdrop": 0.1, "hidden_dropout": 0.0, "attention_dropout": 0.0, "feat_proj_dropout": 0.0},
    }
    fixed: ClassVar = {
        "hidden_act": "swish",
        "layer_norm_eps": 1e-5,
        "position_embeddings_type": "relative_key",
        "use_intermediate_ffn_before_adapter": False,
    }

    def read(self, theirs: Json, preprocessor: Json, path: str) -> dict[str, Any]:
        bins, stacked, width = (
            preprocessor.get("num_mel_bins", 80),
            preprocessor.get("stride", 2),
            theirs["hidden_size"],
        )
        if not all(type(number) is int for number in (bins, stacked, width)):
            raise W2vError(
                f"{path}: hidden_size, and the preprocessor's num_mel_bins and stride, must be whole numbers."
            )
        return {
            "model.conv_feature_layers": as_conv_layers(bins, stacked),
            "model.project_equal_widths": True,
            "model.conv_pos_groups": math.gcd(16, width),  # Only data2vec's decoder has groups.
            "data.normalize": False,
            "conformer.conv_dropout": theirs.get("conformer_conv_dropout", 0.1),
            "conformer.subsampling_layers": self._adapter_layers(theirs, path),
        }

    def _adapter_layers(self, theirs: Json, path: str) -> Any:
        if not theirs.get("add_adapter"):
            return 0
        if self.recogniser_class not in (theirs.get("architectures") or ()):
            raise W2vError(f"{path}: add_adapter is supported only in a {self.recogniser_class}.")
        refuse_unsupported(theirs, _FIXED_IN_THE_ADAPTER | {"output_hidden_size": theirs["hidden_size"]}, path)
        return theirs.get("num_adapter_layers", 1)

    def write(self, config: Config) -> tuple[Json, Json]:
        if config.data.normalize:
            raise W2vError("transformers cannot express data.normalize=true with filterbanks.")
        (bins, _, _), (channels, _, stacked) = config.model.conv_layers
        conv_dropout = cast(ConformerConfig, config.section_of("model.stack")).get_conv_dropout(config.model.dropout)
        theirs: Json = {"feature_projection_input_dim": channels, "conformer_conv_dropout": conv_dropout}
        if config.objective == "ctc" and (layers := config.flat()["conformer.subsampling_layers"]):
            theirs |= {"add_adapter": True, "num_adapter_layers": layers, **_FIXED_IN_THE_ADAPTER}
        return theirs, {"feature_size": bins, "num_mel_bins": bins, "stride": stacked, "return_attention_mask": True}
