"""Chooses the tiers that hold the transcription. A translation would train as well as one, so a doubt is an error."""

import bisect
import fnmatch
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from w2v_xla.data.manifests.annotations.document import Document, Tier
from w2v_xla.data.manifests.annotations.languages import is_translation_language
from w2v_xla.errors import W2vError, first_few, shell

SUBTITLES = "subtitles"  # the tier of a subtitle file whose name gives no language
_TRANSCRIPTION = re.compile(rf"{SUBTITLES}|utterances?|tx|text|transcript(ion)?|ortho\w*|sentences?|speech")
_SOMETHING_ELSE = re.compile(
    r"(?<![a-z])(ft\w?|g[enl]|gls|mb|nt|po?s|ref|free|notes?|silences)(?![a-z])"
    "|transl|tradu|\u00fcbersetz|\u043f\u0435\u0440\u0435\u0432\u043e\u0434|gloss|morph|comment|gestur"
)
_MAX_LISTED = 40


def is_named(tier: Tier, name: str) -> bool:
    """Says whether --tier `name` takes the tier: by its whole name, by that without the speaker, or as a pattern."""
    own, name = tier.name.casefold(), name.strip().casefold()
    return name in (own, tier.kind.casefold()) or ("*" in name and fnmatch.fnmatchcase(own, name))


def has_named_tier(document: Document, names: Sequence[str]) -> bool:
    return any(is_named(tier, name) for tier in document.tiers for name in names)


def chosen_tiers(
    source: str, documents: Sequence[Document], names: Sequence[str], is_legacy: bool = False
) -> list[Document]:
    """Returns the documents with only the tiers of these names, or without names, the only ones that could be meant."""

    def stop(problem: str) -> W2vError:
        fix = f"Name each tier that holds the transcription: w2v-manifest {shell(source)} --tier NAME --out DIR"
        no_text = "For a folder's audio without any text, give --text-suffix '' instead."
        return W2vError("\n".join([f"{problem}. The tiers with text are:", *_listing(documents), fix, no_text]))

    if names:
        chosen = [
            _only(each, [any(is_named(tier, name) for name in names) for tier in each.tiers]) for each in documents
        ]
        if not any(each.tiers for each in chosen) and any(each.tiers for each in documents):
            raise stop(f"{source} has no text on a tier named {' or '.join(names)}")
    else:
        chosen = [_only(each, [not _subdivides(tier, each) for tier in each.tiers]) for each in documents]
        if not _is_clear(chosen, is_legacy):
            raise stop(f"It is not clear which tier of {source} is the transcription")
    for document in chosen:
        if twins := _with_the_same_times(document):
            raise stop(f"In {document.path}, {twins} have the same times, so only one of them can be what is said")
    return chosen


def _only(document: Document, keeps: list[bool]) -> Document:
    return document._replace(tiers=[tier for tier, keep in zip(document.tiers, keeps) if keep])


def _subdivides(tier: Tier, document: Document) -> bool:
    """Says whether this is the tier of words in a draft. Its owner may have moved or deleted some utterances."""
    if tier.kind != "words":
        return False
    above = (each for each in document.tiers if each.kind == "utterances" and each.speaker in (tier.speaker, None))
    spans = sorted((each.start, each.end) for utterances in above for each in utterances.annotations)
    reach = list(itertools.accumulate((end for _, end in spans), max))
    middles = [(word.start + word.end) / 2 for word in tier.annotations]
    inside = sum((place := bisect.bisect(spans, (middle,))) > 0 and middle <= reach[place - 1] for middle in middles)
    return bool(spans) and 2 * inside >= len(middles)


def _is_clear(documents: Sequence[Document], is_legacy: bool) -> bool:
    """Says whether each speaker of a file has one tier, all files agree on its name, and nothing speaks against it."""
    for tiers in (document.tiers for document in documents):
        # A draft has a second tier for a speaker whose utterances overlap.
        owners = {tier.name if tier.kind == "utterances" else tier.speaker for tier in tiers}
        if len({tier.kind for tier in tiers}) > 1 or len(owners) < len(tiers):
            return False
    tiers = [tier for document in documents for tier in document.tiers]
    unusual = [tier for tier in tiers if not _TRANSCRIPTION.fullmatch(tier.kind.casefold())]
    if any(tier.has_parent or _SOMETHING_ELSE.search(tier.name.casefold()) for tier in unusual):
        return False
    if not is_legacy and any(map(is_translation_language, {tier.kind for tier in unusual})):
        return False
    return not unusual or len({tier.kind.casefold() for tier in tiers}) == 1


def _with_the_same_times(document: Document) -> str | None:
    """Names two tiers that annotate the same stretches. Two speakers do not start and stop together so often."""
    owners: dict[tuple[float, float, int | None], int] = {}
    for place, tier in enumerate(document.tiers):
        spans = ((each.start, each.end, each.channel) for each in tier.annotations)
        for other, shared in Counter(owners.setdefault(span, place) for span in spans).items():
            first = document.tiers[other]
            # A child tier may translate only a part, and a listener may speak only in chorus.
            total = len(tier.annotations) if tier.has_parent else max(2, len(tier.annotations), len(first.annotations))
            if other != place and 2 * shared > total:
                return f"{first.name} and {tier.name}"
    return None


def _listing(documents: Sequence[Document]) -> list[str]:
    kinds = defaultdict(list)
    for tier in (tier for document in documents for tier in document.tiers):
        kinds[tier.kind].append(tier)
    lines = []
    for kind, tiers in kinds.items():
        names, texts = sorted({tier.name for tier in tiers}), [each.text for tier in tiers for each in tier.annotations]
        covers = f" ({first_few(names)})" * (names != [kind])
        lines.append(f"  {shell(kind)}{covers}: {len(texts):,} annotations, such as {sample(texts)}")
    return lines[:_MAX_LISTED] + [f"  and {len(lines) - _MAX_LISTED:,} more"] * (len(lines) > _MAX_LISTED)


def sample(texts: Sequence[str]) -> str:
    """Quotes the longest of the first few texts, which says more than a first "mm" would."""
    text = max(texts[:5], key=len, default="")
    return f'"{text[:60]}{"..." * (len(text) > 60)}"'
