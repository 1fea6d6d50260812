"""Carries weights and alphabets between our names and those of fairseq, fairseq2 and transformers."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from w2v_xla.checkpoint.models import SavedModel, meta_weights, part_of
from w2v_xla.config import Config, ModelConfig
from w2v_xla.errors import W2vError, first_few, shell
from w2v_xla.families.base import Family
from w2v_xla.families.wav2vec2.names import IN_FAIRSEQ2, WEIGHTS
from w2v_xla.families.wavlm.family import FAIRSEQ_WEIGHTS as WAVLM_WEIGHTS
from w2v_xla.lazy import Source, mapped
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.settings import CtcConfig, is_of_several_letters
from w2v_xla.objectives.pretraining.settings import LossConfig

log = logging.getLogger(__name__)

# Fine-tuning drops these.
_PRETRAINING_HEAD = ("quantizer", "target_projection", "prediction_projection", "target_glu")
_PRETRAINING_PARTS = ("mask_embedding", *_PRETRAINING_HEAD)
# Under this key an export carries the settings that it is scored with, as the other tools have no place for some.
OUR_SETTINGS = "w2v_xla"
# The space in the alphabets of both tools, and the letter that looks like it.
WORD_END, _LOOK_ALIKE = "|", "\u01c0"


class UnusableHead(Exception):
    """A model's CTC head cannot be read. The message is the cause."""


def head_fault(source: str, cause: object) -> str:
    return f"The CTC head of {source} cannot be used: {cause}."


