"""Determines who wrote a row's text: a person, the aligner or a model. Only the first two give references."""

import logging
from collections.abc import Iterable, Sequence

from w2v_xla import storage
from w2v_xla.data.manifests.rows import Row
from w2v_xla.data.table import MODEL, PERSON, TEXT_SOURCE, TEXT_SOURCES, Clip, ClipTable
from w2v_xla.errors import W2vError, first_few
from w2v_xla.outputs import OutputInfo

log = logging.getLogger(__name__)

REVIEWED_HINT = "If a person wrote or reviewed all of a file, pass it to w2v-manifest --reviewed"
CONFIDENCE = "confidence"
_LISTING_KEYS = ("audio_filepath", "offset", "duration", "text")


def get_text_source(row: Row, default: str = PERSON) -> str:
    """Return the `text_source` of a manifest row. A corpus's own column of that name, with other values, is ignored."""
    value = row.get(TEXT_SOURCE)
    return name if isinstance(value, str) and (name := value.strip().lower()) in TEXT_SOURCES else default


def get_extra_fields(clip: Clip) -> Row:
    """Return the columns of `clip` as they are stored in a manifest row, with its `text_source`."""
    is_implied = clip.text_source == PERSON and CONFIDENCE not in clip.columns
    return {**clip.columns} if is_implied or clip.text is None else {**clip.columns, TEXT_SOURCE: clip.text_source}


def get_stored_text_source(columns: Row) -> str:
    """Return the text source of a .columns row or a shard's clip. Release 0.3 kept only a listing's `confidence`."""
    return get_text_source(columns, MODEL if isinstance(columns.get(CONFIDENCE), float) else PERSON)


def is_release_3_listing_row(row: Row) -> bool:
    """Return whether `row` has the keys of that release's listing, or of a manifest that was made from one."""
    has_layout = isinstance(row.get("words"), list) or tuple(row)[: len(_LISTING_KEYS)] == _LISTING_KEYS
    return has_layout and isinstance(row.get(CONFIDENCE), float)


def get_draft_text_source(draft: OutputInfo | None, texts: Iterable[str]) -> str:
    """Return who wrote a clip that consists of `texts` from `draft`. One uncorrected text makes it the command's."""
    if draft is None or draft.text_source in (None, PERSON):
        return PERSON
    is_corrected = draft.is_edited and not any(map(draft.has_original_text, texts))
    return PERSON if is_corrected else str(draft.text_source)


def format_uncorrected_note(paths: Sequence[str]) -> str:
    note = f"{len(paths):,} drafts have no corrections and are not read: {first_few(paths, 10)}"
    return f"{note}. {_format_draft_hint()}"


def _format_draft_hint() -> str:
    records = f".w2v-outputs or under {storage.cache_folder() / 'outputs'}"
    return f"Text that equals an earlier draft's, recorded in {records}, counts as that draft's. {REVIEWED_HINT}."


def require_references(table: ClipTable) -> None:
    """Raise W2vError if `table`, which is to be validated or tested on, has a pseudo-label."""
    if not len(clips := table.is_pseudo_label.nonzero()[0]):
        return
    problem = (
        f"{len(clips):,} of the {len(table):,} transcripts of {table.source} were written by a model, such as that of "
        f"{table.describe(int(clips[0]))}"
    )
    if not table.is_legacy:
        raise W2vError(f"{problem}, so they cannot be references. Correct or remove them. {_format_draft_hint()}")
    log.warning(f"The run keeps its validation clips, but {problem}. Do not publish a score on those.")
