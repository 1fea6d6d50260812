"""What a config chooses by name: the objective, and the encoder's front end and stack. To add one, add an entry."""

import pkgutil
from typing import Any, NamedTuple

from w2v_xla.config.setting import Section
from w2v_xla.families.hubert.settings import HubertConfig
from w2v_xla.families.mms.settings import MmsConfig
from w2v_xla.families.w2v_bert.settings import ConformerConfig
from w2v_xla.families.wavlm.settings import WavLmConfig
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.data2vec.settings import Data2VecConfig
from w2v_xla.objectives.pretraining.settings import LossConfig


class Part(NamedTuple):
    code: str  # "module:Class". It is imported lazily, as reading a config should not wait for torch.
    settings: Any = Section  # A subclass of it, which a config has as a section when it chooses the part.
    # Whether it leaves each layer with the weights that it was made with. Then they need not all be held at once.
    inits_lazily: bool = False

    def load(self) -> Any:
        return pkgutil.resolve_name(self.code)


OBJECTIVES = {
    "pretrain": Part("w2v_xla.objectives.pretraining.objective:Pretraining", LossConfig, inits_lazily=True),
    "data2vec": Part("w2v_xla.objectives.data2vec.objective:Data2VecObjective", Data2VecConfig, inits_lazily=True),
    "ctc": Part("w2v_xla.objectives.ctc.objective:Ctc", CtcConfig, inits_lazily=True),
}
FRONT_ENDS = {
    "convolutions": Part("w2v_xla.families.wav2vec2.front_end:Convolutions"),
    "hubert": Part("w2v_xla.families.hubert.encoder:HubertConvolutions", HubertConfig),
    "filterbanks": Part("w2v_xla.families.w2v_bert.front_end:Filterbanks"),
}
STACKS = {
    "transformer": Part("w2v_xla.families.wav2vec2.transformer:Transformer", inits_lazily=True),
    "hubert": Part("w2v_xla.families.hubert.encoder:HubertTransformer", HubertConfig, inits_lazily=True),
    "wavlm": Part("w2v_xla.families.wavlm.stack:WavLmTransformer", WavLmConfig, inits_lazily=True),
    "mms": Part("w2v_xla.families.mms.stack:MmsTransformer", MmsConfig, inits_lazily=True),
    "omnilingual": Part("w2v_xla.families.omnilingual.stack:OmnilingualTransformer", inits_lazily=True),
    "conformer": Part("w2v_xla.families.w2v_bert.conformer:Conformer", ConformerConfig, inits_lazily=True),
}
# By the key that chooses among them.
PARTS = {"objective": OBJECTIVES, "model.front_end": FRONT_ENDS, "model.stack": STACKS}
