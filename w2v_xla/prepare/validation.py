"""Sets validation clips aside from a corpus that has none: by recording, by speaker or by time."""

import bisect
import itertools
import math
from collections import defaultdict

import numpy as np

from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.manifests.provenance import REVIEWED_HINT
from w2v_xla.data.manifests.sidecars import name_key
from w2v_xla.data.table import SOURCE_FILE, SOURCE_OFFSET, ClipTable
from w2v_xla.errors import W2vError, first_few
from w2v_xla.prepare.report import say
from w2v_xla.prepare.rows import in_validation, split_off_validation

WAYS = ("recording", "speaker", "time")
_BY_TIME = "--valid-by time --valid-fraction 0.1 sets the end of each recording aside"
_LARGE_SHARE = 0.25

_Span = tuple[str, int, int]  # a recording, and a clip's first sample in it and the one after its last


def by_recording(whole: ClipTable, name: str, fraction: float, is_annotated: bool) -> dict[str, ClipTable]:
    # A recording that nobody has annotated is one clip, so it would be the first to be chosen.
    candidates = np.flatnonzero(whole.has_text) if is_annotated and whole.has_text.any() else np.arange(len(whole))
    if has_pseudo_labels := whole.is_pseudo_label.any():
        recordings = [_get_recording(whole, clip) for clip in range(len(whole))]
        excluded = set(itertools.compress(recordings, whole.is_pseudo_label))
        candidates = np.array([clip for clip in candidates.tolist() if recordings[clip] not in excluded], int)
        say(f"{len(excluded):,} recordings of {name} have a model's text, and are only trained on. {REVIEWED_HINT}.")
    if len(candidates) and has_pseudo_labels and fraction and len({recordings[clip] for clip in candidates}) == 1:
        valid = candidates  # The other recordings remain for training.
    else:
        valid = candidates[split_off_validation(whole.only(candidates), fraction)[1]] if len(candidates) else candidates
    share = len(valid) / max(1, len(candidates))
    if fraction and len(candidates) and not len(valid):
        fix = f" {_BY_TIME}." * whole.has_segments
        say(f"{name} is one {'annotated ' * is_annotated}recording, so none of it is set aside for validation.{fix}")
    elif is_annotated and share > max(_LARGE_SHARE, 2 * fraction):
        say(f"Validation takes whole recordings, here {share:.0%} of the annotations. To train on more, {_BY_TIME}.")
    return {"train": whole.only(np.setdiff1d(np.arange(len(whole)), valid)), "valid": whole.only(valid)}


def within_recordings(whole: ClipTable, way: str, fraction: float, sample_rate: int) -> dict[str, ClipTable]:
    """Divides by speaker or by time. A clip that shares any sound with a validation clip is in neither split."""
    spans = [_span(whole, clip, sample_rate) for clip in range(len(whole))]
    if not len(candidates := np.flatnonzero(~whole.is_pseudo_label)):
        raise W2vError(f"--valid-by {way}: a model wrote all the text of {whole.source}. {REVIEWED_HINT}.")
    references, is_valid = whole.only(candidates), np.zeros(len(whole), bool)
    if way == "speaker":
        is_valid[candidates] = _of_speakers(references, fraction)
    else:
        is_valid[candidates] = _at_the_ends(references, [spans[clip] for clip in candidates.tolist()], fraction)
    is_shared = _overlap(spans, is_valid) & ~is_valid
    if way == "speaker" and len(candidates) < len(whole):
        speakers = np.array(list(map(name_key, _get_speakers(whole))))
        if count := (is_valid_speaker := np.isin(speakers, speakers[is_valid]) & ~is_valid & ~is_shared).sum():
            say(f"{count:,} clips of the validation speakers have a model's text, and are in neither split.")
    else:
        is_valid_speaker = np.zeros(len(whole), bool)
    if (is_valid | is_shared).all():
        raise W2vError(f"With --valid-by {way}, every other clip of {whole.source} overlaps a validation clip.")
    if is_shared.any():
        first = whole.describe(int(is_shared.argmax()))
        say(f"{is_shared.sum():,} clips overlap a validation clip, and are taken out of train. The first is {first}.")
    is_train = ~(is_valid | is_shared | is_valid_speaker)
    return {"train": whole.only(np.flatnonzero(is_train)), "valid": whole.only(np.flatnonzero(is_valid))}


def _get_recording(table: ClipTable, clip: int) -> str:
    return split_channel(str(table[clip].columns.get(SOURCE_FILE) or table.path(clip)))[0]


def _get_speakers(table: ClipTable) -> list[str]:
    return [str(table[clip].columns.get("speaker", "")) for clip in range(len(table))]


def _of_speakers(table: ClipTable, fraction: float) -> np.ndarray:
    # Speakers are known by name alone, so that Anna of one file is anna of another.
    speakers = _get_speakers(table)
    if unknown := [clip for clip, speaker in enumerate(speakers) if not speaker]:
        raise W2vError(
            f"--valid-by speaker needs every clip's speaker, and {len(unknown):,} of {len(table):,} have none, such as "
            f"{table.describe(unknown[0])}. Give it in a speaker column, as a tier's participant or in its name "
            "(tx@Anna), or as a cue's one <v Anna>. Or use --valid-by recording."
        )
    is_valid = in_validation(table, map(name_key, speakers), fraction)
    if not is_valid.any():
        raise W2vError(
            f"--valid-by speaker needs two speakers of one language, and {table.source} has only "
            f"{first_few(sorted(set(speakers)))}. Use --valid-by recording or time."
        )
    chosen = sorted(set(itertools.compress(speakers, is_valid)))
    say(f"Validation has {is_valid.mean():.0%} of the clips: those of {first_few(chosen, 10)}.")
    return is_valid


def _at_the_ends(table: ClipTable, spans: list[_Span], fraction: float) -> np.ndarray:
    recordings = defaultdict(list)
    for clip in sorted(range(len(spans)), key=lambda clip: spans[clip][1:]):
        recordings[split_channel(spans[clip][0])[0]].append(clip)
    is_valid, seen, taken = np.zeros(len(spans), bool), 0, 0
    for clips in recordings.values():
        seen += len(clips)  # What one recording cannot give, the next does.
        count = min(len(clips) - 1, math.ceil(round(fraction * seen, 6)) - taken)
        is_valid[clips[len(clips) - count :]], taken = True, taken + count
    if not taken:
        raise W2vError(f"--valid-by time needs a recording with several segments, and {table.source} has none.")
    return is_valid


def _span(table: ClipTable, clip: int, sample_rate: int) -> _Span:
    """Gives a clip's place in its source, which shows that two packed clips overlap."""
    columns = table.sourced_columns(clip, sample_rate)
    first = round(seconds * sample_rate) if isinstance(seconds := columns[SOURCE_OFFSET], int | float) else 0
    return str(columns[SOURCE_FILE]), first, first + table.lengths.item(clip)


def _overlap(spans: list[_Span], is_valid: np.ndarray) -> np.ndarray:
    """Says of each clip whether it shares a sample with a validation clip."""
    held = sorted(itertools.compress(spans, is_valid))
    reach = list(itertools.accumulate(((recording, stop) for recording, _, stop in held), max))
    before = (bisect.bisect_left(held, (recording, stop)) for recording, _, stop in spans)
    return np.array([count > 0 and reach[count - 1] > span[:2] for span, count in zip(spans, before)], bool)
