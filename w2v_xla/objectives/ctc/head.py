"""The alphabet of a new run, and what it takes over from the head of the model that it starts from."""

import dataclasses
import logging
from collections.abc import Mapping

from torch import Tensor

from w2v_xla.data.mixture import Mixture
from w2v_xla.errors import W2vError
from w2v_xla.lazy import Source, read
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.normaliser import SPACE
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet, spelt
from w2v_xla.objectives.ctc.transcripts import count_symbols, unknown_symbols

log = logging.getLogger(__name__)


def choose_alphabet(mixture: Mixture, ours: CtcConfig, theirs: CtcConfig | None, init_from: str | None) -> list[str]:
    """Returns the alphabet that is stated or stored, or the trained head's with what it lacks, or else a new one."""
    if theirs and theirs.labels != ours.labels:
        raise W2vError(
            f"The head of {init_from} writes {theirs.labels}, and this run has ctc.labels={ours.labels}. Set "
            f"ctc.labels={theirs.labels} to keep that head, or ctc.new_head=true for a new one."
        )
    if ours.alphabet:
        if unknown := unknown_symbols(mixture, Alphabet(ours))[1]:
            raise W2vError(
                f"The training transcripts have {ours.labels} that this run's alphabet lacks: {unknown}. Put those "
                "transcripts right, or start a run in a new run_dir without ctc.alphabet."
            )
        return ours.alphabet
    if theirs is None:
        return sorted({*[SPACE] * (ours.labels == "letters"), *count_symbols(mixture, Alphabet(ours))})
    inherited = Alphabet(dataclasses.replace(ours, alphabet=theirs.symbols))
    wanted, symbols = count_symbols(mixture, inherited), list(theirs.symbols)
    for place, symbol in enumerate(symbols):
        other_case = _in_other_case(symbol, inherited)
        is_wanted = other_case in wanted or (ours.lowers and len(symbol) == 1 and other_case.islower())
        if is_wanted and symbol not in wanted and other_case not in symbols:
            symbols[place] = other_case
    if lacking := sorted(wanted.keys() - set(symbols)):
        log.info(f"The head of {init_from} gains a row for each of {spelt(lacking)}.")
    return symbols + lacking


def with_trained_rows(
    new: Mapping[str, Source], trained: Mapping[str, Source], ours: CtcConfig, theirs: CtcConfig
) -> dict[str, Tensor]:
    """Returns the `new` head, with the `trained` one's rows for the blank and for each symbol that it knows."""
    source = Alphabet(dataclasses.replace(theirs, lower_case=False, language=ours.language))
    recased = {
        _in_other_case(symbol, source): row for symbol, row in source.outputs.items() if symbol not in ours.symbols
    }
    known = recased | source.outputs
    pairs = [(BLANK, BLANK), *((row, known[each]) for row, each in enumerate(ours.symbols, start=1) if each in known)]
    rows, trained_rows = map(list, zip(*pairs))
    head = {name: read(new[name]).clone() for name in ("head.weight", "head.bias")}
    for name, tensor in head.items():
        tensor[rows] = read(trained[name])[trained_rows]
    return head


def _in_other_case(symbol: str, alphabet: Alphabet) -> str:
    """Case tells phones apart, so only letters have another."""
    if not alphabet.is_of_letters:
        return symbol
    return symbol.upper() if symbol.islower() else alphabet.in_lower_case(symbol)