def ask_for(cause: str, usual: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stated values of the settings that a model does not record. A guess would spoil all it computes."""
    if lacking := {key: value for key, value in usual.items() if key not in stated}:
        example = " ".join(shell(f"{key}={str(value).lower()}") for key, value in lacking.items())
        raise W2vError(
            f"{cause}, and does not record {', '.join(lacking)}. Add what it was trained with to the command, in the "
            f"form {example}"
        )
    return {key: stated[key] for key in usual}


def scoring_settings(carried: Any) -> dict[str, Any]:
    known = (*LossConfig().scoring_keys(), *CtcConfig().scoring_keys())
    found = {key: value for key, value in carried.items() if key in known} if isinstance(carried, dict) else {}
    return {"ctc.text_rules": 2} | found if "ctc.plain_text" in found else found  # The second release wrote none.


def recogniser_settings(alphabet: list[str], labels: str) -> dict[str, Any]:
    return {"objective": "ctc", "ctc.alphabet": alphabet, "ctc.labels": labels}


def labels_of(alphabet: list[str], are_phones: bool) -> str:
    """Labels of several letters that nothing joins into words can only be read apart."""
    if any(len(each) > 1 and (each.startswith(("\u2581", "##")) or each.endswith("@@")) for each in alphabet):
        raise UnusableHead("its outputs are pieces of words, and neither letters nor phones")
    are_apart = are_phones or (SPACE not in alphabet and any(map(is_of_several_letters, alphabet)))
    return "symbols" if are_apart else "letters"


def symbols_of_pieces(pieces: Sequence[str], blank: int) -> list[str]:
    """Gives SentencePiece's pieces our names. An export calls the blank <pad>, so that takes the blank's name."""
    names = {"<pad>": pieces[blank]} | ({} if SPACE in pieces else {"\u2581": SPACE})
    return [names.get(piece, piece) for piece in pieces]


def exported_symbols(config: CtcConfig) -> list[str]:
    swapped = {SPACE: WORD_END} | ({WORD_END: _LOOK_ALIKE} if config.labels == "letters" else {})
    symbols = [swapped.get(symbol, symbol) for symbol in config.symbols]
    if len({"<pad>", *symbols}) <= len(symbols) or any(symbol.split() != [symbol] for symbol in symbols):
        raise W2vError("Other tools cannot express this ctc.alphabet: it has a symbol twice, <pad>, or white space.")
    if WORD_END in config.symbols and WORD_END in swapped:
        log.warning(f"Other tools take the letter {WORD_END} for a space, so the export writes U+01C0 in its place.")
    return symbols


def _rename(name: str, table: Iterable[tuple[str, str]]) -> str:
    for ours, theirs in table:
        if match := re.fullmatch(re.escape(ours).replace(r"\{\}", r"(\d+)") + r"(\.weight|\.bias|)", name):
            *indices, suffix = match.groups()
            return theirs.format(*indices) + suffix
    raise W2vError(f"The parameter {name} has no counterpart in other tools. Add it to its family's table of weights.")


def fairseq_name(name: str, model: ModelConfig) -> str:
    renamed = _rename(name, [*(row[:2] for row in WEIGHTS), *WAVLM_WEIGHTS])
    if model.extractor_mode == "layer_norm" and ".feature_encoder.norms." in name:
        module, _, kind = renamed.rpartition(".")
        return f"{module}.1.{kind}"  # It sits between two transposes.
    return renamed


def fairseq2_name(name: str, model: ModelConfig) -> str:
    if name.startswith("encoder.stack.norm.") and not model.layer_norm_first:
        return name.replace("encoder.stack.norm", "encoder_frontend.layer_norm")
    return in_fairseq2(fairseq_name(name, model))


def in_fairseq2(theirs: str) -> str:
    """Translates a weight's name from fairseq's to fairseq2's."""
    return next((re.sub(old, new, theirs) for old, new in IN_FAIRSEQ2.items() if re.search(old, theirs)), theirs)


def transformers_name(name: str, family: Family) -> str:
    """Returns the empty string for a weight that the family lacks there."""
    if part_of(name) in _PRETRAINING_HEAD and not family.has_pretraining_head:
        return ""
    renamed = _rename(name, family.weights)
    return renamed[1:] if renamed[:1] in ("*", "") else f"{family.module}.{renamed}"


def import_weights(
    source: str, config: Config, theirs: Mapping[str, Any], rename: Callable[[str], str], head_pattern: str = "(?!)"
) -> SavedModel:
    """Rename another tool's weights to ours, and validate every name and shape without reading a tensor.

    A tensor that the model of `config` lacks is an error, unless the start of its name matches the regular expression
    `head_pattern`: a head does not affect the encoder's output.
    """
    theirs = with_old_weight_norm_names(theirs)
    if config.model.encoder_layers > len(theirs):
        raise W2vError(f"{source}: its config has {config.model.encoder_layers:,} layers, but its weights have fewer.")
    model = SavedModel(config, {})
    expected = meta_weights(config)
    for name, like in expected.items():
        tensor, part = theirs.get(rename(name)), part_of(name)
        if tensor is None and part in _PRETRAINING_PARTS:
            model.missing += [] if part in model.missing else [part]
        elif not isinstance(tensor, Source) or tensor.shape != like.shape:
            found = f"has the shape {list(tensor.shape)}" if isinstance(tensor, Source) else "is missing"
            raise W2vError(
                f"{source} does not match its config: {rename(name)} should be {list(like.shape)} but {found}."
            )
        else:
            model.weights[name] = mapped(tensor, _as_a_weight, torch.float32)
    unused = {name for name, tensor in theirs.items() if isinstance(tensor, Source)} - set(map(rename, expected))
    if unsupported := sorted(name for name in unused if not re.match(head_pattern, name)):
        raise W2vError(
            f"{source} has encoder tensors that its config does not describe or w2v_xla does not implement: "
            f"{first_few(unsupported, 5)}. The features would be wrong without them. Give the config that the weights "
            "were saved with, or a model of a family that docs/models.md lists."
        )
    return model


def _as_a_weight(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, copy=True).contiguous()


def with_old_weight_norm_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    def old(name: str) -> str:
        name = name.replace("parametrizations.weight.original0", "weight_g")
        return name.replace("parametrizations.weight.original1", "weight_v")

    return {old(name): tensor for name, tensor in weights.items()}
