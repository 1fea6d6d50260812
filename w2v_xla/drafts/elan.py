"""Writes ELAN's EAF 3.0: a tier of utterances with one of words inside it, linked to the recording."""

import datetime
import itertools
import os
import re
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from w2v_xla import storage
from w2v_xla.drafts.draft import Draft
from w2v_xla.outputs.embedded import PLACEHOLDER

_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_INVALID_IN_URL = re.compile(r"[\[\]#]|%(?![0-9A-Fa-f]{2})")
# ELAN's own types. It shows a video panel for every type that does not start with audio/.
_MIME_TYPES = {".wav": "audio/x-wav", ".mp4": "video/mp4", ".m4v": "video/mp4", ".mov": "video/quicktime"}
_MIME_TYPES |= dict.fromkeys((".mpg", ".mpeg"), "video/mpeg")
_MIME_TYPES |= dict.fromkeys((".3gp", ".avi", ".flv", ".mkv", ".mts", ".ogv", ".webm", ".wmv"), "video/*")


def eaf(draft: Draft) -> str:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    document = Element("ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=now, FORMAT="3.0", VERSION="3.0")
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(header, "MEDIA_DESCRIPTOR", _media(draft))
    order, times, numbers = SubElement(document, "TIME_ORDER"), list[int](), itertools.count(1)

    def annotate(tier: Element, text: str, start: float, end: float) -> None:
        times.extend([round(1000 * start), round(1000 * end)])
        slots = {"TIME_SLOT_REF1": f"ts{len(times) - 1}", "TIME_SLOT_REF2": f"ts{len(times)}"}
        timed = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", ANNOTATION_ID=f"a{next(numbers)}")
        timed.attrib |= slots
        SubElement(timed, "ANNOTATION_VALUE").text = text

    for owner, speaker, utterances in draft.tiers():
        who, name = {"PARTICIPANT": speaker} if speaker else {}, f"utterances{owner}"
        parent = SubElement(document, "TIER", who, LINGUISTIC_TYPE_REF="utterance", TIER_ID=name)
        child = SubElement(document, "TIER", who, LINGUISTIC_TYPE_REF="word", PARENT_REF=name, TIER_ID=f"words{owner}")
        for utterance in utterances:
            annotate(parent, utterance.text, utterance.start, utterance.end)
            for word in utterance.words:
                annotate(child, word.word, word.start, word.end)
    for slot, time in sorted(enumerate(times, start=1), key=lambda pair: pair[1]):
        SubElement(order, "TIME_SLOT", TIME_SLOT_ID=f"ts{slot}", TIME_VALUE=str(time))
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(next(numbers) - 1)
    SubElement(header, "PROPERTY", NAME="generator").text = PLACEHOLDER
    timed = {"GRAPHIC_REFERENCES": "false", "TIME_ALIGNABLE": "true"}
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="utterance")
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="word", CONSTRAINTS="Included_In")
    SubElement(document, "CONSTRAINT", DESCRIPTION="Within the parent's time, with gaps", STEREOTYPE="Included_In")
    indent(document, "    ")
    return _NOT_XML.sub("\ufffd", f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(document, "unicode")}\n')


def _media(draft: Draft) -> dict[str, str]:
    """The relative link lets the two files move together."""
    mime_type = {"MIME_TYPE": _MIME_TYPES.get(os.path.splitext(draft.recording)[1].lower(), "audio/*")}
    url = _escape_url(draft.recording)
    if storage.is_url(url):
        return {"MEDIA_URL": url, **mime_type}
    relative = os.path.relpath(draft.recording, os.path.dirname(draft.path))
    relative = relative if relative.startswith("../") else f"./{relative}"
    return {"MEDIA_URL": f"file://{url}", **mime_type, "RELATIVE_MEDIA_URL": _escape_url(relative)}


def _escape_url(path: str) -> str:
    """ELAN writes its links unescaped, so percent-encode only a `path` that is not a valid xsd:anyURI."""
    return re.sub(r"[\[\]#%]", lambda match: quote(match[0]), path) if _INVALID_IN_URL.search(path) else path
