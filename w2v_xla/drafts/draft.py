"""A recording's utterances, as each format's writer gets them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from w2v_xla.inference.transcripts import Utterance


class Draft(NamedTuple):
    path: str  # that it is written to
    recording: str
    seconds: float
    utterances: list[tuple[str | None, Utterance]]  # each with its speaker, in the order of their starts

    def tiers(self) -> Iterator[tuple[str, str | None, list[Utterance]]]:
        """Yields the end of each tier's name, its speaker, and its utterances, of which no two overlap."""
        tiers: dict[tuple[str | None, int], list[Utterance]] = {} if self.utterances else {(None, 1): []}
        for speaker, utterance in self.utterances:
            choices = (tiers.setdefault((speaker, number), []) for number in itertools.count(1))
            next(tier for tier in choices if not tier or tier[-1].end <= utterance.start).append(utterance)
        for (speaker, number), utterances in tiers.items():
            owner = (speaker or "") + f"#{number}" * (number > 1)
            yield owner and f"@{owner}", speaker, utterances


def plain_text(draft: Draft) -> str:
    return "".join(f"{utterance.text}\n" for _, utterance in draft.utterances)
