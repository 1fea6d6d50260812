"""Estimates an n-gram model as KenLM does, with interpolated, modified Kneser-Ney smoothing."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v_xla.lm.ngrams import RESERVED

_UNKNOWN, _START, _END = range(len(RESERVED))
_FALLBACK_DISCOUNTS = (0, 0.5, 1, 1.5)  # for a count of 0, 1, 2, and more
_LINES_AT_ONCE = 1 << 16


class _Order(NamedTuple):
    """Holds the different n-grams of one length."""

    places: np.ndarray  # at which each starts in the text
    counts: np.ndarray
    prefixes: np.ndarray  # the number of the shorter n-gram without its last word
    suffixes: np.ndarray  # and of the one without its first


def write_arpa(sentences: Iterable[list[str]], order: int, path: Path) -> None:
    """Writes a model of these sentences, of which one at least has a word. It gives unknown words a probability."""
    numbers = {word: number for number, word in enumerate(RESERVED)}
    numbered = ((_START, *(numbers.setdefault(word, len(numbers)) for word in each), _END) for each in sentences)
    # <unk> comes first, so that it has a place even if the text lacks it.
    text = np.concatenate([[_UNKNOWN], np.fromiter((word for each in numbered for word in each), np.int64)])
    orders, words = list(_count(text, order)), np.array(list(numbers), dtype=object)
    probabilities, backoffs = _smooth(orders, text)
    with open(path, "w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={len(each.places)}\n" for n, each in enumerate(orders, start=1)))
        for n, each in enumerate(orders, start=1):
            file.write(f"\n\\{n}-grams:\n")
            for first in range(0, len(each.places), _LINES_AT_ONCE):
                rows = slice(first, first + _LINES_AT_ONCE)
                ngrams = map(" ".join, words[text[each.places[rows, None] + np.arange(n)]].tolist())
                columns = [_logs(probabilities[n - 1][rows]), ngrams]
                columns += [_logs(backoffs[n][rows])] if n < len(orders) else []
                file.writelines("\t".join(cells) + "\n" for cells in zip(*columns))
        file.write("\n\\end\\\n")


def _count(text: np.ndarray, order: int) -> Iterator[_Order]:
    """Yields the n-grams of each length. None reaches over the end of a sentence."""
    _, firsts, counts = np.unique(text, return_index=True, return_counts=True)
    yield _Order(firsts, counts, np.zeros_like(firsts), np.zeros_like(firsts))
    places, shorter, size = np.arange(1, len(text)), text, len(firsts)  # `shorter` numbers the n-gram at each place.
    for n in range(2, order + 1):
        if not len(places := places[text[places + n - 2] != _END]):
            return
        keys = shorter[places] * size + text[places + n - 1]
        _, firsts, numbers, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        yield _Order(places[firsts], counts, shorter[places[firsts]], shorter[places[firsts] + 1])
        shorter = np.zeros_like(text)
        shorter[places] = numbers


def _smooth(orders: list[_Order], text: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns for each length the n-grams' probabilities, and the share that each prefix leaves to shorter ones."""
    probabilities, backoffs = [np.array([1 / (len(orders[0].places) - 1)])], []
    for n, each in enumerate(orders, start=1):
        counts = each.counts
        if n < len(orders):  # A shorter n-gram counts the different words before it, unless none can come there.
            preceded = np.bincount(orders[n].suffixes, minlength=len(counts))
            counts = np.where((text[each.places] == _START) & (n > 1), counts, preceded)
        discounts, prefixes = _discounts(counts)[counts.clip(max=3)], len(probabilities[-1])
        totals, spared = (np.bincount(each.prefixes, values, prefixes) for values in (counts, discounts))
        backoffs.append(np.divide(spared, totals, out=np.ones(prefixes), where=totals > 0))
        own = (counts - discounts) / totals[each.prefixes]
        probabilities.append(own + backoffs[-1][each.prefixes] * probabilities[-1][each.suffixes])
    probabilities[1][_START] = 1e-99
    return probabilities[1:], backoffs


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Estimates them from how many n-grams occur once to four times, unless the text is too small or regular."""
    having, k = np.bincount(counts.clip(max=5), minlength=5)[1:5], np.arange(1, 4)
    if having.all():
        discounts = k - (k + 1) * having[0] / (having[0] + 2 * having[1]) * having[1:] / having[:-1]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array(_FALLBACK_DISCOUNTS)


def _logs(values: np.ndarray) -> Iterator[str]:
    return map("{:.6g}".format, np.log10(values.clip(max=1)).tolist())
