"""The settings of MMS's stack."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting


@dataclass
class MmsConfig(Section):
    section = "mms"

    adapter_dim: int = setting(16, "The width inside each adapter.", limit=16_384, fixed_by="weights")

    def check(self) -> None:
        Checks("mms.", self).at_least(1, "adapter_dim")
