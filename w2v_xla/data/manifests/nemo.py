"""Reads and writes NeMo's manifests: an object a line, with `audio_filepath`, `offset`, `duration` and `text`."""

import itertools
import posixpath
import re
from dataclasses import replace

import numpy as np

from w2v_xla import storage
from w2v_xla.data.cores import in_order, own_cores
from w2v_xla.data.decoders.address import address_of, on_channel, split_channel
from w2v_xla.data.manifests.base import ManifestBuilder, Reading, find_root, folder_of
from w2v_xla.data.manifests.json_rows import Part, json_parts, json_rows, rows_of, write_json_rows
from w2v_xla.data.manifests.provenance import get_draft_text_source, get_extra_fields
from w2v_xla.data.manifests.rows import Row, bad_line, text_lines, whole_text
from w2v_xla.data.manifests.tar import audio_members, is_tar_name
from w2v_xla.data.table import TEXT_SOURCE, WHOLE, ClipTable

# A tarred manifest marks the further rows of one member so.
_REPEAT_MARK = re.compile(r"-sub\d+(?=\.\w+$)")
_PARTS_ON_ONE_CORE, _MAX_WORKERS = 8, 8


def read_nemo(path: str, reading: Reading, transcoded: bool = True) -> ClipTable:
    """Reads a manifest. A tar member that was `transcoded`, by NeMo's --force_codec, has another suffix than its row.

    A row without an offset starts at 0. If it has a transcript and is its file's only row, it is the whole file: a
    duration that is rounded or stale must not part audio from its words.
    """
    first_name = next((_name(row, path, line) for line, row in json_rows(path)), "").replace("\\", "/")
    root, members = find_root(path, first_name), _tarred_members(path, first_name)
    whole, parts = ManifestBuilder(path, reading, root), json_parts(path)
    head = list(itertools.islice(parts, _PARTS_ON_ONE_CORE + 1))

    def read(part: Part) -> ClipTable:
        return _read_part(ManifestBuilder(path, reading, root), part, members, transcoded)

    # A preempted run reads its manifest at each start, and ten million rows take one core minutes.
    workers = min(_MAX_WORKERS, own_cores()) if len(head) > _PARTS_ON_ONE_CORE else 1
    for table in in_order(read, itertools.chain(head, parts), workers):
        whole.append(table)
    table = whole.build()
    if (table.offsets != WHOLE).all():
        return table
    _, files, rows = np.unique(table.path_hashes, return_inverse=True, return_counts=True)
    return replace(table, offsets=np.where(rows[files] > 1, table.offsets.clip(min=0), table.offsets))


def _read_part(builder: ManifestBuilder, part: Part, members: dict[str, str], transcoded: bool) -> ClipTable:
    path, adapt = builder.source, builder.reading.adapt
    for line, listed in rows_of(part, path):
        name = _name(row := adapt(listed) if adapt else listed, path, line)
        if row.get("_skipme"):  # NeMo's tools mark a row so, in place of deleting it.
            builder.notes.append(f"{path}: the rows that are marked _skipme are passed over, as in NeMo.")
            continue
        if members:
            first = _REPEAT_MARK.sub("", name)
            by_stem = members.get(posixpath.splitext(first)[0]) if transcoded else None
            if not (member := members.get(name) or members.get(first) or by_stem):
                builder.skip(line, name, "none of the tar files holds it")
                continue
            name = member
        if (channel := row.get("channel_selector")) not in (None, "average"):
            if type(channel) is not int or channel < 0:
                raise bad_line(path, line, f"channel_selector must be a channel's number, from 0; got {channel!r}")
            name = on_channel(name, channel)
        start, seconds = row.get("offset"), row.get("duration")
        if "text_filepath" in row and builder.reading.transcripts and not builder.described(row)[0]:
            row |= _read_text_file(str(row["text_filepath"]), path, line, builder.reading)
        offset: float | None = builder.seconds(start, "offset", line) if start else 0
        if start is None and seconds and (row.get("text") or "text_filepath" in row or builder.described(row)[0]):
            offset = None
        builder.add_row(name, line, row, offset, builder.seconds(seconds, "duration", line) if seconds else None)
    return builder.build(may_be_empty=True)


def _read_text_file(name: str, path: str, line: int, reading: Reading) -> Row:
    if not storage.is_file(file := storage.join(find_root(path, name), name)):
        raise bad_line(path, line, f"there is no {name}, which its text_filepath names")
    lines = [text for _, text in text_lines(file)]
    row = {"text": whole_text(file) if reading.keeps_lines else " ".join(lines)}
    return row | {TEXT_SOURCE: get_draft_text_source(draft, lines)} if (draft := reading.find_draft(file)) else row


def _name(row: Row, path: str, line: int) -> str:
    name = row.get("audio_filepath") or row.get("audio_file") or row.get("audio_filename")
    if type(name) is not str:
        raise bad_line(path, line, f"audio_filepath must be the path of one file; got {str(name)[:80]}")
    return name


def _tarred_members(path: str, first_name: str) -> dict[str, str]:
    """Returns the members of a tarred manifest's archives, which lie beside it or above `sharded_manifests/`."""
    if "/" in first_name or storage.is_file(storage.join(find_root(path, first_name), address_of(first_name).file)):
        return {}
    folder = folder_of(path)
    folder = posixpath.dirname(folder) if posixpath.basename(folder) == "sharded_manifests" else folder
    archives = [storage.join(folder, name) for name in storage.list_names(folder) if is_tar_name(name)]
    members = [member for archive in archives for member in audio_members(archive)]
    return {key: each.address for each in members for key in (posixpath.splitext(each.name)[0], each.name)}


def write_nemo(path: str, table: ClipTable, sample_rate: int, root: str | None = None) -> None:
    """Writes every clip with its columns. With a `root` of ".", paths start from the manifest's own folder."""

    def row_of(number: int) -> Row:
        clip = table[number]
        name, channel = split_channel(clip.name if root == "." else table.path(number))
        seconds = {"offset": max(0, clip.offset) / sample_rate, "duration": clip.length / sample_rate}
        row = {"audio_filepath": name, **seconds, "text": clip.text, "lang": clip.language, "channel_selector": channel}
        return {key: value for key, value in (row | get_extra_fields(clip)).items() if value is not None}

    write_json_rows(path, map(row_of, range(len(table))))
