"""The settings of data2vec. Defaults are those of the published Base recipe."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting


@dataclass
class Data2VecConfig(Section):
    section = "data2vec"

    masks: int = setting(8, "Masked copies of each clip. They share the front end's and the teacher's pass.", limit=64)
    target_layers: int | None = setting(
        None, "The target is the mean of up to this many of the teacher's top layers.", shown="two thirds of them"
    )
    teacher_decay: list[float] = setting(
        [0.999, 0.99999], "The share of itself that the teacher keeps in an update: at first, and in the end."
    )
    teacher_decay_updates: int | None = setting(
        None, "It rises linearly over this many.", shown="`optimizer.decay_updates`"
    )
    decoder_layers: int = setting(4, "The decoder's convolutions.", limit=64, fixed_by="weights")
    decoder_kernel: int = setting(7, "Their taps.", limit=4_096, fixed_by="weights")
    decoder_dim: int | None = setting(
        None,
        "Their width, in `model.conv_pos_groups` groups.",
        shown="half of the encoder's",
        limit=16_384,
        fixed_by="weights",
    )
    decoder_dropout: float = setting(0.1, "On the decoder's input.")

    def check(self) -> None:
        check = Checks("data2vec.", self)
        check.at_least(1, "masks", "target_layers", "teacher_decay_updates")
        check.at_least(1, "decoder_layers", "decoder_kernel", "decoder_dim")
        check.within(0, 0.99, "decoder_dropout")
        is_pair = len(self.teacher_decay) == 2 and all(0 <= decay <= 1 for decay in self.teacher_decay)
        check.that(is_pair, "teacher_decay", "two numbers from 0 to 1, such as [0.999, 0.99999]")
