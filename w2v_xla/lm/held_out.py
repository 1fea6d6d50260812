"""Keeps validation and test transcripts out of a language model's text, where they would make scores false."""

import functools
import itertools
import logging
from collections import defaultdict

import numpy as np
import regex

from w2v_xla.errors import W2vError, first_few
from w2v_xla.lm.ngrams import Ngrams
from w2v_xla.lm.sources import Sentence, in_sentences
from w2v_xla.lm.text import Tokeniser

log = logging.getLogger(__name__)

# Any text has phrases as short as "thank you" by chance. A long transcript is known by any run of it, as a book and
# what was read from it differ here and there.
_SHORTEST_WORDS, _RUN_WORDS = 4, 8
_SHORTEST_SYMBOLS, _RUN_SYMBOLS = 10, 24
# Common phrases give a large model all the trigrams of a few sentences that it has not seen.
_ARPA_ORDER, _MAX_SEEN_FRACTION = 3, 0.3
_PUNCTUATION = regex.compile(r"\p{P}")


def without_held_out(sentences: list[list[str]], held_out: list[Sentence], tokenise: Tokeniser) -> list[list[str]]:
    """Leaves out each sentence that shares a passage with a transcript, wherever the lines and sentences break."""
    shortest, run = (_SHORTEST_SYMBOLS, _RUN_SYMBOLS) if tokenise.of_symbols else (_SHORTEST_WORDS, _RUN_WORDS)
    key = functools.cache(lambda word: _PUNCTUATION.sub("", word).casefold())

    def plain(words: list[str]) -> tuple[str, ...]:
        return tuple(filter(None, map(key, words)))

    passages: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)  # by how they start
    short = set()
    for transcript in held_out:
        for part in {transcript.text, *in_sentences(transcript.text)}:
            if len(words := plain(tokenise(transcript._replace(text=part)))) >= shortest:
                for start in range(max(1, len(words) - run + 1)):
                    passages[words[start : start + shortest]].add(words[start : start + run])
            elif words and part == transcript.text:
                short.add(words)
    plains = list(map(plain, sentences))
    text, ends = tuple(itertools.chain.from_iterable(plains)), np.cumsum(list(map(len, plains)))
    is_shared = np.zeros(len(sentences), bool)
    for start in range(len(text) if passages else 0):
        for passage in passages.get(text[start : start + shortest], ()):
            if text[start : start + len(passage)] == passage:
                first, last = ends.searchsorted([start, start + len(passage) - 1], "right")
                is_shared[first : last + 1] = True
    if is_shared.all():
        raise W2vError("Every sentence of the text is also in a validation or test transcript. Give other text.")
    if is_shared.any():
        log.warning(
            f"Left out {is_shared.sum():,} of {len(sentences):,} sentences, as validation or test transcripts have "
            f"them too, in whole or in part. The first is {' '.join(sentences[is_shared.argmax()])[:200]!r}."
        )
    if kept := sorted(short.intersection(plains)):
        log.warning(
            f"Validation or test transcripts under {shortest} {'symbols' if tokenise.of_symbols else 'words'} stay in "
            f"the text, as any text may have them: {first_few([repr(' '.join(each)) for each in kept])}. If they were "
            "copied from the transcripts, remove them."
        )
    return list(itertools.compress(sentences, ~is_shared))


def require_unseen_transcripts(ngrams: Ngrams, held_out: list[Sentence]) -> None:
    """Raise if the ARPA file of `ngrams` has every trigram of many long transcripts of `held_out`."""
    transcripts = {tuple(_PUNCTUATION.sub("", each.text).casefold().split()) for each in held_out}
    runs = [set(zip(*(words[n:] for n in range(_ARPA_ORDER)))) for words in transcripts if len(words) >= _RUN_WORDS]
    missing = set().union(*runs)
    with open(ngrams.file, encoding="utf-8", errors="surrogateescape") as file:
        section = itertools.dropwhile(lambda line: line.strip() != f"\\{_ARPA_ORDER}-grams:", file if runs else ())
        for line in itertools.takewhile(lambda line: line[0] != "\\", itertools.islice(section, 1, None)):
            missing.discard(tuple(_PUNCTUATION.sub("", "".join(line.split("\t")[1:2])).casefold().split()))
    if (seen_count := sum(map(missing.isdisjoint, runs))) > _MAX_SEEN_FRACTION * len(runs):
        raise W2vError(
            f"{ngrams.source} has every {_ARPA_ORDER}-gram of {seen_count:,} of the {len(runs):,} held-out transcripts "
            f"of {_RUN_WORDS} words or more, so it was built on them and would make scores false. Give its text."
        )
