"""Opens MODEL: a run folder, a checkpoint, a .pt of fairseq or fairseq2, a transformers folder or a Hub name."""

import dataclasses
import functools
import logging
import posixpath
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from w2v_xla import storage
from w2v_xla.checkpoint.format import INDEX, read_checkpoint
from w2v_xla.checkpoint.models import SavedModel
from w2v_xla.checkpoint.series import checkpoint_path, newest_checkpoint, saved_updates
from w2v_xla.config import Config, differences
from w2v_xla.config.build import build_config
from w2v_xla.config.files import COMMAND_LINE, parse_overrides
from w2v_xla.convert import MODEL_KINDS, hub, inert_pickle
from w2v_xla.convert.fairseq2_format import fairseq2_weights, read_fairseq2
from w2v_xla.convert.fairseq_format import read_fairseq
from w2v_xla.convert.transformers_files import split_language
from w2v_xla.convert.transformers_format import needs_its_weights, read_transformers, read_transformers_config
from w2v_xla.errors import W2vError, shell
from w2v_xla.lazy import mapped

log = logging.getLogger(__name__)

_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


@dataclass(frozen=True)
class FoundModel:
    """Holds what is known of a model before its weights are fetched."""

    config: Config
    open: Callable[[], SavedModel]
    is_run: bool = False  # of ours, so that `config` has all that it was trained with


def read_model(source: str, ema: bool = False, best: bool = False, overrides: Iterable[str] = ()) -> SavedModel:
    """`overrides` state what the model's files do not record, and must agree with all that they do."""
    stated = parse_overrides(overrides)
    model = find_model(source, ema, best, stated).open()
    wished = build_config((source, model.config.flat()), (COMMAND_LINE, stated), stored=True)
    if changed := differences(model.config, wished):
        raise W2vError(f"{', '.join(changed)} cannot be set here: {source} dictates it.")
    return model


def find_model(source: str, ema: bool = False, best: bool = False, stated: Mapping[str, Any] = _NOTHING) -> FoundModel:
    """Finds a model: of a run, its newest checkpoint or its best. What is `stated` fills in what the files lack."""
    source, language = split_language(source)
    path = storage.absolute(source)
    is_file, is_folder = storage.is_file(path), storage.is_folder(path)
    if language and (is_file or is_folder) and not storage.is_file(storage.join(path, "config.json")):
        raise W2vError(
            f"Only a transformers folder has adapters for languages, and not {source}. Leave out :{language}."
        )
    if is_file:
        _refuse_a_part(source)
    elif is_folder and not storage.is_file(storage.join(path, "config.json")):
        saved = _read_run(_best_checkpoint(source) if best else source, "ema" if ema else "model")
        return dataclasses.replace(_found(source, saved), is_run=True)
    elif not is_folder and not hub.is_hub_name(source):
        raise W2vError(f"There is no {source}. Give {MODEL_KINDS}.")
    if ema or best:
        raise W2vError(f"{'--ema' if ema else '--best'} is for runs of w2v-train, and {source} is not one.")
    if is_file:
        return _found(source, _read_pickled(path, stated))
    if not is_folder:
        return _on_hub(source, stated, language)
    return _found(source, read_transformers(path, read_transformers_config(path, stated, language), language))


def _found(source: str, model: SavedModel) -> FoundModel:
    def finite(name: str, weight: Tensor) -> Tensor:
        if not weight.isfinite().all():
            raise W2vError(
                f"{source} has NaN or infinite weights, in {name}. Its training diverged: use an earlier checkpoint."
            )
        return weight

    weights = {name: mapped(weight, functools.partial(finite, name)) for name, weight in model.weights.items()}
    return FoundModel(model.config, lambda: dataclasses.replace(model, weights={**weights}))


def _on_hub(name: str, stated: Mapping[str, Any], language: str | None) -> FoundModel:
    folder = hub.fetch_config(name, language)
    config = read_transformers_config(folder, stated, language)

    def fetch() -> FoundModel:
        hub.fetch_weights(name, folder)
        return _found(name, read_transformers(folder, config, language))

    if needs_its_weights(folder, config, language):
        return fetch()
    return FoundModel(config, lambda: fetch().open())


def _read_run(source: str, part: str) -> SavedModel:
    path = storage.absolute(source)
    is_checkpoint = storage.is_file(storage.join(path, INDEX))
    checkpoint = read_checkpoint(path, (part,)) if is_checkpoint else newest_checkpoint(path, (part,))
    if checkpoint is None:
        raise W2vError(f"{source} holds no checkpoint. Give {MODEL_KINDS}.")
    if not is_checkpoint and (newest := max(saved_updates(path))) > checkpoint.progress.update:
        raise W2vError(
            f"The newest checkpoint of {source}, of update {newest:,}, is damaged. Restore it, or give the one before "
            f"by its own name: {shell(checkpoint.path)}"
        )
    if not getattr(checkpoint.state, part):
        raise W2vError(f"{checkpoint.path} has no averaged weights: it was trained without optimizer.ema_decay.")
    return SavedModel(checkpoint.config, getattr(checkpoint.state, part), checkpoint=checkpoint.path)


def _best_checkpoint(source: str) -> str:
    run_dir = storage.absolute(source)
    if storage.is_file(storage.join(run_dir, INDEX)):
        raise W2vError(f"{source} is one checkpoint. For --best, give its run folder.")
    if (newest := newest_checkpoint(run_dir, parts=())) is None:
        raise W2vError(f"{source} holds no checkpoint. Give {MODEL_KINDS}.")
    if (update := newest.progress.best_update) is None:
        raise W2vError(
            f"{source} has no best checkpoint, as no validation (data.valid) has scored one; data2vec's never does. "
            "Without --best, the newest is used."
        )
    if not storage.is_file(storage.join(path := checkpoint_path(run_dir, update), INDEX)):
        raise W2vError(
            f"The best checkpoint of {source}, of update {update:,}, is gone; checkpoint.keep_best keeps it. "
            "Without --best, the newest is used."
        )
    log.info(f"The best checkpoint of {source} is that of update {update:,}.")
    return path


def _read_pickled(path: str, stated: Mapping[str, Any]) -> SavedModel:
    saved = inert_pickle.load(path)
    weights = fairseq2_weights(saved) if isinstance(saved, dict) else None
    return read_fairseq2(path, weights, stated) if weights else read_fairseq(path, saved, stated)


def _refuse_a_part(file: str) -> None:
    folder, name = posixpath.split(file)
    if name.endswith((".safetensors", ".json", "README.md")) or name.startswith("pytorch_model"):
        has_rest = any(storage.is_file(storage.join(folder, index)) for index in ("config.json", INDEX, "run.json"))
        fix = f"Give its folder, {shell(folder or '.')}" if has_rest else "Give a folder that has its config.json too"
        raise W2vError(
            f"{file} is only a part of a model, which needs both weights and settings. "
            f"{fix}{', with --ema' * name.startswith('ema.')}."
        )
