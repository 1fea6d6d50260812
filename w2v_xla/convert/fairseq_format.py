"""fairseq's .pt checkpoints, read and written without fairseq, and Microsoft's WavLM files, which resemble them."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.models import SavedModel
from w2v_xla.config import Config
from w2v_xla.config.build import DEFAULTS, build_config
from w2v_xla.config.fairseq import keys as fairseq_keys
from w2v_xla.config.fairseq import recipe
from w2v_xla.config.fairseq.finetuning import FINE_TUNING
from w2v_xla.convert import fairseq_dictionary, inert_pickle, torch_zip
from w2v_xla.convert.names import (
    OUR_SETTINGS,
    UnusableHead,
    fairseq_name,
    head_fault,
    import_weights,
    in_fairseq2,
    labels_of,
    recogniser_settings,
    scoring_settings,
    with_old_weight_norm_names,
)
from w2v_xla.convert.shapes import settings_from_shapes
from w2v_xla.errors import W2vError, first_few

log = logging.getLogger(__name__)

_FINE_TUNED_PREFIX = "w2v_encoder.w2v_model."
_SECTIONS = ("model", "task", "criterion")
_HEAD = "w2v_encoder.proj.weight"
_ALPHABET = "ctc.alphabet"
_HEAD_PATTERN = r"(quantizer|project_q|final_proj|target_glu|w2v_encoder\.proj)\.|label_embs_concat$"
_LIMITS = fairseq_keys.ARCHITECTURE_LIMITS | {"model.crop_seq_to_multiple": 1, "model.expand_attention_head_size": -1}
# In a fine-tuned model, these override the settings of the pretrained one.
_FINE_TUNING_KEYS = (
    *("model.dropout", "model.attention_dropout", "model.activation_dropout", "model.dropout_input"),
    *("model.layerdrop", "model.final_dropout", "model.feature_grad_mult"),
)
_WAVLM_KEYS = ("model.relative_position_embedding", "model.gru_rel_pos", "model.num_buckets", "model.max_distance")


def read_fairseq(path: str, saved: Any, stated: Mapping[str, Any]) -> SavedModel:
    """`saved` is what inert_pickle loads from `path`."""
    if not isinstance(saved, dict) or not isinstance(saved.get("model"), dict):
        raise W2vError(
            f"{path} is not a fairseq checkpoint: it has no 'model' entry. For transformers, give the folder."
        )
    weights = {str(name).removeprefix(_FINE_TUNED_PREFIX): tensor for name, tensor in saved["model"].items()}
    settings = outer_settings = _flatten_settings(inert_pickle.plain(saved.get("cfg") or saved.get("args")), path)
    while settings.get("model.w2v_args"):  # A fine-tuned model nests the settings of the pretrained one.
        settings = _flatten_settings(settings["model.w2v_args"], path)
    ours = fairseq_keys.FAIRSEQ_DEFAULTS | scoring_settings(inert_pickle.plain(saved.get(OUR_SETTINGS)))
    if settings["model._name"] == "wav2vec_ctc":  # Without w2v_args, fairseq would open the pretrained model for them.
        recorded = {"data.normalize": settings["task.normalize"]} if "task.normalize" in settings else {}
        renamed = {in_fairseq2(name): tensor for name, tensor in with_old_weight_norm_names(weights).items()}
        ours |= settings_from_shapes(path, renamed, {**stated, **recorded}, shows_the_order=False) | recorded
        ours["data.sample_rate"] = settings.get("task.sample_rate") or 16_000
    else:
        _validate_model_settings(settings, path)
        ours |= recipe.renamed_settings(settings) | recipe.loss_weights(settings, path)
        ours |= _read_wavlm_settings(settings, path) if settings.get("model.relative_position_embedding") else {}
    ours |= recipe.renamed_settings({key: outer_settings.get(key) for key in _FINE_TUNING_KEYS}, FINE_TUNING)
    fault = None
    try:
        if blank_weight := outer_settings.get("model.blank_weight"):
            raise UnusableHead(f"model.blank_weight={blank_weight} is not implemented")
        ours |= _head_settings(path, saved) if _HEAD in saved["model"] else {}
    except UnusableHead as cause:
        fault = head_fault(path, cause)
    config = build_config((path, ours))
    model = import_weights(path, config, weights, lambda name: fairseq_name(name, config.model), _HEAD_PATTERN)
    return dataclasses.replace(model, head_fault=fault)


def _validate_model_settings(settings: dict[str, Any], path: str) -> None:
    """Raise W2vError for a `model.*` key of `settings` whose value is not implemented, or that is unknown and set."""
    recipe.refuse_unsupported(settings, _LIMITS, path)
    if "model.arch" in settings:  # An argparse namespace, which mixes the model's keys with all others.
        return
    known = {*FINE_TUNING.renamed, *FINE_TUNING.derived, *FINE_TUNING.limits, *_LIMITS, *_WAVLM_KEYS}
    ignored = (*FINE_TUNING.ignored, "model.adp_")  # Adapters, if enabled, are rejected by their tensors.
    unknown = [
        f"{key}={value}"
        for key, value in settings.items()
        if value and key.startswith("model.") and key not in known and not key.startswith(ignored)
    ]
    if unknown:
        raise W2vError(
            f"{path} has settings that w2v_xla does not implement: {first_few(unknown, 5)}. If they do not affect the "
            "encoder's output, delete them from the file's cfg."
        )


def _read_wavlm_settings(settings: dict[str, Any], path: str) -> dict[str, Any]:
    if not settings.get("model.gru_rel_pos"):
        raise W2vError(f"{path}: WavLM is implemented only with gru_rel_pos=True, as in the released models.")
    return {
        "model.stack": "wavlm",
        "wavlm.buckets": settings.get("model.num_buckets", 320),
        "wavlm.max_distance": settings.get("model.max_distance", 1280),
        # The file has no pretraining head. A new one is the same as for a WavLM in transformers' format.
        **{key: DEFAULTS[key] for key in ("model.quantize_targets", "model.final_dim", "loss.diversity_weight")},
    }


def _head_settings(path: str, saved: dict[Any, Any]) -> dict[str, Any]:
    settings = inert_pickle.plain(saved.get("cfg") or saved.get("args"))
    criterion, task = (
        settings[name] if isinstance(settings.get(name), dict) else settings for name in ("criterion", "task")
    )
    carried, outputs = inert_pickle.plain(saved.get(OUR_SETTINGS)), getattr(saved["model"][_HEAD], "shape", [0])[0]
    kind, joining = str(task.get("labels") or "ltr"), criterion.get("post_process")
    if isinstance(carried, dict) and carried.get(_ALPHABET):
        alphabet, labels = carried[_ALPHABET], carried.get("ctc.labels", "letters")
    elif joining not in (None, "letter", "none"):
        raise UnusableHead(f"its outputs are neither letters nor phones (criterion.post_process={joining})")
    else:
        listed = fairseq_dictionary.read_symbols(path, saved, kind)
        are_phones = joining == "none" or kind.startswith("ph")
        labels = labels_of(fairseq_dictionary.alphabet_of(listed, "letters"), are_phones)
        alphabet = fairseq_dictionary.alphabet_of(listed, labels)
    if len(alphabet) + 1 != outputs:
        raise UnusableHead(f"it has {outputs} outputs, and the dictionary (dict.{kind}.txt) has {len(alphabet) + 1}")
    return recogniser_settings(alphabet, labels)


def _flatten_settings(saved: Any, path: str) -> dict[str, Any]:
    """Return dotted keys from a nested `cfg`, or from the flat one of WavLM or the `args` of old releases."""
    if not isinstance(saved, dict):
        raise W2vError(f"{path} is not a fairseq checkpoint: it has neither 'cfg' nor 'args'.")
    is_nested = isinstance(saved.get("model"), dict)
    sections = {name: saved.get(name) if is_nested else saved for name in _SECTIONS}
    settings = {
        f"{name}.{key}": value
        for name, section in sections.items()
        if isinstance(section, dict)
        for key, value in section.items()
    }
    return settings | {"model._name": settings.get("model._name") or settings.get("model.arch")}


def write_fairseq(model: SavedModel, destination: Path) -> None:
    config, weights = model.config, model.weights
    if config.model.projects_features and config.model.conv_layers[-1].channels == config.model.encoder_embed_dim:
        raise W2vError(
            "fairseq cannot express model.project_equal_widths=true: it has no projection between equal widths."
        )
    cfg, criterion, prefix, carried = _pretraining_cfg(config), "Wav2vecCriterion", "", config.scoring_settings()
    if config.objective == "ctc":
        symbols, head = fairseq_dictionary.symbols_and_head(config.ctc, weights)
        _write_dictionary(destination.with_name(f"dict.{fairseq_dictionary.LABELS[config.ctc.labels][0]}.txt"), symbols)
        cfg, criterion = _fine_tuning_cfg(config, cfg, destination.parent), "CtcCriterion"
        weights, prefix = weights | head, _FINE_TUNED_PREFIX
        carried[_ALPHABET] = fairseq_dictionary.alphabet_of(symbols, config.ctc.labels)
    history = {"criterion_name": criterion, "optimizer_name": "FairseqAdam", "num_updates": 0}
    saved = {
        "args": None,
        OUR_SETTINGS: carried,
        "cfg": cfg,
        "model": {
            prefix * (not name.startswith("head.")) + fairseq_name(name, config.model): tensor
            for name, tensor in weights.items()
        },
        "optimizer_history": [history | {"lr_scheduler_state": {"best": None}}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    with storage.replacing(destination) as partial, open(partial, "wb") as file:
        torch_zip.save(saved, file)


def _write_dictionary(path: Path, symbols: list[str]) -> None:
    """Writes a file of its own. fairseq pickles one into its checkpoint, which PyTorch 2.6 and later refuse to load."""
    content = "".join(f"{symbol} 1\n" for symbol in symbols).encode()
    if path.exists() and path.read_bytes() != content:
        raise W2vError(f"{path} is another model's dictionary, and this one needs its own. Convert into a new folder.")
    storage.write_bytes(str(path), content)
    log.info(f"fairseq will read the alphabet from {path}.")


def _fine_tuning_cfg(config: Config, pretraining: dict[str, Any], folder: Path) -> dict[str, Any]:
    shared = {"data": str(folder.resolve()), "normalize": config.data.normalize}
    labels, joining = fairseq_dictionary.LABELS[config.ctc.labels]
    model = {"_name": "wav2vec_ctc", "w2v_path": "", "w2v_args": pretraining, "ddp_backend": "legacy_ddp"}
    flat = config.flat()
    return {
        "model": model
        | shared
        | {key.removeprefix("model."): flat[FINE_TUNING.renamed[key]] for key in _FINE_TUNING_KEYS},
        "task": {"_name": "audio_finetuning", "labels": labels, "sample_rate": config.data.sample_rate} | shared,
        "criterion": {"_name": "ctc", "zero_infinity": True, "post_process": joining, "sentence_avg": True},
    }


def _pretraining_cfg(config: Config) -> dict[str, Any]:
    ours = config.flat()
    weights = [config.loss.diversity_weight] if config.model.quantize_targets or config.model.quantize_input else []
    cfg: dict[str, dict[str, Any]] = {
        "model": {"_name": "wav2vec2"},
        "task": {"_name": "audio_pretraining", "data": ""},
        "criterion": {
            "_name": "wav2vec",
            "infonce": True,
            "loss_weights": [*weights, config.loss.feature_penalty_weight],
        },
    }
    for key, our_key in fairseq_keys.RENAMED.items():
        section, _, name = key.partition(".")
        if section in cfg:
            cfg[section][name] = ours[our_key]
    cfg["model"]["checkpoint_activations"] = False  # Fine-tuning has its own setting for this.
    cfg["model"]["require_same_masks"] = True  # fairseq's pretraining fails on rows with unequal counts.
    return cfg | {"lr_scheduler": None}  # Fine-tuning assigns to this key, and fails if it is not there.
