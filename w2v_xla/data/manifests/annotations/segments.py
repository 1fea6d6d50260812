"""Turns files of annotations into a table with a segment for each annotation."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence

from w2v_xla.data.audio import inspect
from w2v_xla.data.decoders.address import on_channel
from w2v_xla.data.decoders.base import LENGTH_TOLERANCE_SECONDS, BadAudio
from w2v_xla.data.manifests.annotations.choice import SUBTITLES, chosen_tiers, sample
from w2v_xla.data.manifests.annotations.document import Document
from w2v_xla.data.manifests.annotations.drafts import apply_channels, apply_provenance
from w2v_xla.data.manifests.annotations.elan import read_elan
from w2v_xla.data.manifests.annotations.recordings import Recordings
from w2v_xla.data.manifests.annotations.subtitles import read_subtitles
from w2v_xla.data.manifests.annotations.textgrid import read_textgrid
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.placeholders import format_placeholder_note, is_placeholder
from w2v_xla.data.manifests.rows import bad_line
from w2v_xla.data.table import PERSON, Clip, TableBuilder
from w2v_xla.errors import W2vError, first_few

TIER = "tier"  # the column that says which tier a clip came from
_MAX_SECONDS, _PROBE_RATE = 10**7, 16_000

Match = tuple[str, float]  # a recording, and the second of it at which its annotations' time starts


def read_document(path: str, recordings: Recordings, reading: Reading) -> Document:
    if path.lower().endswith(".eaf"):
        document = read_elan(path)
    elif path.lower().endswith(".textgrid"):
        document = read_textgrid(path)
    else:
        document = read_subtitles(path, recordings.language_in(path) or SUBTITLES, reading.unroll_cues)
    if draft := reading.find_draft(path):
        document = apply_provenance(document, draft)
    return document if reading.is_legacy else apply_channels(document)


def segments_of(
    matched: Sequence[tuple[Document, Match]], reading: Reading, remarks: TableBuilder
) -> dict[str, list[Clip]]:
    """Returns each recording's segments in the order of time. What their owner should know is added to `remarks`."""
    documents = [document for document, _ in matched]
    chosen = chosen_tiers(remarks.source, documents, reading.tiers, reading.is_legacy)
    # Where several tiers of a file are the transcription, and nothing else tells their speakers, their names do.
    names_are_speakers = any(sum(not tier.speaker for tier in each.tiers) > 1 for each in chosen)
    by_file = defaultdict(list)
    placeholders: list[Clip] = []
    for document, (_, (recording, origin)) in zip(chosen, matched):
        match = (recording, origin if reading.is_legacy else origin - _get_recording_start(document, recording))
        clips = list(_clips(document, match, names_are_speakers, reading.sample_rate, remarks.skipped))
        if not reading.is_legacy:
            placeholders += (clip for clip in clips if is_placeholder(clip.text or ""))
            clips = [clip for clip in clips if not is_placeholder(clip.text or "")]
        if ordered := sorted(clips, key=lambda clip: (clip.offset, clip.length)):
            by_file[recording].append(ordered)
    if placeholders:
        text, location = placeholders[0].text or "", f"{placeholders[0].origin}, line {placeholders[0].line}"
        remarks.notes.append(format_placeholder_note(len(placeholders), text, location))
    segments = {recording: _of_one_recording(files) for recording, files in by_file.items()}
    if clips_read := [clip for each in segments.values() for clip in each]:
        read, every = ({tier.name for each in group for tier in each.tiers} for group in (chosen, documents))
        unread = f" Not read: {first_few(sorted(every - read), 10)}." if every - read else ""
        remarks.notes.append(
            f"{remarks.source}: {len(clips_read):,} annotations are read from {first_few(sorted(read), 10)}, such as "
            f"{sample([clip.text or '' for clip in clips_read[:5]])}.{unread}"
        )
    if overlaps := [clip for each in segments.values() for clip in _overlapping(each)]:
        remarks.notes.append(
            f"{len(overlaps):,} annotations begin before an earlier one ends, the first in {overlaps[0].origin}, line "
            f"{overlaps[0].line}. Each is kept, with its own text alone."
        )
    return segments


