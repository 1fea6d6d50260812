"""The settings of WavLM's stack."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting


@dataclass
class WavLmConfig(Section):
    section = "wavlm"

    buckets: int = setting(320, "Groups of distances, each with its own bias.", limit=16_384, fixed_by="weights")
    max_distance: int = setting(800, "Frames this far apart or more share the last group.", fixed_by="weights")

    def check(self) -> None:
        check = Checks("wavlm.", self)
        check.at_least(4, "buckets")
        check.at_least(self.buckets // 4 + 1, "max_distance")
