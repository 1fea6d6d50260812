"""The functions that the commands are made of."""

import logging
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from w2v_xla import storage
from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.format import read_checkpoint
from w2v_xla.config import Config, TrainConfig
from w2v_xla.config.build import checked_copy
from w2v_xla.config.loading import load_config
from w2v_xla.convert.export import exported
from w2v_xla.convert.fairseq_format import write_fairseq
from w2v_xla.convert.families import WAV2VEC2, family_of
from w2v_xla.convert.model_card import Training
from w2v_xla.convert.source import read_model
from w2v_xla.convert.transformers_format import UNFINISHED, write_transformers
from w2v_xla.errors import W2vError
from w2v_xla.inference.alignment.align import Alignment
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.precision import resolve_precision
from w2v_xla.inference.transcripts import Transcript, Utterance, Word
from w2v_xla.model.ops import index_put
from w2v_xla.training.run import TrainResult, run_training
from w2v_xla.training.run_folder import read_metrics

__all__ = [
    "Alignment",
    "PretrainedModel",
    "TrainResult",
    "Transcript",
    "Utterance",
    "Word",
    "convert_model",
    "index_put",
    "load_model",
    "train",
]

log = logging.getLogger(__name__)


def train(config: Config | str | os.PathLike[str], *, xla_metrics_debug: bool = False) -> TrainResult:
    """Trains to train.max_updates, continuing from what run_dir holds."""
    config = checked_copy(config) if isinstance(config, Config) else load_config(config)
    return run_training(config, xla_metrics_debug)


def load_model(
    source: str | os.PathLike[str],
    *,
    device: str = "cpu",
    ema: bool = False,
    best: bool = False,
    overrides: Iterable[str] = (),
    precision: str = "fp32",
) -> PretrainedModel:
    """Opens a run folder, a checkpoint, a .pt of fairseq or fairseq2, a transformers folder or a Hugging Face name."""
    device = checked_copy(Config(device=device)).device
    settings = TrainConfig(precision=resolve_precision(precision, device), compile=False)
    saved = read_model(os.fspath(source), ema, best, overrides)
    return PretrainedModel(saved, open_backend(device, settings, embedded=True))


def convert_model(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: Literal["hf", "fairseq"],
    *,
    ema: bool = False,
    best: bool = False,
    overrides: Iterable[str] = (),
) -> None:
    """Writes a transformers folder or a fairseq .pt. It never writes over an existing model."""
    if to not in ("hf", "fairseq"):
        raise W2vError(f"Cannot convert to {to!r}. Choose hf or fairseq.")
    if storage.is_url(os.fspath(destination)):
        raise W2vError(f"{destination}: convert to a local path, then copy the result.")
    path = Path(destination).expanduser()
    if path.is_dir() and to == "fairseq":
        raise W2vError(f"{path} is a folder. Give the name of a new .pt file.")
    names = {each.name for each in path.iterdir() if not each.name.endswith(".partial")} if path.is_dir() else set()
    if path.is_file() or (names and not (path / UNFINISHED).is_file()):
        raise W2vError(f"{path} already exists. Remove it, or choose another name.")
    saved = read_model(os.fspath(source), ema, best, overrides)
    if to == "fairseq" and (family := family_of(saved.config)) is not WAV2VEC2:
        raise W2vError(f"{source} is a model of {family.title}, and only wav2vec 2.0 goes to fairseq. Use --to hf.")
    whole = exported(saved)
    if whole.missing and to == "fairseq":
        log.warning(
            f"The model has no {', '.join(whole.missing)}. fairseq needs these parts, so they get random weights."
        )
    if to == "hf":
        write_transformers(whole, path, _training_of(saved.checkpoint, ema) if saved.checkpoint else None)
    else:
        write_fairseq(whole, path)


def _training_of(checkpoint: str, ema: bool) -> Training:
    update = read_checkpoint(checkpoint, parts=()).progress.update
    lines = [] if ema else read_metrics(posixpath.dirname(posixpath.dirname(checkpoint)))
    return Training(update, next((line for line in lines if (line["update"], line["split"]) == (update, "valid")), {}))