def _get_recording_start(document: Document, recording: str) -> float:
    """Return the time in `document` at which `recording` starts.

    A TextGrid whose xmin is not 0 annotates either a part that was extracted with it, or a part of the whole recording.
    """
    xmin, xmax = document.time_domain or (0, 0)
    if not xmin or not document.tiers:
        return 0
    try:
        seconds = inspect(recording, _PROBE_RATE).samples / _PROBE_RATE
    except BadAudio:
        return 0  # The scan names the recording.
    if abs(xmax - xmin - seconds) <= min(LENGTH_TOLERANCE_SECONDS, abs(xmax - seconds)):
        return xmin
    if xmax <= seconds + LENGTH_TOLERANCE_SECONDS:
        return 0
    raise W2vError(
        f"{document.path} has xmin={xmin:g} and xmax={xmax:g}, which fit neither all of the {seconds:g} s of "
        f"{recording} nor a part of them. In Praat, shift its times to those of the recording."
    )


def _clips(document: Document, match: Match, names_are_speakers: bool, rate: int, skipped: list[str]) -> Iterator[Clip]:
    path, (recording, origin) = document.path, match
    for tier in document.tiers:
        speaker_of_tier = tier.speaker or (tier.name if names_are_speakers else None)
        causes = [(line, "it is not aligned to a time") for line in tier.unaligned]
        for start, end, text, line, speaker, channel, text_source in tier.annotations:
            if not 0 <= start + origin <= end + origin < _MAX_SECONDS:
                problem = f"an annotation cannot last from {start + origin:g} to {end + origin:g} s. Correct its times"
                raise bad_line(path, line, problem)
            first, stop = round((start + origin) * rate), round((end + origin) * rate)
            columns = {
                key: value for key, value in (("speaker", speaker or speaker_of_tier), (TIER, tier.name)) if value
            }
            if stop > first:
                name = on_channel(recording, channel)
                yield Clip(name, stop - first, line, first, text, origin=path, columns=columns, text_source=text_source)
            else:
                causes.append((line, "it has no length"))
        skipped += (f"Left out an annotation of {tier.name} ({path}, line {line}): {cause}." for line, cause in causes)


def _of_one_recording(files: list[list[Clip]]) -> list[Clip]:
    """Joins the clips of files that annotate different parts. Of several with the same words, one is enough."""
    # A person's annotation outranks a draft's uncorrected text for the same stretch.
    own_spans = [(x[0].offset, _get_end(x)) for x in files if all(clip.text_source == PERSON for clip in x)]
    files = [
        clips
        for clips in files
        if any(clip.text_source == PERSON for clip in clips)
        or not any(start < _get_end(clips) and clips[0].offset < end for start, end in own_spans)
    ]
    by_words: dict[str, list[Clip]] = {}
    for clips in sorted(files, key=lambda clips: _preference(clips[0].origin or "")):
        by_words.setdefault("".join("".join(clip.text or "" for clip in clips).split()), clips)
    parts = sorted(by_words.values(), key=lambda clips: clips[0].offset)
    for first, second in itertools.pairwise(parts):
        if second[0].offset < _get_end(first):
            raise W2vError(
                f"{first[0].origin} and {second[0].origin} annotate one recording differently. Remove one, name the "
                "one to use, or choose a kind of file with w2v-manifest --text-suffix SUFFIX."
            )
    return [clip for clips in parts for clip in clips]


def _get_end(clips: list[Clip]) -> int:
    return max(clip.offset + clip.length for clip in clips)


def _preference(path: str) -> int:
    """Puts the formats first that say the most about speakers."""
    return (".eaf", ".textgrid", ".vtt", ".srt").index(posixpath.splitext(path)[1].lower())


def _overlapping(clips: list[Clip]) -> list[Clip]:
    ends, overlapping = defaultdict[str, int](int), []  # by channel
    for clip in clips:
        overlapping += [clip] * (clip.offset < ends[clip.name])
        ends[clip.name] = max(ends[clip.name], clip.offset + clip.length)
    return overlapping
