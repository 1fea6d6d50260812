"""Writes and reads the folder of w2v-lm: the n-grams, and lm.json with their weights and what they were made for."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from w2v_xla import storage
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.text import Alphabet, spelt
from w2v_xla.outputs import OutputWriter, move_to_backup

log = logging.getLogger(__name__)

INDEX, FORMAT = "lm.json", "w2v-lm 1"
_COMMAND = "w2v-lm"
_FILES = ("lm.arpa", "lm.bin")


class Weights(NamedTuple):
    alpha: float  # multiplies the language model's log-probability
    beta: float  # is added for each word
    unknown: float  # is added to the log10 of the probability of an unknown word


UNTUNED = Weights(0.2, 1.0, -2.0)


def check_destination(folder: str) -> None:
    """Refuses a place in which writing would replace something that w2v-lm did not write."""
    if storage.is_file(folder):
        raise W2vError(f"{folder} is a file. Give --out a folder.")
    for name in (INDEX, *_FILES):
        OutputWriter(_COMMAND).validate_path(storage.join(folder, name))


def write_folder(
    folder: str, ngrams: Path, alphabet: Alphabet, of_symbols: bool, weights: Weights | None, record: dict[str, Any]
) -> None:
    """Write the n-grams and then the index. Until that is replaced, the earlier index finds its n-grams' backup."""
    check_destination(folder)
    index = {"format": FORMAT, "file": ngrams.name, "checksum": storage.checksum(str(ngrams)), "of_symbols": of_symbols}
    index |= {"weights": weights and weights._asdict(), **record}
    index |= {"labels": alphabet.config.labels, "alphabet": alphabet.symbols}
    path, writer = storage.join(folder, ngrams.name), OutputWriter(_COMMAND)
    if not storage.is_file(path) or storage.checksum(path) != index["checksum"]:  # Tuning again keeps the n-grams.
        with open(ngrams, "rb") as source, writer.open_file(path) as file:
            shutil.copyfileobj(source, file)
    content = json.dumps(index, indent=1, ensure_ascii=False)
    writer.write_bytes(storage.join(folder, INDEX), f"{content}\n".encode(errors="backslashreplace"))
    for name in set(_FILES) - {ngrams.name}:
        if storage.is_file(stale_path := storage.join(folder, name)):
            move_to_backup(stale_path)


def read_folder(folder: str, alphabet: Alphabet) -> tuple[str, Weights | None, bool]:
    """Returns the file of n-grams, their weights unless greedy decoding was better, and whether they are of symbols."""
    if not (index := _index(folder)):
        raise W2vError(
            f"{folder} has no {INDEX} of w2v-lm that can be read. Run w2v-lm again, or name an ARPA or KenLM file."
        )
    paths = (storage.join(folder, name) for name in storage.list_names(folder) if name.startswith(index["file"]))
    if not (path := next((path for path in paths if storage.checksum(path) == index["checksum"]), None)):
        raise W2vError(
            f"{storage.join(folder, index['file'])} is missing or has changed since w2v-lm wrote it. Run w2v-lm again."
        )
    theirs, ours = _style(index["labels"], index["alphabet"]), _style(alphabet.config.labels, alphabet.symbols)
    other = sorted({each.casefold() for each in index["alphabet"]} ^ {each.casefold() for each in alphabet.symbols})
    if theirs != ours:
        raise W2vError(f"{folder} is for a model that writes {theirs}, and this one writes {ours}. Run w2v-lm for it.")
    if 2 * len(other) > len(alphabet.symbols):
        raise W2vError(f"{folder} is for another alphabet: they differ in {spelt(other)}. Run w2v-lm for this model.")
    if other:
        log.warning(f"{folder} is for an alphabet that differs in {spelt(other)}. Run w2v-lm for this model.")
    return path, index["weights"], index["of_symbols"]


def _style(labels: str, symbols: list[str]) -> str:
    """Names a normalisation by what the alphabet can write. The settings of an imported model do not record it."""
    if labels != "letters":
        return "symbols such as phones"
    cases = "both cases" if has_both_cases(symbols) else "one case"
    return f"{cases} {'with' if writes_punctuation(symbols) else 'without'} punctuation"


def has_both_cases(symbols: list[str]) -> bool:
    letters = [symbol for symbol in symbols if symbol[0].isalpha()]
    return any(map(str.isupper, letters)) and any(map(str.islower, letters))


def writes_punctuation(symbols: list[str]) -> bool:
    """Tells by the comma: a full stop may be left inside a word."""
    return bool(set(symbols) & set(",\u060c\u3001\uff0c"))


def _index(folder: str) -> dict[str, Any] | None:
    """Returns the folder's index, if it has a sound one of ours."""
    if not storage.is_file(path := storage.join(folder, INDEX)):
        return None
    try:
        index = json.loads(storage.read_bytes(path))
        weights = index["weights"] and Weights(**{key: float(value) for key, value in index["weights"].items()})
        is_whole = index.keys() >= {"checksum", "of_symbols", "labels", "alphabet"} and index["file"] in _FILES
        return index | {"weights": weights} if is_whole and index["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
