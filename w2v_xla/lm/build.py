"""Makes the n-grams of w2v-lm from its TEXT."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from w2v_xla.data.held_out.registry import HeldOutRegistry
from w2v_xla.data.manifests.base import Reading
from w2v_xla.errors import W2vError
from w2v_xla.lm.held_out import require_unseen_transcripts, without_held_out
from w2v_xla.lm.kneser_ney import write_arpa
from w2v_xla.lm.ngrams import Ngrams, holds_ngrams, open_ngrams
from w2v_xla.lm.sources import Sentence, is_corpus, read_sentences, separate_held_out
from w2v_xla.lm.spelling import Spelling
from w2v_xla.lm.text import Tokeniser
from w2v_xla.objectives.ctc.text import Alphabet

log = logging.getLogger(__name__)

_ORDER_OF_WORDS, _ORDER_OF_SYMBOLS = 4, 6


@contextlib.contextmanager
def built(
    sources: list[str], alphabet: Alphabet, registry: HeldOutRegistry, reading: Reading
) -> Iterator[tuple[Ngrams, Spelling]]:
    """Gives the n-grams of texts and corpora, without what is held out. One source may be n-grams already."""
    sources, held_out = separate_held_out(sources, registry, reading)
    if ready := [source for source in sources if not is_corpus(source) and holds_ngrams(source)]:
        if len(sources) > 1:
            raise W2vError(f"{ready[0]} is a language model already, and no text can be added to it. Give it alone.")
        with open_ngrams(ready[0]) as ngrams:
            if ngrams.file.suffix == ".arpa":
                require_unseen_transcripts(ngrams, held_out)
            log.warning(f"If the text of {ready[0]} had some validation or test sentences, scores with it are false.")
            yield ngrams, Spelling(ngrams, alphabet)
        return
    with tempfile.TemporaryDirectory(prefix="w2v-") as scratch:
        path = Path(scratch, "lm.arpa")
        of_symbols = _estimate(read_sentences(sources, reading, registry), sources, alphabet, held_out, path)
        with open_ngrams(str(path)) as ngrams:
            yield ngrams, Spelling(ngrams, alphabet, of_symbols)


def _estimate(
    written: list[Sentence], sources: list[str], alphabet: Alphabet, held_out: list[Sentence], path: Path
) -> bool:
    """Writes an ARPA file, and says whether it is of symbols."""
    tokenise = Tokeniser(alphabet, written)
    if not (sentences := list(filter(None, map(tokenise, written)))):
        raise W2vError(f"There is no word in {', '.join(sources)}.")
    tokenise.check(sentences)
    sentences = without_held_out(sentences, held_out, tokenise)
    write_arpa(sentences, _ORDER_OF_SYMBOLS if tokenise.of_symbols else _ORDER_OF_WORDS, path)
    log.info(
        f"Counted {sum(map(len, sentences)):,} {'symbols' if tokenise.of_symbols else 'words'} in {len(sentences):,} "
        f"sentences, such as {' '.join(sentences[0][:20])!r}."
    )
    return tokenise.of_symbols
