"""Defines what every format of annotations is read into."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from w2v_xla.data.table import PERSON

UTTERANCES, WORDS = "utterances", "words"  # the kinds of a draft's tiers
# Toolbox and ELAN put the speaker last, and the Montreal Forced Aligner first.
_WITH_SPEAKER = (
    re.compile(r"(?P<kind>[^@]+)@(?P<speaker>.*)"),
    re.compile(r"(?P<speaker>.+) - (?P<kind>utterances|words|phones)"),
)


class Annotation(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    line: int
    speaker: str | None = None  # where that is not its tier's
    channel: int | None = None
    text_source: str = PERSON


class Tier(NamedTuple):
    name: str
    annotations: Sequence[Annotation]
    participant: str | None = None
    has_parent: bool = False
    unaligned: Sequence[int] = ()  # the lines of annotations that have text and no times
    overflow_suffix: str = ""  # the #2 of a draft's further tier for a speaker whose utterances overlap

    @property
    def kind(self) -> str:
        """Gives the name without its speaker: `tx` for `tx@Anna`."""
        return _name_parts(self.name).get("kind", self.name).strip()

    @property
    def speaker(self) -> str | None:
        return (
            self.participant
            or _name_parts(self.name.removesuffix(self.overflow_suffix)).get("speaker", "").strip()
            or None
        )


class Link(NamedTuple):
    """Names a recording that an ELAN file was made for."""

    paths: Sequence[str]  # where it may be, from the file's own folder
    origin: float  # the second of the recording at which the annotations' time starts


class Document(NamedTuple):
    path: str
    tiers: Sequence[Tier]  # that have any text
    links: Sequence[Link] = ()
    time_domain: tuple[float, float] | None = None  # a TextGrid's xmin and xmax


def mark_overflow_tiers(tiers: Sequence[Tier]) -> list[Tier]:
    """Mark utterances@Anna#2 as a further tier of Anna if `tiers` has her first. Speaker #2 is a speaker's own name."""
    names = {tier.name for tier in tiers}
    matches = (re.fullmatch(rf"((?:{UTTERANCES}|{WORDS})@.*)(#\d+)", tier.name) for tier in tiers)
    return [
        tier._replace(overflow_suffix=match[2]) if match and match[1].removesuffix("@") in names else tier
        for tier, match in zip(tiers, matches)
    ]


def _name_parts(name: str) -> dict[str, str]:
    return next((match.groupdict() for pattern in _WITH_SPEAKER if (match := pattern.fullmatch(name))), {})


def in_one_line(text: str) -> str:
    return " ".join(text.split())
