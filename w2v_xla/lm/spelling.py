"""Matches a recogniser's symbols to the words of a language model, whose case or accents may be written otherwise."""

import logging
import unicodedata
from collections.abc import Callable, Iterator

import regex

from w2v_xla.errors import W2vError, first_few
from w2v_xla.lm.ngrams import Ngrams
from w2v_xla.objectives.ctc.normaliser import SPACE, UNSPACED, has_dotless_i
from w2v_xla.objectives.ctc.text import Alphabet

log = logging.getLogger(__name__)

WORD_START = "\u2581"
# The library would take these for a blank, a word's edge, or one of KenLM's own words.
_SPECIAL = regex.compile(rf"(?i)[\s\0{WORD_START}]|^##|^[<\[](unk|pad|/?s)[>\]]$")
_PRIVATE_USE = 0xF0000
_LEAST_SHARED, _USUALLY_SHARED = 0.25, 0.9


class Spelling:
    """Holds the `tokens` that write the n-grams' words: one for each output, with the blank's first.

    If the n-grams are `of_symbols`, such as characters or phones, each token is a word and spaces are passed over.
    """

    def __init__(self, ngrams: Ngrams, alphabet: Alphabet, of_symbols: bool | None = None):
        """Without `of_symbols` the n-grams are someone else's: their words tell, and must suit the alphabet."""
        is_foreign = of_symbols is None
        if of_symbols is None:
            single = sum(regex.fullmatch(r"\X", word) is not None for word in ngrams.words) > 0.8 * len(ngrams.words)
            of_symbols = single or not alphabet.is_of_letters or SPACE not in alphabet.symbols
        self.of_symbols = of_symbols
        choices = ((tokens, self._written(ngrams.words, tokens)) for tokens in _spellings(alphabet))
        self.tokens, self.words = max(choices, key=lambda choice: len(choice[1]))
        if is_foreign:
            # A model of characters may know far more of them than a recogniser has met.
            self._check(ngrams, min(len(ngrams.words), len(self.tokens)) if single else len(ngrams.words))

    def _written(self, words: list[str], tokens: list[str]) -> list[str]:
        known = set(tokens)
        if self.of_symbols:
            return [word for word in words if word in known]
        letters = {letter for token in known for letter in token}
        return [word for word in words if letters.issuperset(word)]

    def _check(self, ngrams: Ngrams, expected: int) -> None:
        written = set(self.words)
        others = first_few([repr(word) for word in ngrams.words if word not in written])
        finding = f"The model can write {len(written):,} of the {len(ngrams.words):,} words of {ngrams.source}"
        if len(written) <= _LEAST_SHARED * expected:
            raise W2vError(
                f"{finding}, and not {others or 'any'}. It is of another script, or of words where the model writes "
                "phones or no spaces. Make one for this model with w2v-lm."
            )
        if len(written) < _USUALLY_SHARED * expected:
            log.warning(f"{finding}, and not {others}. w2v-lm makes one that is spelt as the model spells.")
        if not self.of_symbols and 2 * sum(map(bool, map(UNSPACED.match, written))) > len(written):
            log.warning(
                f"{ngrams.source} is of words, so it does nothing unless the model writes spaces between them. w2v-lm "
                "makes one of characters."
            )


def _spellings(alphabet: Alphabet) -> Iterator[list[str]]:
    """Yields each different way to write the outputs. Of two that write as many words, the first is the better."""
    is_turkish = "\u0130" in alphabet.symbols or has_dotless_i(alphabet.config.language)
    cases: list[Callable[[str], str]] = [
        alphabet.in_lower_case,
        lambda symbol: (symbol.replace("i", "\u0130") if is_turkish else symbol).upper(),
    ]
    # N-grams in one case suit both cases of a letter, but `S` and `s` may be two phones.
    cases.insert(len(cases) if alphabet.is_of_letters else 0, str)
    seen = []
    for case in cases:
        for decompose in (str, lambda symbol: unicodedata.normalize("NFD", symbol)):
            tokens = ["", *(_plain(decompose(case(symbol)), place) for place, symbol in enumerate(alphabet.symbols))]
            if tokens not in seen:
                seen.append(tokens)
                yield tokens


def _plain(symbol: str, place: int) -> str:
    return SPACE if symbol.isspace() else chr(_PRIVATE_USE + place) if _SPECIAL.search(symbol) else symbol
