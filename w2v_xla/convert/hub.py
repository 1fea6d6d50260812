"""Models on the Hugging Face Hub, as `owner/name` or `owner/name@revision`."""

import contextlib
import os
import re
from pathlib import Path

from w2v_xla.convert.transformers_files import PEFT_CONFIG, adapter_files
from w2v_xla.convert.transformers_tokenizer import FAST_FILE
from w2v_xla.convert.transformers_tokenizer import FILES as TOKENIZER_FILES
from w2v_xla.errors import W2vError, first_few

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")


def is_hub_name(text: str) -> bool:
    looks_local = text.endswith((".pt", ".bin", ".safetensors")) or os.path.isdir(text.partition("/")[0])
    return not looks_local and _NAME.fullmatch(text) is not None


def fetch_config(name: str, language: str | None) -> str:
    """Fetches a model's config, tokenizer and card, and any language's adapter. Returns their folder in the cache."""
    files = [
        "config.json",
        "*processor_config.json",
        PEFT_CONFIG,
        *(file for file in TOKENIZER_FILES if file != FAST_FILE),
    ]
    folder = _fetch(name, name.partition("@")[2] or None, *files, *(adapter_files(language) if language else ()))
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise W2vError(
            f"{name} has no config.json, so it is not a model for transformers. "
            "If it holds a .pt of fairseq or fairseq2, download that and give its path."
        )
    with contextlib.suppress(W2vError):  # Offline, the cache may lack these. The check below decides if that matters.
        _fetch(name, os.path.basename(folder), "README.md", FAST_FILE)
    files = os.listdir(folder)
    lacks_vocabulary = (
        not {"vocab.json", FAST_FILE} & {*files} and b"ForCTC" in Path(folder, "config.json").read_bytes()
    )
    if lacks_vocabulary or not any(file.endswith("processor_config.json") for file in files):
        _complete(name, folder, lacks_vocabulary)
    return folder


def _complete(name: str, folder: str, lacks_vocabulary: bool) -> None:
    """When the Hub does not answer, its client gives whatever another program has cached, without a word."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    model, commit = name.partition("@")[0], os.path.basename(folder)
    for file in ("preprocessor_config.json", "processor_config.json", *TOKENIZER_FILES):
        if file == FAST_FILE and not lacks_vocabulary:  # vocab.json has all that is needed.
            continue
        try:
            if try_to_load_from_cache(model, file, revision=commit) is None:  # Not even known to be absent.
                hf_hub_download(model, file, revision=commit)
        except Exception as error:
            if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(error, errors.EntryNotFoundError):
                raise W2vError(
                    f"Hugging Face does not answer, and its cache may hold only part of {name}: it has no {file}. "
                    f"Try again, or to use the model as it is there, give the folder {folder}."
                ) from None


def fetch_weights(name: str, folder: str) -> None:
    """Fetches into the `folder` that fetch_config gave. It is named for a commit, so a moving branch does no harm."""
    commit = os.path.basename(folder)
    try:
        _fetch(name, commit, "model*.safetensors", "model.safetensors.index.json")
    except W2vError:
        if not any(Path(folder, file).is_file() for file in ("model.safetensors", "pytorch_model.bin")):
            raise
        return  # Offline, one cached copy of the weights is enough.
    if not any(Path(folder).glob("model*.safetensors")):
        _fetch(name, commit, "pytorch_model*.bin", "pytorch_model.bin.index.json")


def _fetch(name: str, revision: str | None, *patterns: str) -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name.partition("@")[0], revision=revision, allow_patterns=list(patterns))
    except Exception as error:  # The hub's client raises its own types, and those of its HTTP library.
        cause = " ".join(f"{type(error).__name__}: {error}".split())  # The first line has only the HTTP status.
        raise W2vError(
            f"{name} is not a local path, and fetching its {first_few(patterns, 2)} from Hugging Face failed: {cause}"
        ) from None
