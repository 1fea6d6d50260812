"""Reads what is particular to the drafts of w2v-transcribe and w2v-align: corrections, and channels."""

import bisect
import re
import unicodedata
from collections.abc import Sequence

from w2v_xla.data.manifests.annotations.document import UTTERANCES, WORDS, Annotation, Document, Tier
from w2v_xla.data.manifests.provenance import get_draft_text_source
from w2v_xla.data.manifests.rows import bad_line
from w2v_xla.data.table import PERSON
from w2v_xla.outputs import OutputInfo

_CHANNEL = re.compile(r"channel (\d+)|(.+) \(channel (\d+)\)")


def apply_provenance(document: Document, draft: OutputInfo) -> Document:
    """Return `document` with each annotation's text source, and with the corrections of its word tiers."""
    tiers = {tier.name: tier for tier in document.tiers}

    def update_tier(tier: Tier) -> Tier:
        annotations = [
            each._replace(text_source=get_draft_text_source(draft, [each.text])) for each in tier.annotations
        ]
        word_tier = tiers.get(WORDS + tier.name.removeprefix(UTTERANCES)) if tier.kind == UTTERANCES else None
        if word_tier and draft.is_edited:
            words = sorted(word_tier.annotations, key=_get_midpoint)
            annotations = [_merge_words(utterance, words, draft, document.path) for utterance in annotations]
        return tier._replace(annotations=annotations)

    return document._replace(tiers=list(map(update_tier, document.tiers)))


def has_only_text_source(document: Document, text_source: str) -> bool:
    """Return whether `text_source` wrote every annotation. A draft that was only saved again is still uncorrected."""
    return {each.text_source for tier in document.tiers for each in tier.annotations} == {text_source}


def apply_channels(document: Document) -> Document:
    """Return `document` with the speakers `channel 1` and `Anna (channel 1)` of a draft's tiers read as channels."""

    def update_annotation(annotation: Annotation, tier: Tier) -> Annotation:
        speaker = annotation.speaker or (tier.speaker if tier.kind in (UTTERANCES, WORDS) else None)
        if not (match := _CHANNEL.fullmatch(speaker or "")):
            return annotation
        return annotation._replace(speaker=match[2] or speaker, channel=int(match[1] or match[3]))

    tiers = (
        tier._replace(annotations=[update_annotation(x, tier) for x in tier.annotations]) for tier in document.tiers
    )
    return document._replace(tiers=list(tiers))


def _merge_words(utterance: Annotation, words: Sequence[Annotation], draft: OutputInfo, path: str) -> Annotation:
    """Return `utterance` with the text of the `words` within it, if only those were corrected."""
    first, stop = (bisect.bisect_left(words, time, key=_get_midpoint) for time in (utterance.start, utterance.end))
    text, letters = " ".join(word.text for word in words[first:stop]), _get_letters(utterance.text)
    new_words = [word for word in words[first:stop] if not draft.has_original_text(word.text)]
    if not draft.has_original_text(utterance.text):
        for word in (word for word in new_words if _get_letters(word.text) not in letters):
            problem = f"the word {word.text!r} and its utterance {utterance.text[:60]!r} were corrected differently"
            raise bad_line(path, word.line, f"{problem}. Make them agree, or delete the word")
        return utterance
    if not text or (not new_words and _get_letters(text) == letters):
        return utterance
    # Words may be missing at either end only because a boundary was moved, which corrects no text.
    is_corrected = bool(new_words) or _get_letters(text) not in letters
    return utterance._replace(text=text, text_source=PERSON if is_corrected else utterance.text_source)


def _get_midpoint(annotation: Annotation) -> float:
    return (annotation.start + annotation.end) / 2


def _get_letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", text).casefold()))
