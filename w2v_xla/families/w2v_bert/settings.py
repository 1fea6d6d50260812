"""The settings of w2v-BERT 2.0's stack."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting


@dataclass
class ConformerConfig(Section):
    section = "conformer"

    kernel: int = setting(31, "Taps of each layer's causal convolution.", limit=4_096, fixed_by="weights")
    left_positions: int = setting(
        64, "Attention tells distances apart up to this many frames back.", limit=4_096, fixed_by="weights"
    )
    right_positions: int = setting(8, "And up to this many ahead.", limit=4_096, fixed_by="weights")
    subsampling_layers: int = setting(
        0,
        "Layers in a recogniser's head that each halve its frames: transformers' adapter.",
        limit=4,
        fixed_by="weights",
    )
    conv_dropout: float | None = setting(
        None,
        "On the output of each convolution block, and of the adapter's attention.",
        shown="that of `init_from`, or else `model.dropout`",
        is_inherited=True,
    )

    def get_conv_dropout(self, model_dropout: float) -> float:
        return model_dropout if self.conv_dropout is None else self.conv_dropout

    @property
    def head_stride(self) -> int:
        return 2**self.subsampling_layers

    def check(self) -> None:
        check = Checks("conformer.", self)
        check.that(self.kernel > 0 and self.kernel % 2 == 1, "kernel", "an odd number above 0")
        check.within(0, 0.99, "conv_dropout")
        check.at_least(0, "left_positions", "right_positions", "subsampling_layers")
