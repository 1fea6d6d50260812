"""Reads SubRip (.srt) and WebVTT (.vtt) subtitles, which have one tier."""

import html
import html.entities
import itertools
import re
from collections.abc import Callable

from w2v_xla.data.manifests.annotations.document import Annotation, Document, Tier, in_one_line
from w2v_xla.data.manifests.rows import bad_line, whole_text

_TIME = r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]?\d)[.,](\d{3})"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
# A line of times that is mistyped must not pass for words.
_LIKE_TIMING = re.compile(r"-?\d+:[\d:.,]+\s*-->|\d+:\d+(:\d+)?[.,]\d{3}\D{1,9}\d+:\d")
_EXAMPLE = "00:01:02,500 --> 00:01:04,000"
_NOT_A_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
# Only the formats' own tags go, with ruby's readings. Any other, such as <laugh>, is the transcriber's.
_MARKUP = re.compile(r"(?i)<rt>[^<]*|</?(?:[ibuscv]|font|span|lang|ruby|rt)(?:[ .\t][^<>]*)?>|<\d+:[\d:.]+>")
_SRT_STYLE = re.compile(r"\{\\[^{}]*\}")  # such as {\an8}, which in VTT is text
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][\da-fA-F]{1,6};|\w+;)")
_UNSPACED = "[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"  # Chinese and Japanese break their lines inside words.
_BREAK_IN_A_WORD = re.compile(f"(?<={_UNSPACED})\n(?={_UNSPACED})")

_Lines = list[tuple[int, str]]


def read_subtitles(path: str, tier: str, unroll: Callable[[list[Annotation]], list[Annotation]]) -> Document:
    text = whole_text(path)
    empty_lines = {number for number, line in enumerate(text.split("\n"), start=1) if not line}
    lines = [(number, line.strip().lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), start=1)]
    starts = [number - 1 for number, line in lines if _LIKE_TIMING.match(line)]
    is_numbered = bool(starts) and any(line.isdigit() for _, line in lines[: starts[0]])
    edges, cues = [-1, *starts, len(lines)], []
    for start, stop in itertools.pairwise(edges):
        blocks = _blocks(lines[start + 1 : stop], stop < len(lines), is_numbered)
        if start >= 0:
            is_empty = not blocks or (blocks[0][0][0] > start + 2 and _NOT_A_CUE.match(blocks[0][0][1]))
            cues.append(_cue(path, *lines[start], [] if is_empty else _pop_cue_text(blocks, empty_lines)))
        for number, line in (block[0] for block in blocks):
            if not _NOT_A_CUE.match(line):
                fix = f"A cue is a line like {_EXAMPLE}, and then its text with no blank line"
                raise bad_line(path, number, f"{line[:40]!r} is in no cue. {fix}")
    annotations = [cue._replace(text=in_one_line(_BREAK_IN_A_WORD.sub("", cue.text))) for cue in unroll(cues)]
    annotations = [each for each in annotations if each.text]
    return Document(path, [Tier(tier, annotations)] if annotations else [])


def _blocks(lines: _Lines, is_before_cue: bool, is_numbered: bool) -> list[_Lines]:
    """Returns the runs of lines that are not blank, without the number or the name of the cue that follows."""
    blocks = [list(block) for is_filled, block in itertools.groupby(lines, lambda line: bool(line[1])) if is_filled]
    if blocks and is_before_cue:
        touches, last = bool(lines[-1][1]), blocks[-1]
        is_name = touches and len(last) == 1 and len(lines) > 1
        if is_name or (last[-1][1].isdigit() and (touches or is_numbered)):
            last.pop()
    return list(filter(None, blocks))


def _pop_cue_text(blocks: list[_Lines], empty_lines: set[int]) -> _Lines:
    """Remove a cue's text from `blocks`. Only an empty line ends it: a line of spaces is vertical spacing."""
    lines = blocks.pop(0)
    while blocks and empty_lines.isdisjoint(range(lines[-1][0], blocks[0][0][0])):
        if _NOT_A_CUE.match(blocks[0][0][1]):
            break
        lines += blocks.pop(0)
    return lines


def _cue(path: str, number: int, timing: str, lines: _Lines) -> Annotation:
    if not (match := _TIMING.fullmatch(timing)):
        raise bad_line(path, number, f"times must be written like {_EXAMPLE}; got {timing[:60]!r}")
    parts = [int(part or 0) for part in match.groups()]
    start, end = (3600 * hours + 60 * minutes + s + ms / 1000 for hours, minutes, s, ms in (parts[:4], parts[4:]))
    marked = re.sub(r"(?i)<br ?/?>", "\n", "\n".join(line for _, line in lines))
    marked = _SRT_STYLE.sub("", marked) if path.lower().endswith(".srt") else marked
    voices = {in_one_line(_unescaped(voice)) for voice in _VOICE.findall(marked)}
    speaker = voices.pop() if len(voices) == 1 else None
    return Annotation(start, end, _unescaped(_MARKUP.sub("", marked)).strip(), number, speaker)


def _unescaped(text: str) -> str:
    """Replaces whole entities only. html.unescape alone would find one in `this&nothing`."""
    return _ENTITY.sub(lambda m: html.unescape(m[0]) if m[1][0] == "#" else html.entities.html5.get(m[1], m[0]), text)


def unroll_cues(cues: list[Annotation]) -> list[Annotation]:
    """Return each line once, if these are rolling captions, in which a cue starts with the end of the one before."""
    counts = [0, *(_count_repeated_words(*pair) for pair in itertools.pairwise(cues))]
    new_words = [cue.text.split()[count:] for cue, count in zip(cues, counts)]
    extended = [cue for cue, count, words in zip(cues, counts, new_words) if count and words]
    # In ordinary subtitles a speaker may repeat a cue, but seldom repeats it and then continues on another line.
    is_scrolling = len(extended) > 2 or any("\n" in cue.text for cue in extended)
    transition_count = sum(cue.end - cue.start < 0.011 for cue in cues)
    if 4 * max(len(extended) * is_scrolling, transition_count) < len(cues):
        return cues
    return [cue._replace(text="".join(cue.text.split(maxsplit=count)[count:])) for cue, count in zip(cues, counts)]


def _count_repeated_words(previous: Annotation, cue: Annotation) -> int:
    """Return the number of words at the start of `cue` that are the last lines of `previous`."""
    lines, words = previous.text.split("\n"), cue.text.split()
    endings = (" ".join(lines[first:]).split() for first in range(len(lines)))
    return next((len(ending) for ending in endings if words[: len(ending)] == ending), 0)
