"""What a family says of itself, so that transformers' models can be read and written."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from w2v_xla.config import Config

Json = dict[str, Any]


class Family:
    title: ClassVar[str]
    front_end: ClassVar[str]  # Our parts, by their names in config/parts.py.
    stack: ClassVar[str]

    model_type: ClassVar[str]  # transformers' names: in config.json,
    encoder_class: ClassVar[str]  # of its classes,
    recogniser_class: ClassVar[str]
    module: ClassVar[str]  # and of the encoder within a model that has a head.
    feature_extractor: ClassVar[str]
    processor: ClassVar[str]
    has_pretraining_head: ClassVar[bool] = False  # Without it, a pretrained model is exported as its encoder.
    has_fast_tokenizer: ClassVar[bool] = False  # Its alphabet is then in tokenizer.json, and not in vocab.json.
    works_in_pipeline: ClassVar[bool] = True  # transformers' own, for speech recognition

    # Our name and theirs for each module or weight, with {} for a number. A * marks theirs as outside `module`.
    # Theirs is empty for a weight that they lack.
    weights: ClassVar[Sequence[tuple[str, str]]]
    # Our key for each of config.json that means the same, and their defaults where they are not ours.
    settings: ClassVar[Mapping[str, str]]
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The keys of config.json of which we implement one value.
    fixed: ClassVar[Mapping[str, Any]]

    def describes(self, theirs: Json) -> bool:
        """Says whether a config.json is of this family."""
        return theirs.get("model_type") in (self.model_type, None)

    def flattened(self, theirs: Json, path: str) -> Json:
        """Returns the encoder's settings in a config.json, with their defaults."""
        return {**self.defaults, **theirs}

    def nested(self, theirs: Json) -> Json:
        """Returns the config.json that holds these settings."""
        return theirs

    def read(self, theirs: Json, preprocessor: Json, path: str) -> dict[str, Any]:
        """Returns our settings for a config.json and its preprocessor's, beyond those in `settings`."""
        raise NotImplementedError

    def write(self, config: Config) -> tuple[Json, Json]:
        """Returns the same for config.json and for the preprocessor, from our settings."""
        raise NotImplementedError

    def unused_weights(self, config: Config) -> dict[str, Tensor]:
        """Returns what transformers expects in a file and we have no use for, by its names."""
        return {}


# All families have these.
STACK_SETTINGS = {
    "num_hidden_layers": "model.encoder_layers",
    "hidden_size": "model.encoder_embed_dim",
    "intermediate_size": "model.encoder_ffn_embed_dim",
    "num_attention_heads": "model.encoder_attention_heads",
    "layerdrop": "model.encoder_layerdrop",
    "hidden_dropout": "model.dropout",
    "attention_dropout": "model.attention_dropout",
    "activation_dropout": "model.activation_dropout",
    "feat_proj_dropout": "model.dropout_input",
}
# These attributes of config.json configure only transformers' own training and task heads; a run here has its own
# settings for that. They are stored in `model.transformers_attributes`, and an export writes them back.
PRESERVED_ATTRIBUTES = (
    *("apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob"),
    *("mask_feature_length", "mask_feature_min_masks", "final_dropout", "ctc_loss_reduction", "ctc_zero_infinity"),
    *("initializer_range", "use_weighted_layer_sum", "classifier_proj_size", "tdnn_dim", "tdnn_kernel"),
    *("tdnn_dilation", "xvector_output_dim"),
)
