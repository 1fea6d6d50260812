"""A CTC head's alphabet, as fairseq's dictionary. That begins with four symbols of its own, the first for the blank."""

import posixpath
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from w2v_xla import storage
from w2v_xla.convert import inert_pickle
from w2v_xla.convert.names import WORD_END, UnusableHead, exported_symbols
from w2v_xla.data.manifests.rows import bad_line, checked_text, text_lines
from w2v_xla.errors import W2vError
from w2v_xla.lazy import Source, read
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.settings import CtcConfig

# What fairseq calls each kind of labels, and how it joins them.
LABELS = {"letters": ("ltr", "letter"), "symbols": ("phn", "none")}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# transformers calls the blank <pad>, so that and <s> swap names.
AFTER_THE_BLANK = ["<s>", *_SPECIAL[2:]]
_NEVER = -1e4  # The bias of an output that only fairseq has.


def read_symbols(path: str, saved: dict[Any, Any], labels: str) -> list[str]:
    """Reads the dictionary's own symbols from the checkpoint, or for an old one from the file beside it."""
    task = inert_pickle.plain(saved.get("task_state"))
    dictionary = task.get("target_dictionary") if isinstance(task, dict) else None
    if isinstance(dictionary, dict) and isinstance(dictionary.get("symbols"), list):
        return dictionary["symbols"][len(_SPECIAL) :]
    name = posixpath.basename(f"dict.{labels}.txt")
    if not storage.is_file(beside := storage.join(posixpath.dirname(path), name)):
        raise UnusableHead(f"it holds no dictionary; put its {name} beside it")
    try:
        return [_symbol(line, beside, number) for number, line in text_lines(beside)]
    except W2vError as error:
        raise UnusableHead(str(error).rstrip(".")) from None


def _symbol(line: str, path: str, number: int) -> str:
    cells = (checked_text(line, path, number) or "").removesuffix("#fairseq:overwrite").split()
    if len(cells) != 2 or not cells[1].isdecimal():
        raise bad_line(path, number, f"expected a symbol, a space and a count; got {line[:60]!r}")
    return cells[0]


def alphabet_of(listed: list[str], labels: str) -> list[str]:
    return [*AFTER_THE_BLANK, *(SPACE if each == WORD_END and labels == "letters" else each for each in listed)]


def symbols_and_head(config: CtcConfig, weights: Mapping[str, Source]) -> tuple[list[str], dict[str, Tensor]]:
    """Returns the symbols for the dictionary's file, and the head with its rows in the dictionary's order."""
    ours = [None, *exported_symbols(config)]
    rows = [0, *(ours.index(symbol) if symbol in ours else len(ours) for symbol in AFTER_THE_BLANK)]
    listed = {row: symbol for row, symbol in enumerate(ours) if symbol and row not in rows}
    rows += listed
    weight, bias = read(weights["head.weight"]), read(weights["head.bias"])
    return list(listed.values()), {
        "head.weight": torch.cat([weight, torch.zeros_like(weight[:1])])[rows],
        "head.bias": torch.cat([bias, torch.full((1,), _NEVER)])[rows],
    }
