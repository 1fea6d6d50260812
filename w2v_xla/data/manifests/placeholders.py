"""Recognizes the markers that tools and transcribers write in place of speech that they did not transcribe."""

import re
from dataclasses import replace

import numpy as np

from w2v_xla.data.table import ClipTable

_UNINTELLIGIBLE = (
    "inaud|unintel|inintel|incompr|indistinct|indiscern|unclear|undecipher|untranscr|not transcr|cross-? ?talk|"
    "foreign|speaking |speaks |unverst|unv\\.|onverstaan|oh\u00f6rbar|\u043d\u0440\u0437\u0431|"
    "\u043d\u0435\u0440\u0430\u0437\u0431\u043e\u0440"
)
# (inaudible) and its translations; the LDC's (( )); and CHAT's xxx and yyy.
UNTRANSCRIBED_SPEECH = re.compile(
    rf"[(\[<{{*]+ ?(?i:{_UNINTELLIGIBLE})[^()\[\]<>{{}}*]{{0,30}}[)\]>}}*]+|\(\( *\)\)"
    r"|[(\[<](?i:xx+)[)\]>]|(?<!\S)(?:xxxx?|yyy)(?!\w)"
)
# These are markers only as a whole transcript: SayMore's %ignore%, CHAT's 0. and www, and that of NIST's STM files.
# None, NULL and NaN are exported empty cells. Their lower-case forms are words, such as German's null.
_PLACEHOLDER = re.compile(
    rf"(?:{UNTRANSCRIBED_SPEECH.pattern}|%\w+%|0 ?\.|xx|XXXX?|www|[(\[]\?+[)\]]|\?\?+|\*\*+|##+|-+|#?(?i:n/a)"
    r"|(?i:ignore_time_segment_in_scoring))[ .?!]*|TODO|TBD|None|NULL|NaN"
)
_MAX_PLACEHOLDER_BYTES = 48


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None


def format_placeholder_note(count: int, text: str, location: str) -> str:
    return f"{count:,} texts are placeholders and not transcripts, such as {text!r} of {location}."


def remove_placeholders(table: ClipTable) -> ClipTable:
    """Return `table` with no text in the rows whose text is a placeholder."""
    sizes = table.texts.sizes
    short_clips = np.flatnonzero((sizes > 0) & (sizes <= _MAX_PLACEHOLDER_BYTES)).tolist()
    if not (clips := {clip for clip in short_clips if is_placeholder(table.text(clip) or "")}):
        return table
    note = format_placeholder_note(len(clips), table.text(min(clips)) or "", table.describe(min(clips)))
    texts = (None if clip in clips else table.text(clip) for clip in range(len(table)))
    return replace(table.with_texts(texts), notes=(*table.notes, note))
