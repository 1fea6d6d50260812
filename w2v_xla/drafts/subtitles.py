"""Writes SRT and VTT, in cues that can be read in the time that they stand."""

import html
import re
import unicodedata
from collections.abc import Iterator

from w2v_xla.drafts.draft import Draft
from w2v_xla.inference.transcripts import divided
from w2v_xla.outputs.embedded import PLACEHOLDER

_WIDTH, _SHORTEST_SECONDS, _LONGEST_SECONDS = 42, 1, 7
# SRT has no escapes of its own, and many players show an entity as it stands. So only what they would obey gets one.
_SRT_MARKUP = re.compile(r"<(?=\s*/?\s*\w[^<]*>)|(?<=--)>|&(?=#?\w+;)|\{(?=\\|\w:)")


def srt(draft: Draft) -> str:
    cues = (
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{_SRT_MARKUP.sub(_entity, text)}\n\n"
        for number, (start, end, _, text) in enumerate(_cues(draft), start=1)
    )
    return "".join(cues)


def vtt(draft: Draft) -> str:
    cues = ["WEBVTT", f"NOTE {PLACEHOLDER}"]
    for start, end, speaker, text in _cues(draft):
        voice = f"<v {html.escape(speaker, False)}>" if speaker else ""
        cues.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{voice}{html.escape(text, False)}")
    return "\n\n".join(cues) + "\n"


def list_cue_texts(draft: Draft) -> list[str]:
    return [text for *_, text in _cues(draft)]


def _cues(draft: Draft) -> Iterator[tuple[float, float, str | None, str]]:
    def fits(text: str) -> bool:
        return max(map(_width, _lines(text))) <= _WIDTH

    parts = [(part, speaker) for speaker, each in draft.utterances for part in divided(each, _LONGEST_SECONDS, fits)]
    parts.sort(key=lambda pair: pair[0].start)
    for (part, speaker), following in zip(parts, [*(part.start for part, _ in parts[1:]), draft.seconds]):
        end = max(part.end, min(part.start + _SHORTEST_SECONDS, following))
        yield part.start, end, speaker, "\n".join(_lines(part.text))


def _lines(text: str) -> list[str]:
    """Returns one line, or the two that are nearest in width."""
    if _width(text) <= _WIDTH or " " not in text:
        return [text]
    spaces = (place for place, character in enumerate(text) if character == " ")
    cut = min(spaces, key=lambda place: abs(2 * place - len(text)))
    return [text[:cut], text[cut + 1 :]]


def _width(text: str) -> int:
    letters = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in letters)


def _entity(match: re.Match[str]) -> str:
    return html.escape(match[0]).replace("{", "&#123;")


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
