"""The settings of the model."""

import json
import math
from dataclasses import dataclass

from w2v_xla.config.conv_notation import ConvLayer, parse_conv_layers
from w2v_xla.config.parts import FRONT_ENDS, STACKS
from w2v_xla.config.setting import Checks, StrictConfig, setting


@dataclass
class ModelConfig(StrictConfig):
    section = "model"

    front_end: str = setting(
        "convolutions",
        "What makes frames of the waveform: also `hubert` or `filterbanks`, as [a family](models.md#families) has it. "
        "You can [add one](development.md#adding-an-objective-or-a-model).",
    )
    extractor_mode: str = setting("default", "GroupNorm after the first convolution, or `layer_norm` after each.")
    conv_feature_layers: str = setting(
        "[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2", "Channels, kernel and stride of each convolution."
    )
    conv_bias: bool = setting(False, "Give those convolutions a bias.")
    feature_grad_mult: float = setting(0.1, "Scales the feature encoder's gradient. 0 freezes it.")
    project_equal_widths: bool = setting(
        False, "Project features even when they have the transformer's width, as transformers does."
    )

    stack: str = setting(
        "transformer", "The layers that follow it: also `hubert`, `wavlm`, `mms`, `omnilingual` or `conformer`."
    )
    conv_pos: int = setting(128, "Taps of the positional convolution.", limit=4_096)
    conv_pos_groups: int = setting(16, "Groups of the positional convolution.")
    encoder_layers: int = setting(12, "Transformer layers.", limit=512)
    encoder_embed_dim: int = setting(768, "The transformer's width.", limit=16_384)
    encoder_ffn_embed_dim: int = setting(3072, "The width inside each feed-forward block.", limit=65_536)
    encoder_attention_heads: int = setting(12, "Heads in each layer.")
    layer_norm_first: bool = setting(False, "Pre-norm layers.")
    checkpoint_activations: bool = setting(
        False, "Run each transformer layer again in the backward pass, to save memory."
    )

    encoder_layerdrop: float = setting(0.05, "The chance that a micro-batch drops a layer.")
    dropout: float = setting(0.1, "On each sublayer's output.")
    attention_dropout: float = setting(0.1, "On attention weights.")
    activation_dropout: float = setting(0.0, "Inside the feed-forward block.")
    dropout_input: float = setting(0.1, "On the transformer's input.")
    dropout_features: float = setting(0.1, "On the quantizer's input.")

    final_dim: int = setting(
        256, "The width in which predictions meet targets. 0 means `encoder_embed_dim`.", limit=16_384
    )
    latent_vars: int = setting(320, "Codes in each codebook.", limit=65_536)
    latent_groups: int = setting(2, "Codebooks.", limit=64)
    latent_dim: int = setting(0, "The codebooks' joint width. 0 means `final_dim`.", limit=16_384)
    latent_temp: list[float] = setting([2.0, 0.5, 0.999995], "Gumbel temperature: start, floor, and factor per update.")
    logit_temp: float = setting(0.1, "Divides the cosine similarities.")
    num_negatives: int = setting(100, "Drawn from the clip's other masked frames.")

    cross_sample_negatives: int = setting(0, "More negatives, from the whole micro-batch.")
    codebook_negatives: int = setting(0, "More negatives, from the codebook.")
    negatives_from_everywhere: bool = setting(False, "Draw from unmasked frames too.")
    quantize_targets: bool = setting(True, "Quantize the targets.")
    quantize_input: bool = setting(False, "Quantize the transformer's input.")
    target_glu: bool = setting(False, "Pass targets through a gated linear unit.")

    licence: str | None = setting(
        None, "For an export's card, such as `mit`.", shown="that of `init_from`", is_inherited=True
    )
    transformers_attributes: str | None = setting(
        None,
        "A JSON object of [attributes](models.md#what-an-import-keeps) that an export adds to `config.json`.",
        shown="those of `init_from`",
        is_inherited=True,
        in_repr=False,  # Stored transcripts and features have a checksum of the repr.
    )

    @property
    def conv_layers(self) -> tuple[ConvLayer, ...]:
        return parse_conv_layers(self.conv_feature_layers)

    @property
    def hop(self) -> int:
        """Returns the samples from one frame to the next."""
        return math.prod(layer.stride for layer in self.conv_layers)

    @property
    def receptive_field(self) -> int:
        """Returns the number of samples that one frame is computed from."""
        samples = 1
        for layer in reversed(self.conv_layers):
            samples = (samples - 1) * layer.stride + layer.kernel
        return samples

    @property
    def shortest_clip(self) -> int:
        """Returns the samples that make two frames, the fewest that give a negative."""
        return self.receptive_field + self.hop

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.receptive_field) // self.hop + 1)

    @property
    def projects_features(self) -> bool:
        """fairseq has no projection between equal widths; transformers always has one."""
        widths_differ = self.conv_layers[-1].channels != self.encoder_embed_dim
        return (widths_differ or self.project_equal_widths) and not self.quantize_input

    @property
    def is_large(self) -> bool:
        """Says whether the recipes for wav2vec 2.0 Large suit it. None of them was made for a conformer."""
        return self.encoder_embed_dim >= 1024 and self.stack != "conformer"

    @property
    def target_dim(self) -> int:
        return self.final_dim or self.encoder_embed_dim

    @property
    def code_dim(self) -> int:
        return self.latent_dim or self.target_dim

    @property
    def input_code_dim(self) -> int:
        return self.latent_dim or self.encoder_embed_dim

    @property
    def distractors(self) -> int:
        return self.num_negatives + self.cross_sample_negatives + self.codebook_negatives

    def check(self) -> None:
        check = Checks("model.", self)
        parse_conv_layers(self.conv_feature_layers)
        check.one_of("front_end", tuple(FRONT_ENDS))
        check.one_of("stack", tuple(STACKS))
        check.one_of("extractor_mode", ("default", "layer_norm"))
        check.at_least(1, "conv_pos", "conv_pos_groups", "encoder_layers", "encoder_embed_dim")
        check.at_least(1, "encoder_ffn_embed_dim", "encoder_attention_heads", "latent_vars", "latent_groups")
        check.at_least(0, "feature_grad_mult", "final_dim", "latent_dim")
        check.within(0, 10_000, "num_negatives", "cross_sample_negatives", "codebook_negatives")
        check.within(0, 0.99, "dropout", "attention_dropout", "activation_dropout", "dropout_input", "dropout_features")
        check.within(0, 0.99, "encoder_layerdrop")
        check.positive("logit_temp")
        check.that(_is_json_object(self.transformers_attributes or "{}"), "transformers_attributes", "a JSON object")
        check.that(self.distractors > 0, "num_negatives", "at least 1")
        for name in ("encoder_attention_heads", "conv_pos_groups"):
            divides = self.encoder_embed_dim % getattr(self, name) == 0
            check.that(divides, name, f"a divisor of model.encoder_embed_dim, {self.encoder_embed_dim}")
        for used, dim in ((self.quantize_targets, self.code_dim), (self.quantize_input, self.input_code_dim)):
            check.that(not used or dim % self.latent_groups == 0, "latent_groups", f"a divisor of the code size, {dim}")
        is_schedule = len(self.latent_temp) == 3 and all(0 < value < math.inf for value in self.latent_temp)
        check.that(is_schedule and self.latent_temp[2] <= 1, "latent_temp", "[start, floor, decay], as [2, 0.5, 0.999]")
        check.that(self.quantize_targets or not self.codebook_negatives, "codebook_negatives", "0 without a codebook")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
