"""wav2vec 2.0 in transformers. The families that keep its convolutions build on this."""

from typing import Any, ClassVar

from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.families.base import STACK_SETTINGS, Family, Json
from w2v_xla.families.wav2vec2.names import WEIGHTS

CONVS = {"conv_dim": [512] * 7, "conv_kernel": [10, 3, 3, 3, 3, 2, 2], "conv_stride": [5, 2, 2, 2, 2, 2, 2]}


class Wav2Vec2Family(Family):
    title, front_end, stack = "wav2vec 2.0", "convolutions", "transformer"
    model_type, module = "wav2vec2", "wav2vec2"
    encoder_class, recogniser_class = "Wav2Vec2Model", "Wav2Vec2ForCTC"
    feature_extractor, processor = "Wav2Vec2FeatureExtractor", "Wav2Vec2Processor"
    has_pretraining_head = True

    weights: ClassVar = [(ours, theirs) for ours, _, theirs in WEIGHTS]
    settings: ClassVar = STACK_SETTINGS | {
        "conv_bias": "model.conv_bias",
        "num_conv_pos_embeddings": "model.conv_pos",
        "num_conv_pos_embedding_groups": "model.conv_pos_groups",
        "do_stable_layer_norm": "model.layer_norm_first",
        "feat_quantizer_dropout": "model.dropout_features",
        "proj_codevector_dim": "model.final_dim",
        "codevector_dim": "model.latent_dim",
        "num_codevectors_per_group": "model.latent_vars",
        "num_codevector_groups": "model.latent_groups",
        "contrastive_logits_temperature": "model.logit_temp",
        "num_negatives": "model.num_negatives",
        "diversity_loss_weight": "loss.diversity_weight",
    }
    defaults: ClassVar = {
        **{"layerdrop": 0.1, "activation_dropout": 0.1, "feat_proj_dropout": 0.0, "feat_quantizer_dropout": 0.0},
        **{"codevector_dim": 256, "diversity_loss_weight": 0.1},
    }
    fixed: ClassVar[Json] = {
        "hidden_act": "gelu",
        "feat_extract_activation": "gelu",
        "layer_norm_eps": 1e-5,
        "add_adapter": False,
        "adapter_attn_dim": None,
    }

    def read(self, theirs: Json, preprocessor: Json, path: str) -> dict[str, Any]:
        columns = [theirs.get(key, default) for key, default in CONVS.items()]
        if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
            raise W2vError(f"{path}: {', '.join(CONVS)} must be lists of one length.")
        if (norm := theirs.get("feat_extract_norm", "group")) not in ("group", "layer"):
            raise W2vError(f"{path}: feat_extract_norm must be group or layer; got {norm!r}.")
        return {
            "model.conv_feature_layers": str(list(zip(*columns))),
            "model.extractor_mode": "layer_norm" if norm == "layer" else "default",
            "data.normalize": preprocessor.get("do_normalize", True),
        }

    def write(self, config: Config) -> tuple[Json, Json]:
        model = config.model
        has_layer_norms = model.extractor_mode == "layer_norm"
        theirs = dict(zip(CONVS, zip(*model.conv_layers))) | {
            "feat_extract_norm": "layer" if has_layer_norms else "group",
            "proj_codevector_dim": model.target_dim,
            "codevector_dim": model.code_dim,
        }
        # The mask is transformers' advice: its group norm sees the padding whatever a mask says.
        return theirs, {
            "feature_size": 1,
            "do_normalize": config.data.normalize,
            "return_attention_mask": has_layer_norms,
        }
