"""Writes utterances as a manifest that trains, without any that shares sound with a validation or test clip."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from w2v_xla import storage
from w2v_xla.data.decoders.address import on_channel, split_channel
from w2v_xla.data.held_out.registry import HeldOutRegistry
from w2v_xla.data.manifests.base import columns_of
from w2v_xla.data.manifests.json_rows import json_rows
from w2v_xla.data.manifests.rows import Row
from w2v_xla.data.overlap import overlapping
from w2v_xla.data.table import SOURCE_OFFSET, TEXT_SOURCE, TableBuilder
from w2v_xla.drafts.inputs import Input
from w2v_xla.errors import W2vError
from w2v_xla.inference.transcripts import Utterance

log = logging.getLogger(__name__)

MANIFEST = "train.jsonl"


def refuse_other_recordings(folder: Path, inputs: Sequence[Input], is_ours: bool) -> None:
    """A manifest is made anew from what the command is given, so the rows of any other recording would be lost."""
    if (folder / "train.tsv").exists() or (folder / "valid.jsonl").exists():
        raise W2vError(f"{folder} holds the manifests of a corpus. Choose another --out.")
    given = {split_channel(each.table.path(each.clip))[0] for each in inputs}
    for _, row in json_rows(str(folder / MANIFEST)) if is_ours else ():
        if row["audio_filepath"] not in given:
            raise W2vError(
                f"{folder / MANIFEST} lists other recordings, such as {row['audio_filepath']}. Give them all in one "
                "command, which does none twice, or choose another --out."
            )


def listing(
    utterances: Callable[[], Iterator[tuple[Input, Utterance, str]]], registry: HeldOutRegistry, sample_rate: int
) -> Iterator[str]:
    """Returns the lines. It iterates over `utterances` several times, so their words are never all in memory."""

    def rows() -> Iterator[Row]:
        return (_row(each, utterance, sample_rate) | {TEXT_SOURCE: source} for each, utterance, source in utterances())

    builder = TableBuilder(MANIFEST, storage.absolute("."))
    for row in rows():
        offset, length = (round(row[key] * sample_rate) for key in ("offset", "duration"))
        name = on_channel(row["audio_filepath"], row.get("channel_selector"))
        builder.add(name, length, offset=offset, columns=columns_of(row) if SOURCE_OFFSET in row else {})
    table = builder.build()
    # Whole inputs are compared, as an utterance may be too short to identify.
    copies = [registry.locate_copies(each) for each in dict.fromkeys(each.table for each, _, _ in utterances())]
    if shared := {*registry.find_by_path(table, compares_bytes=True).tolist(), *overlapping(table, copies).tolist()}:
        if len(shared) == len(table):
            raise W2vError(
                "All this audio is held out for validation or test, so no manifest to train on is written. If only its "
                "name says so, give a manifest of it from: w2v-manifest --train AUDIO --out DIR"
            )
        log.info(f"Left out {len(shared):,} utterances that share sound with validation or test clips.")
    hours = (table.lengths.sum() - table.lengths[list(shared)].sum()) / sample_rate / 3600
    log.info(f"The manifest has {len(table) - len(shared):,} utterances, {hours:,.2f} hours.")
    return (f"{json.dumps(row, ensure_ascii=False)}\n" for number, row in enumerate(rows()) if number not in shared)


def _row(each: Input, utterance: Utterance, sample_rate: int) -> Row:
    clip, (path, channel) = each.table[each.clip], split_channel(each.table.path(each.clip))
    columns = dict(clip.columns) | ({"speaker": utterance.speaker} if utterance.speaker else {})
    if isinstance(start := columns.get(SOURCE_OFFSET), int | float):
        columns[SOURCE_OFFSET] = round(start + utterance.start, 6)
    utterance = utterance.later_by(each.offset(sample_rate))
    row = {"audio_filepath": path, "offset": utterance.start, "duration": round(utterance.end - utterance.start, 6)}
    row |= {"text": utterance.text, "lang": clip.language, "channel_selector": channel, **columns}
    row |= {"confidence": utterance.confidence, "words": list(map(dataclasses.asdict, utterance.words))}
    return {key: value for key, value in row.items() if value is not None}
