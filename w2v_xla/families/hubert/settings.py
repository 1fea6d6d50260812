"""The settings of HuBERT's encoder."""

from dataclasses import dataclass

from w2v_xla.config.setting import Section, setting


@dataclass
class HubertConfig(Section):
    section = "hubert"

    feature_norm: bool = setting(True, "Normalise the features before they are projected.", fixed_by="weights")
    positional_batch_norm: bool = setting(
        False,
        "A batch norm before the positional convolution, in place of its weight norm. Its statistics never change.",
        fixed_by="weights",
    )
