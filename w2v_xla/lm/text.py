"""Turns ordinary prose into the words, or the symbols, that a recogniser would write for it."""

import dataclasses
import functools
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence

from w2v_xla.errors import W2vError, first_few
from w2v_xla.lm.folder import has_both_cases, writes_punctuation
from w2v_xla.lm.ngrams import END, START, UNKNOWN
from w2v_xla.lm.sources import Sentence
from w2v_xla.objectives.ctc.normaliser import SPACE, UNSPACED, normalised
from w2v_xla.objectives.ctc.settings import TEXT_RULES
from w2v_xla.objectives.ctc.text import Alphabet, spelt

log = logging.getLogger(__name__)

_MOST_UNWRITABLE = 0.5


class Tokeniser:
    """Normalises text as the model's transcripts were, and then drops the case and punctuation that it cannot write.

    An imported model has no record of how its transcripts were made plain: only its alphabet shows it.
    """

    def __init__(self, alphabet: Alphabet, sentences: Sequence[Sentence]):
        self.alphabet, self._symbols = alphabet, set(alphabet.symbols)
        sample = "".join(each.text for each in sentences[:: 1 + len(sentences) // 1000])
        is_unspaced = 2 * len(UNSPACED.findall(sample)) > sum(map(str.isalpha, sample))
        self.of_symbols = is_unspaced or not alphabet.is_of_letters or SPACE not in self._symbols
        config, has_one_case = alphabet.config, not has_both_cases(alphabet.symbols)
        if alphabet.is_of_letters and has_one_case and not config.lowers:
            is_turkish = self._symbols & set("\u0130\u0131") and set(sample) & set("\u0130\u0131")
            language = config.language or ("tr" if is_turkish else None)
            config = dataclasses.replace(config, lower_case=True, language=language, text_rules=TEXT_RULES)
        if alphabet.is_of_letters and not config.drops_punctuation:
            # Tags stay dropped, and in text without punctuation so do quotation marks, but not apostrophes.
            marks = {each for each in self._symbols if len(each) == 1 and unicodedata.category(each)[0] == "P"}
            keep = config.keep + "".join(sorted(marks - set("[" if writes_punctuation(alphabet.symbols) else "['")))
            config = dataclasses.replace(config, drop_punctuation=True, keep=keep, text_rules=TEXT_RULES)
        self._config = config
        self._folded = Alphabet(dataclasses.replace(config, text_rules=TEXT_RULES))
        self._spelt = functools.cache(self._spell)

    def __call__(self, sentence: Sentence) -> list[str]:
        words = normalised(sentence.text, self._config, sentence.language).split()
        return [token for word in words for token in self._spelt(word)]

    def _spell(self, word: str) -> list[str]:
        symbols = [each for symbol in self._folded.split(word) for each in self._as_written(symbol)]
        return [
            UNKNOWN if each in (START, END) else each for each in (symbols if self.of_symbols else ["".join(symbols)])
        ]

    def _as_written(self, symbol: str) -> list[str]:
        """Returns the model's symbols for one of the text's. The model may have capitals, or its accents apart."""
        if not self.alphabet.is_of_letters:
            return [symbol]
        if output := self._folded.outputs.get(symbol):
            return [self.alphabet.symbols[output - 1]]
        forms = (unicodedata.normalize("NFD", symbol), symbol.upper(), unicodedata.normalize("NFD", symbol.upper()))
        return list(next(filter(self._symbols.issuperset, forms if self._config.lowers else forms[:1]), [symbol]))

    def check(self, sentences: list[list[str]]) -> None:
        """Names what the model cannot write, which stays in the n-grams as the context of other words."""
        counts, unit = Counter(word for each in sentences for word in each), "symbols" if self.of_symbols else "words"
        lacking = {word: set(self.alphabet.split(word)) - self._symbols for word in counts}
        if not (unwritable := Counter({word: count for word, count in counts.items() if lacking[word]})):
            return
        symbols = dict.fromkeys(symbol for word, _ in unwritable.most_common() for symbol in sorted(lacking[word]))
        examples = first_few([f"{word!r} x {count:,}" for word, count in unwritable.most_common()], 10)
        finding = f"The model cannot write {unwritable.total():,} of the text's {counts.total():,} {unit}: {examples}."
        finding += "" if self.of_symbols else f" It lacks {spelt(symbols)}."
        if unwritable.total() > _MOST_UNWRITABLE * counts.total():
            raise W2vError(f"{finding} Give text in the script and the labels of its transcripts.")
        log.warning(f"{finding} They are never decoded: spell them as transcripts do, with numbers written out.")
