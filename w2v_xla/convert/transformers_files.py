"""The config and the weights in a transformers folder, with those of one of MMS's languages in their place."""

import posixpath
import re
from typing import Any

from w2v_xla import storage
from w2v_xla.checkpoint.tensor_files import open_safetensors
from w2v_xla.convert import inert_pickle
from w2v_xla.convert.transformers_tokenizer import LANGUAGE, read_json
from w2v_xla.errors import W2vError, first_few
from w2v_xla.lazy import Source

PEFT_CONFIG = "adapter_config.json"
_HEAD = "lm_head.weight"


def split_language(source: str) -> tuple[str, str | None]:
    """Parts MODEL:LANG, unless a file or a folder has that whole name."""
    match = re.fullmatch(r"(.+):(\w[\w-]*)", source)
    if match and not any(exists(storage.absolute(source)) for exists in (storage.is_file, storage.is_folder)):
        return match[1], match[2]
    return source, None


def adapter_files(language: str) -> tuple[str, str]:
    return f"adapter.{language}.safetensors", f"adapter.{language}.bin"


def read_config(folder: str, language: str | None) -> dict[str, Any]:
    config = read_json(storage.join(folder, "config.json"))
    if language is None:
        return config
    if config.get("adapter_attn_dim") is None:
        raise W2vError(f"{folder} has no adapters for languages, as MMS has. Leave out :{language}.")
    return config | {LANGUAGE: language, "vocab_size": _read_adapter(folder, language)[_HEAD].shape[0]}


def read_weights(folder: str, language: str | None) -> dict[str, Source]:
    if storage.is_file(storage.join(folder, PEFT_CONFIG)):
        raise W2vError(
            f"{folder} has a PEFT adapter ({PEFT_CONFIG}), whose tensors would be ignored. Merge it into the model "
            "with PEFT's merge_and_unload(), and save the result in a new directory."
        )
    weights = _read_weights(folder)
    if language is None:
        return weights
    adapter, replaced = _read_adapter(folder, language), {x for x in weights if re.search("adapter_layer|lm_head", x)}
    if odd := sorted(replaced ^ adapter.keys()):
        raise W2vError(f"The adapter for {language} is not one of {folder}: the two differ in {first_few(odd)}.")
    return weights | adapter


def _read_adapter(folder: str, language: str) -> dict[str, Source]:
    for name in adapter_files(language):
        if storage.is_file(path := storage.join(folder, name)):
            if _HEAD not in (weights := _read_tensors(path)):
                raise W2vError(f"{path} has no {_HEAD}, so it is not a recogniser's adapter.")
            return weights
    known = read_json(path) if storage.is_file(path := storage.join(folder, "vocab.json")) else {}
    alike = sorted(code for code in known if code != language and code.startswith(language[:2].lower()))
    fix = f"Its vocab.json has {first_few(alike)}" if alike else "The languages are the keys of its vocab.json"
    raise W2vError(f"{folder} has no {adapter_files(language)[0]}. {fix}.")


def _read_weights(folder: str) -> dict[str, Source]:
    """As in transformers, a whole file wins over an index, which an earlier save may have left."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if storage.is_file(storage.join(folder, name)):
            files = [name]
        elif storage.is_file(index := storage.join(folder, f"{name}.index.json")):
            files = sorted({posixpath.basename(file) for file in read_json(index).get("weight_map", {}).values()})
        else:
            continue
        return {key: tensor for file in files for key, tensor in _read_tensors(storage.join(folder, file)).items()}
    raise W2vError(f"{folder} has neither model.safetensors nor pytorch_model.bin.")


def _read_tensors(path: str) -> dict[str, Source]:
    try:
        saved = open_safetensors(path) if path.endswith("tensors") else inert_pickle.load(path)
        return {str(name): tensor for name, tensor in saved.items() if isinstance(tensor, Source)}
    except (ValueError, AttributeError) as error:
        raise W2vError(f"{path} is damaged ({error}). Download or copy it again.") from None
