"""transformers' model folders, read and written without transformers."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from w2v_xla import storage
from w2v_xla.backends import Backend
from w2v_xla.checkpoint.models import SavedModel, complete_weights, model_on_device, part_of
from w2v_xla.checkpoint.tensor_files import write_safetensors
from w2v_xla.config import Config, with_settings
from w2v_xla.config.build import build_config
from w2v_xla.config.fairseq.recipe import refuse_unsupported
from w2v_xla.convert.families import FAMILIES, family_in, family_of
from w2v_xla.convert.fast_tokenizer import fast_tokenizer_files, read_fast_vocabulary
from w2v_xla.convert.model_card import Training, licence_in, model_card
from w2v_xla.convert.names import (
    OUR_SETTINGS,
    UnusableHead,
    ask_for,
    head_fault,
    import_weights,
    recogniser_settings,
    scoring_settings,
    transformers_name,
)
from w2v_xla.convert.transformers_files import read_config, read_weights
from w2v_xla.convert.transformers_tokenizer import FILES, Vocabulary, read_json, read_vocabulary, tokenizer_files
from w2v_xla.errors import W2vError
from w2v_xla.families.base import PRESERVED_ATTRIBUTES, Family
from w2v_xla.lazy import Source, read
from w2v_xla.objectives.ctc.model import BLANK, Recogniser

# While a folder has this file, an export is being written or was stopped, and what it holds may be replaced.
UNFINISHED = ".unfinished"
_CLEAR_MARGIN = 2  # in nats
_PROJECTION = "encoder.front_end.feature_projection"
_HEADS = ("quantizer.", "project_q.", "project_hid.")


def read_transformers(folder: str, config: Config, language: str | None) -> SavedModel:
    """`config` is what read_transformers_config gave."""
    weights, theirs, family = read_weights(folder, language), read_config(folder, language), family_of(config)
    prefix, rename = f"{family.module}.", functools.partial(transformers_name, family=family)
    if not any(name.startswith(prefix) for name in weights):  # A bare encoder.
        weights = {name if name.startswith(_HEADS) else prefix + name: tensor for name, tensor in weights.items()}
    if not config.model.project_equal_widths:
        has_square = _has_square_projection(weights, rename(_PROJECTION))
        config = with_settings(config, {"model.project_equal_widths": has_square})
    no_ops = {*family.unused_weights(config)}
    if not config.model.projects_features:  # The projection is the identity.
        no_ops |= {rename(f"{_PROJECTION}.weight"), rename(f"{_PROJECTION}.bias")}
    weights = {name: tensor for name, tensor in weights.items() if name not in no_ops}
    # transformers keeps heads outside the encoder's module, except for the adapter that subsamples a CTC head's input.
    head_pattern = f"(?!{re.escape(prefix)})" + f"|{re.escape(prefix)}adapter\\." * (config.head_hop > config.model.hop)
    vocabulary, fault = None, None
    try:
        vocabulary = _vocabulary(folder, theirs, family) if rename("head.weight") in weights else None
    except UnusableHead as cause:
        fault = head_fault(folder, cause)
    if vocabulary is None:
        config = with_settings(config, {"objective": "pretrain", "ctc.alphabet": None})
        return dataclasses.replace(import_weights(folder, config, weights, rename, head_pattern), head_fault=fault)
    config = with_settings(config, _head_settings(vocabulary, vocabulary.blanks[0], theirs))
    model = import_weights(folder, config, weights, rename, head_pattern)
    blank = _true_blank(model, vocabulary.blanks)
    model.config = with_settings(config, _head_settings(vocabulary, blank, theirs))
    blank_first = sorted(range(len(vocabulary.symbols)), key=lambda row: row != blank)
    model.weights |= {name: read(model.weights[name])[blank_first] for name in ("head.weight", "head.bias")}
    return model


def _vocabulary(folder: str, theirs: dict[str, Any], family: Family) -> Vocabulary:
    return (read_fast_vocabulary if family.has_fast_tokenizer else read_vocabulary)(folder, theirs)


def _head_settings(vocabulary: Vocabulary, blank: int, theirs: dict[str, Any]) -> dict[str, Any]:
    carried = scoring_settings(theirs.get(OUR_SETTINGS))
    labels = carried.get("ctc.labels", "letters" if "ctc.text_rules" in carried else vocabulary.labels)
    return recogniser_settings(vocabulary.alphabet(blank), labels)


@torch.no_grad()
def _true_blank(model: SavedModel, candidates: list[int]) -> int:
    """Where the files disagree, the weights tell: a head writes its blank for faint noise, and no unused token."""
    if len(candidates) == 1:
        return candidates[0]
    config = model.config
    samples = max(config.data.sample_rate, config.shortest_clip)
    recogniser = model_on_device(config, complete_weights(model), Backend(torch.device("cpu"))).eval()
    noise = 1e-3 * torch.randn(1, samples, generator=torch.Generator().manual_seed(0))
    *_, last = recogniser.encoder.hidden_states(noise, torch.tensor([samples]))
    outputs = cast(Recogniser, recogniser).outputs(last, torch.ones(last.shape[:2], dtype=torch.bool))
    logits = outputs.logits[0].mean(0)[candidates]
    return candidates[int(logits.argmax())] if logits.max() - logits[0] > _CLEAR_MARGIN else candidates[0]


def needs_its_weights(folder: str, config: Config, language: str | None) -> bool:
    """Tells whether `config` may yet change: only the weights show a square projection, or a blank that is in doubt."""
    theirs = read_config(folder, language)
    is_in_doubt = config.objective == "ctc" and len(_vocabulary(folder, theirs, family_of(config)).blanks) > 1
    return is_in_doubt or not config.model.projects_features


def read_transformers_config(folder: str, stated: Mapping[str, Any], language: str | None) -> Config:
    path, theirs = storage.join(folder, "config.json"), read_config(folder, language)
    family = family_in(theirs, path)
    encoder = family.flattened(theirs, path)
    refuse_unsupported(encoder, family.fixed, path)
    preprocessor = _read_preprocessor(folder, encoder, stated)
    # Published folders also name classes that are no feature extractor, which say nothing of the input.
    extractor = preprocessor.get("feature_extractor_type")
    if extractor != family.feature_extractor and any(extractor == each.feature_extractor for each in FAMILIES):
        raise W2vError(
            f"{folder} has feature_extractor_type={extractor}, and {family.title} needs a {family.feature_extractor}. "
            "Copy the preprocessor_config.json of the model that it came from."
        )
    settings = {"loss.feature_penalty_weight": 0.0} | scoring_settings(theirs.get(OUR_SETTINGS))
    settings |= {"model.front_end": family.front_end, "model.stack": family.stack, "model.licence": licence_in(folder)}
    settings |= {ours: encoder[key] for key, ours in family.settings.items() if key in encoder}
    preserved = {key: value for key, value in (encoder | theirs).items() if key in PRESERVED_ATTRIBUTES}
    settings |= {"model.transformers_attributes": json.dumps(preserved) if preserved else None}
    settings |= {"ctc.final_dropout": preserved.get("final_dropout", 0.0)}
    settings |= family.read(encoder, preprocessor, path)
    settings |= {"data.sample_rate": preprocessor.get("sampling_rate", 16_000)}
    if family.recogniser_class in (theirs.get("architectures") or ()):
        with contextlib.suppress(UnusableHead):  # It is named once the weights have shown that there is a head.
            vocabulary = _vocabulary(folder, theirs, family)
            settings |= _head_settings(vocabulary, vocabulary.blanks[0], theirs)
    return build_config((path, settings))


def write_transformers(model: SavedModel, destination: Path, training: Training | None = None) -> None:
    config, ours, family = model.config, model.config.model, family_of(model.config)
    has_quantizer = config.objective != "ctc" and family.has_pretraining_head
    of_the_head = {"quantize_targets": True, "target_glu": False} if has_quantizer else {}
    for key, needed in (of_the_head | {"quantize_input": False}).items():
        if getattr(ours, key) != needed:
            raise W2vError(f"transformers cannot express model.{key}={str(not needed).lower()}. Use --to fairseq.")
    untrained = set(model.missing) - {"mask_embedding"}  # Left out, transformers says itself that they are new.
    weights = {name: tensor for name, tensor in model.weights.items() if part_of(name) not in untrained}
    if f"{_PROJECTION}.weight" not in weights:
        weights[f"{_PROJECTION}.weight"] = torch.eye(ours.encoder_embed_dim)
        weights[f"{_PROJECTION}.bias"] = torch.zeros(ours.encoder_embed_dim)
    weights = {transformers_name(name, family): tensor for name, tensor in weights.items()}
    weights.pop("", None)  # A mask embedding, where the family has none.
    flat, (own, preprocessor) = config.flat(), family.write(config)
    theirs = json.loads(ours.transformers_attributes or "{}")
    theirs |= {key: flat[name] for key, name in family.settings.items()} | {**family.fixed, **own}
    if "mask_embedding" in model.missing and theirs.get("mask_time_prob") == theirs.get("mask_feature_prob", 0) == 0:
        weights.pop(transformers_name("encoder.mask_embedding", family), None)  # transformers then creates none.
    theirs |= {"model_type": family.model_type, OUR_SETTINGS: config.scoring_settings()}
    preprocessor |= {"feature_extractor_type": family.feature_extractor, "sampling_rate": config.data.sample_rate}
    preprocessor |= {"padding_side": "right", "padding_value": 0.0}
    files: dict[str, Any] = {}
    kind = "Wav2Vec2ForPreTraining" if has_quantizer and not untrained else family.encoder_class
    if config.objective == "ctc":
        files = (fast_tokenizer_files if family.has_fast_tokenizer else tokenizer_files)(config.ctc, family.processor)
        kind, preprocessor["processor_class"] = family.recogniser_class, family.processor
        theirs |= {"vocab_size": 1 + len(config.ctc.symbols), "pad_token_id": BLANK}
        theirs |= {"bos_token_id": None, "eos_token_id": None}
        theirs |= {
            "final_dropout": config.ctc.final_dropout,
            "ctc_zero_infinity": theirs.get("ctc_zero_infinity", True),
        }
    theirs = family.nested(theirs | {"architectures": [kind]})
    storage.write_bytes(str(destination / UNFINISHED), b"")
    for name in ("config.json", *FILES):
        (destination / name).unlink(missing_ok=True)
    with storage.writing(str(destination / "model.safetensors")) as file:
        write_safetensors(file, weights | family.unused_weights(config))
    storage.write_bytes(str(destination / "README.md"), model_card(config, family, training).encode())
    for name, content in (files | {"preprocessor_config.json": preprocessor, "config.json": theirs}).items():
        storage.write_bytes(str(destination / name), json.dumps(content, indent=2, ensure_ascii=False).encode())
    (destination / UNFINISHED).unlink()


def _has_square_projection(weights: dict[str, Source], name: str) -> bool:
    """The identity does not count: it is what an export writes where there is no projection."""
    weight, bias = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
    if weight is None or bias is None or weight.shape != (*bias.shape, *bias.shape):
        return False
    return bool(read(bias).any()) or not torch.equal(read(weight).float(), torch.eye(bias.shape.numel()))


def _read_preprocessor(folder: str, theirs: dict[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, the processor's file wins: saving a processor leaves the older one behind."""
    processor = read_json(path) if storage.is_file(path := storage.join(folder, "processor_config.json")) else {}
    if isinstance(nested := processor.get("feature_extractor", processor.get("audio_processor")), dict):
        return nested
    if storage.is_file(path := storage.join(folder, "preprocessor_config.json")):
        return read_json(path)
    # A group norm undoes any scaling of the input, so there it does not matter.
    usual = {"data.normalize": True} if theirs.get("feat_extract_norm") == "layer" else {}
    known = {**stated, **ask_for(f"{folder} has no preprocessor_config.json", usual, stated)}
    return {"do_normalize": known.get("data.normalize", False), "sampling_rate": known.get("data.sample_rate", 16_000)}
