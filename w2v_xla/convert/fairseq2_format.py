"""fairseq2's .pt files, such as Omnilingual's. They hold no config, so the shapes give the architecture."""

import dataclasses
import posixpath
from collections.abc import Mapping
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.models import SavedModel
from w2v_xla.config.build import build_config
from w2v_xla.convert.names import (
    UnusableHead,
    fairseq2_name,
    head_fault,
    import_weights,
    labels_of,
    recogniser_settings,
    symbols_of_pieces,
    with_old_weight_norm_names,
)
from w2v_xla.convert.shapes import settings_from_shapes
from w2v_xla.errors import first_few

_HEAD = "final_proj"  # Before fine-tuning, this is the projection of the predictions.
_OUTSIDE_ENCODER = r"(?!(encoder_frontend|encoder|masker)\.)"
_LARGEST_TOKENIZER = 2**24  # in bytes. Omnilingual's have 100 KiB, and other tools call their weights .model too.


def fairseq2_weights(saved: dict[Any, Any]) -> dict[str, Any] | None:
    """Returns the weights of a file of fairseq2's, or None for any other file."""
    weights = saved["model"] if isinstance(saved.get("model"), dict) else saved
    weights = {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}
    return (
        with_old_weight_norm_names(weights) if any(name.startswith("encoder_frontend.") for name in weights) else None
    )


def read_fairseq2(path: str, weights: dict[str, Any], stated: Mapping[str, Any]) -> SavedModel:
    settings, fault = settings_from_shapes(path, weights, stated), None
    if "quantizer.entries" not in weights and f"{_HEAD}.weight" in weights:
        try:
            alphabet = _alphabet(path, weights)
            settings |= recogniser_settings(alphabet, labels_of(alphabet, are_phones=False))
        except UnusableHead as cause:
            fault = head_fault(path, cause)
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith(_HEAD)}
    config = build_config((path, settings))

    def rename(name: str) -> str:
        return name.replace("head", _HEAD) if name.startswith("head.") else fairseq2_name(name, config.model)

    return dataclasses.replace(import_weights(path, config, weights, rename, _OUTSIDE_ENCODER), head_fault=fault)


def _alphabet(path: str, weights: dict[str, Any]) -> list[str]:
    """Reads the SentencePiece model beside the file that has a piece for each output. The first is the blank."""
    if any(name.startswith("llama_decoder.") for name in weights):
        raise UnusableHead("it is that of a language model. Omnilingual's CTC models have one that can")
    folder, outputs = posixpath.dirname(path), weights[f"{_HEAD}.weight"].shape[0]
    beside = {
        name: _pieces(storage.join(folder, name)) for name in storage.list_names(folder) if name.endswith(".model")
    }
    fitting = {tuple(pieces): name for name, pieces in sorted(beside.items()) if len(pieces) == outputs}
    if len(fitting) > 1:
        raise UnusableHead(f"{first_few(list(fitting.values()))} beside it could each be its tokenizer. Keep one there")
    if not fitting:
        raise UnusableHead(f"it holds no alphabet. Put its tokenizer, a .model file of {outputs:,} pieces, beside it")
    return symbols_of_pieces(next(iter(fitting)), blank=0)[1:]


def _pieces(path: str) -> list[str]:
    """Returns none for a file of another kind."""
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError:
        raise UnusableHead("its tokenizer needs SentencePiece. Install it with: pip install '.[fairseq2]'") from None
    if not 0 < (storage.size(path) or 0) <= _LARGEST_TOKENIZER:
        return []
    try:
        tokenizer = SentencePieceProcessor(model_proto=storage.read_bytes(path))
    except RuntimeError:
        return []
    return tokenizer.id_to_piece(list(range(len(tokenizer))))
