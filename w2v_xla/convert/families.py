"""The families of encoders that are read from transformers' files and written to them. To add one, add an entry."""

from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.families.base import Family, Json
from w2v_xla.families.hubert.family import HubertFamily
from w2v_xla.families.mms.family import MmsFamily
from w2v_xla.families.omnilingual.family import OmnilingualFamily
from w2v_xla.families.w2v_bert.family import W2vBertFamily
from w2v_xla.families.wav2vec2.family import Wav2Vec2Family
from w2v_xla.families.wavlm.family import WavLmFamily

# The first that describes a config.json reads it.
FAMILIES = (
    MmsFamily(),
    WAV2VEC2 := Wav2Vec2Family(),
    HubertFamily(),
    WavLmFamily(),
    W2vBertFamily(),
    OmnilingualFamily(),
)


def family_in(theirs: Json, path: str) -> Family:
    """Returns the family of a config.json."""
    if family := next((family for family in FAMILIES if family.describes(theirs)), None):
        return family
    known = ", ".join(f"{family.title} ({family.model_type})" for family in FAMILIES)
    raise W2vError(f"{path}: model_type={theirs['model_type']} is not supported. These are: {known}.")


def family_of(config: Config) -> Family:
    """Returns the family that a model is exported as."""
    model = config.model
    if family := next((x for x in FAMILIES if (x.front_end, x.stack) == (model.front_end, model.stack)), None):
        return family
    raise W2vError(
        f"A model with model.front_end={model.front_end} and model.stack={model.stack} has no export: "
        "other tools have no such model."
    )
