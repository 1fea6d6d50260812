"""Finds points at which a recording and its text seem to agree, so that the search between them stays small.

It chains short exact matches between the greedy letters and the text, as aligners of genomes do. Weights are in nats:
a match earns its rarity, and a link costs the number of places that it could have gone to.
"""

import math

import numpy as np

_SEED_NATS, _LEAST_NATS = 11, 6  # of a seed's letters taken one by one, and of a match by its count in the text
_NEAREST = 12  # A seed that the text has more often is tried only at the places that suit an even pace.
_LONGEST_MATCH, _LOOK_BACK, _BLOCK = 16, 512, 64
_MOST_NATS_A_LETTER = 1.5  # Matches that overlap would otherwise earn for the same letters twice.
_NEIGHBOURS = 8


def find_anchors(heard: np.ndarray, text: np.ndarray, spacing: int) -> list[tuple[int, int]]:
    """Returns rising places in the two strings of sounds, at most one in each `spacing` of the letters `heard`."""
    shares = np.bincount(text)[text] / len(text)
    size = max(2, math.ceil(_SEED_NATS / max(1.0, -float(np.log(shares).mean()))))
    if min(len(heard), len(text)) < size:
        return []
    i, j, weights = _matches(heard, text, size)
    chain, totals = _best_chain(i, j, weights, math.log(len(heard) * len(text)))
    best: dict[int, tuple[float, int, int]] = {}
    for n in range(_NEIGHBOURS, len(chain) - _NEIGHBOURS):
        support = min(totals[n] - totals[n - _NEIGHBOURS], totals[n + _NEIGHBOURS] - totals[n])
        at = (support, i.item(chain[n]) + size // 2, j.item(chain[n]) + size // 2)
        best[at[1] // spacing] = max(at, best.get(at[1] // spacing, at))
    return [at[1:] for at in best.values()]


def _matches(heard: np.ndarray, text: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns where each match's last seed starts in the two, and its weight, in the order of the first."""
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate([heard, text]), size)
    seeds = np.unique(windows @ 1_000_003 ** np.arange(size), return_inverse=True)[1]
    ours, theirs = seeds[: len(heard) - size + 1], seeds[len(heard) :]
    places = np.sort(theirs * len(text) + np.arange(len(theirs)))  # By seed, and then by place in the text.
    even = np.arange(len(ours)) * len(text) // len(heard)
    low, near, high = (np.searchsorted(places, ours * len(text) + at) for at in (0, even, len(text)))
    tried = np.maximum(low, np.minimum(near - _NEAREST // 2, high - _NEAREST))[:, None] + np.arange(_NEAREST)
    i, column = np.nonzero(tried < high[:, None])
    j, rarity = places[tried[i, column]] % len(text), np.log(len(text) / (high - low)[i])
    order = np.lexsort((i, j - i))  # The seeds that follow each other on a diagonal are one match.
    i, j, rarity = i[order], j[order], rarity[order]
    starts = np.flatnonzero((np.diff(i, prepend=-2) != 1) | (np.diff(j, prepend=-2) != 1) | (i % _LONGEST_MATCH == 0))
    lasts = np.append(starts, len(i))[1:] - 1
    weights = np.maximum.reduceat(rarity, starts) + lasts - starts
    kept = np.flatnonzero(weights > _LEAST_NATS)
    kept = kept[np.argsort(i[lasts[kept]], kind="stable")]
    return i[lasts[kept]], j[lasts[kept]], weights[kept]


def _best_chain(i: np.ndarray, j: np.ndarray, weights: np.ndarray, jump: float) -> tuple[list[int], np.ndarray]:
    """Returns the matches of the best rising chain, and its total up to each."""
    totals, before = np.zeros(len(i)), np.full(len(i), -1)
    blocks = int(j.max(initial=0)) // _BLOCK + 2
    best_total, best_match = np.zeros(blocks), np.full(blocks, -1)  # of the chains that end before each block of text
    done = 0
    for n, (at_i, at_j, weight) in enumerate(zip(i.tolist(), j.tolist(), weights.tolist())):
        while i[done] < at_i:
            first = j[done] // _BLOCK + 1
            stop = max(first, int(np.searchsorted(best_total, totals[done])))
            best_total[first:stop], best_match[first:stop], done = totals[done], done, done + 1
        totals[n], before[n] = best_total[at_j // _BLOCK] - jump, best_match[at_j // _BLOCK]
        if totals[n] < 0:
            totals[n], before[n] = 0, -1
        if (first := max(0, done - _LOOK_BACK)) < done:
            di, dj = at_i - i[first:done], at_j - j[first:done]
            drift, shared = np.abs(di - dj), np.maximum(0, weight - _MOST_NATS_A_LETTER * np.minimum(di, dj))
            linked = np.where(dj > 0, totals[first:done] - np.log(di * (2 * drift + 1)) - drift / 20 - shared, -np.inf)
            if linked[best := int(linked.argmax())] > totals[n]:
                totals[n], before[n] = linked[best], first + best
        totals[n] += weight
    chain = [int(totals.argmax())] if len(i) else [-1]
    while chain[-1] >= 0:
        chain.append(before.item(chain[-1]))
    return chain[-2::-1], totals[chain[-2::-1]]
