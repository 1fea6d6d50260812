"""Reads ELAN's .eaf files.

No time is guessed. Annotations that only share out a stretch, as the words of an utterance may, are joined into one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from w2v_xla.data.manifests.annotations.document import (
    Annotation,
    Document,
    Link,
    Tier,
    in_one_line,
    mark_overflow_tiers,
)
from w2v_xla.data.manifests.annotations.xml_tree import line_of, read_xml
from w2v_xla.data.manifests.rows import bad_line


class _Place(NamedTuple):
    start: float
    end: float
    order: tuple[int, ...]  # among the annotations that share these times


def read_elan(path: str) -> Document:
    root = read_xml(path)
    if root.tag != "ANNOTATION_DOCUMENT":
        raise bad_line(path, line_of(root), f"an ELAN file has an ANNOTATION_DOCUMENT here, and this has {root.tag}")
    for header in root.iterfind("HEADER[@TIME_UNITS]"):
        if header.get("TIME_UNITS") != "milliseconds":
            raise bad_line(path, line_of(header), "TIME_UNITS must be milliseconds. Save the file again from ELAN")
    times = {slot.get("TIME_SLOT_ID"): _seconds(slot, "TIME_VALUE", path) for slot in root.iter("TIME_SLOT")}
    by_name = {tier.get("TIER_ID"): tier for tier in root.iter("TIER")}
    places: dict[str | None, _Place] = {}
    tiers = []
    for tier in sorted(root.iter("TIER"), key=lambda tier: len(_lineage(tier, by_name))):  # Parents come first.
        places.update(_aligned(tier, times, path))
        places.update(list(_referring(tier, places)))
        participants = (in_one_line(each.get("PARTICIPANT", "")) for each in _lineage(tier, by_name))
        tiers.append(_tier(tier, places, next(filter(None, participants), None)))
    links = [_link(descriptor, path) for descriptor in root.iter("MEDIA_DESCRIPTOR")]
    return Document(path, [tier for tier in mark_overflow_tiers(tiers) if tier.annotations or tier.unaligned], links)


def _seconds(element: Element, key: str, path: str) -> float | None:
    if not (value := element.get(key, "").strip()):
        return None
    if not re.fullmatch(r"-?\d{1,12}(\.0*)?", value):
        raise bad_line(path, line_of(element), f"{key} must be a whole number of milliseconds; got {value[:40]!r}")
    return float(value) / 1000


def _lineage(tier: Element, by_name: dict[str | None, Element]) -> list[Element]:
    """Returns the tier and those above it."""
    found = {tier: None}
    while (tier := by_name.get(tier.get("PARENT_REF", ""), tier)) not in found:
        found[tier] = None
    return list(found)


def _aligned(tier: Element, times: dict[str | None, float | None], path: str) -> Iterator[tuple[str | None, _Place]]:
    """Places the annotations that have time slots. Those that meet at an unaligned slot share the outer times."""
    annotations = list(tier.iter("ALIGNABLE_ANNOTATION"))
    for each in annotations:
        if not (each.get("TIME_SLOT_REF1") in times and each.get("TIME_SLOT_REF2") in times):
            raise bad_line(path, line_of(each), "the file lacks this annotation's time slot. Restore it from a backup")
    starting_at = {each.get("TIME_SLOT_REF1"): each for each in annotations}
    for first in annotations:
        if (start := times[first.get("TIME_SLOT_REF1")]) is not None:
            chain = [first]
            while (end := times[slot := chain[-1].get("TIME_SLOT_REF2")]) is None and slot in starting_at:
                chain.append(starting_at.pop(slot))
            if end is not None:
                yield from ((each.get("ANNOTATION_ID"), _Place(start, end, (n,))) for n, each in enumerate(chain))


def _referring(tier: Element, places: dict[str | None, _Place]) -> Iterator[tuple[str | None, _Place]]:
    """Places the reference annotations at their parents' times, each after the one that it names as previous."""
    annotations = list(tier.iter("REF_ANNOTATION"))
    following = {each.get("PREVIOUS_ANNOTATION"): each for each in annotations if each.get("PREVIOUS_ANNOTATION")}
    for first in annotations:
        if not first.get("PREVIOUS_ANNOTATION"):
            chain = [first]
            while (name := chain[-1].get("ANNOTATION_ID")) in following:
                chain.append(following.pop(name))
            for n, each in enumerate(chain):
                if parent := places.get(each.get("ANNOTATION_REF")):
                    yield each.get("ANNOTATION_ID"), parent._replace(order=(*parent.order, n))


def _tier(tier: Element, places: dict[str | None, _Place], participant: str | None) -> Tier:
    sharing, unaligned = defaultdict(list), []
    for each in tier.iterfind("ANNOTATION/*"):
        if text := in_one_line(each.findtext("ANNOTATION_VALUE", "")):
            if place := places.get(each.get("ANNOTATION_ID")):
                sharing[place.start, place.end].append((place.order, line_of(each), text))
            else:
                unaligned.append(line_of(each))
    annotations = []
    for (start, end), parts in sharing.items():
        parts.sort(key=lambda part: part[0])
        annotations.append(Annotation(start, end, " ".join(text for *_, text in parts), parts[0][1]))
    return Tier(in_one_line(tier.get("TIER_ID", "")), annotations, participant, bool(tier.get("PARENT_REF")), unaligned)


def _link(descriptor: Element, path: str) -> Link:
    urls = (descriptor.get(key, "").replace("\\", "/") for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
    paths = [re.sub(r"^file:(/+(?=\.)|//(?=/))?", "", url) for url in urls if url]
    # ELAN writes a space as it is, and other programs as %20.
    return Link([*paths, *map(unquote, paths)], _seconds(descriptor, "TIME_ORIGIN", path) or 0)
