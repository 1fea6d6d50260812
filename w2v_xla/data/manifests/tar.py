"""Lists plain tar files, as WebDataset, NeMo and Lhotse write them. Members that share a stem belong together."""

import contextlib
import json
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO, NamedTuple

from w2v_xla import storage
from w2v_xla.data.decoders.address import in_archive
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import ManifestBuilder, Reading, columns_of, folder_of
from w2v_xla.data.manifests.provenance import get_stored_text_source, get_text_source
from w2v_xla.data.manifests.rows import EmptyCorpusError, Row, checked_text
from w2v_xla.data.manifests.sidecars import TRANSCRIPTS, Transcripts
from w2v_xla.data.manifests.split_names import split_names_of_paths, splits_in
from w2v_xla.data.table import PERSON, SOURCE_FILE, SOURCE_OFFSET, TEXT_SOURCE, ClipTable
from w2v_xla.errors import W2vError

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_MAX_SIDECAR_BYTES = 1 << 24
_KEYS_OF_OUR_SHARDS = {"source", "offset", "duration", "lang"}


class Member(NamedTuple):
    name: str
    address: str
    header: int  # where it starts


def is_tar_name(name: str) -> bool:
    return name.lower().endswith(".tar") and not posixpath.basename(name).startswith(".")


def audio_members(path: str) -> list[Member]:
    with _open_tar(path) as archive:
        return [_member(path, info) for info in _files(archive) if _is_audio(info) and _is_plain(info)]


def read_tar(path: str, reading: Reading, by_sample: bool = True) -> ClipTable:
    """Reads an archive. With `by_sample`, members such as u.json and u.transcript.txt all describe u.wav."""
    builder, clips, transcripts = ManifestBuilder(path, reading, folder_of(path)), [], Transcripts(reading.columns)
    suffixes = (reading.text_suffix,) if reading.text_suffix else (".wrd", ".txt", *reading.sidecars)
    beside: dict[str, Row] = defaultdict(dict)
    with _open_tar(path) as archive:
        for info in _files(archive):
            name, place = info.name, f"{info.name} in {path}"
            if _is_audio(info) and _is_plain(info):
                clips.append(_member(path, info))
            elif _is_audio(info):
                builder.skipped.append(
                    f"Left out {place}: it is a link or a sparse file; use tar --hard-dereference -h."
                )
            elif name.endswith(TRANSCRIPTS) and reading.transcripts:
                lines = enumerate(_text(archive, info).splitlines(), start=1)
                transcripts.read(name, place, ((number, line) for number, line in lines if line.strip()))
            elif name.lower().endswith(suffixes) and reading.transcripts:
                beside[_stem(name)]["text"] = checked_text(_text(archive, info), place, 1)
            elif name.endswith(".json"):
                beside[_stem(name)] = _metadata(_text(archive, info), place, builder) | beside[_stem(name)]
    if not clips:
        raise EmptyCorpusError(" ".join([f"{path} holds no audio files.", *builder.skipped[:3]]))
    samples = _by_sample(beside, [clip.name for clip in clips], path) if by_sample else {}
    folders = split_names_of_paths([clip.name for clip in clips]) if not splits_in(posixpath.basename(path)) else []
    has_splits = any(splits_in(folder or "") for folder in set(folders))
    for number, (name, address, _) in enumerate(clips):
        own = beside.get(_stem(name)) or beside.get(_sample(name), {})
        known = samples.get(_sample(name), {}) | {key: value for key, value in own.items() if value is not None}
        text, columns = transcripts.of(name)
        split = known.get("split") or (folders[number] if has_splits else None)
        builder.add_row(address, 0, {**columns, **known, "text": text or known.get("text"), "split": split})
    builder.notes += transcripts.notes()
    return builder.build()


def _by_sample(beside: dict[str, Row], audio: list[str], path: str) -> dict[str, Row]:
    """Joins what its other members say of each sample that has one audio member."""
    clips, found = Counter(map(_sample, audio)), defaultdict[str, Row](dict)
    stems = set(map(_stem, audio))
    with_own_text = {_sample(stem) for stem, known in beside.items() if known.get("text") and stem in stems}
    for stem, known in beside.items():
        if clips[sample := _sample(stem)] != 1:
            continue
        if len({known.get("text"), found[sample].get("text")} - {None}) > 1 and sample not in with_own_text:
            raise W2vError(f"{path} has two transcripts of {sample}. Choose with: w2v-manifest --text-suffix SUFFIX")
        found[sample] |= {key: value for key, value in known.items() if value is not None}
    return found


def _sample(name: str) -> str:
    """Returns WebDataset's key of a member, which ends at the first dot of its name."""
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])


def compressed_archive(path: str) -> W2vError:
    return W2vError(f"{path} is a compressed archive, in which no clip can be reached by itself. Unpack it first.")


@contextlib.contextmanager
def _open_tar(path: str) -> Iterator[tarfile.TarFile]:
    file: IO[bytes]
    with storage.open_binary(path, block_size=1 << 22) as file, storage.client_errors(path):
        if file.read(2) == b"\x1f\x8b":
            raise compressed_archive(path)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                yield archive
                file.seek(archive.offset)  # tarfile takes a cut or a damaged header for the end.
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"nothing can be read after byte {archive.offset:,}")
        except tarfile.TarError as error:
            raise W2vError(f"{path} is not a whole tar file ({error}). Copy or download it again.") from None


def _files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yields the files but for the hidden ones, such as those that macOS adds."""
    return (info for info in archive if not info.isdir() and not posixpath.basename(info.name).startswith("."))


def _is_audio(info: tarfile.TarInfo) -> bool:
    return info.name.lower().endswith(AUDIO_SUFFIXES)


def _is_plain(info: tarfile.TarInfo) -> bool:
    return info.isfile() and not info.issparse()


def _member(path: str, info: tarfile.TarInfo) -> Member:
    return Member(info.name, in_archive(storage.absolute(path), info.offset_data, info.size), info.offset)


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _text(archive: tarfile.TarFile, info: tarfile.TarInfo) -> str:
    member = archive.extractfile(info) if info.isfile() and info.size <= _MAX_SIDECAR_BYTES else None
    content = member.read() if member else b""
    return content.decode(json.detect_encoding(content), "surrogateescape" if content[:1] < b"\xfe" else "replace")


def _metadata(content: str, place: str, builder: ManifestBuilder) -> Row:
    try:
        fields = json.loads(content or "{}")
    except (ValueError, RecursionError) as error:
        raise W2vError(f"{place} is not JSON ({error}). Mend it, or take it out.") from None
    fields = fields if isinstance(fields, dict) else {}
    text, language, split = builder.described({key: each for key, each in fields.items() if isinstance(each, str)})
    if is_our_shard := fields.keys() >= _KEYS_OF_OUR_SHARDS:
        source = {SOURCE_FILE: fields.pop("source"), SOURCE_OFFSET: fields["offset"]}
        fields = fields["columns"] if isinstance(fields.get("columns"), dict) else source | fields
    columns = columns_of(fields) if builder.reading.columns else {}
    row = {**columns, "text": checked_text(text, place, 1), "lang": language, "split": split}
    text_source = get_stored_text_source(fields) if is_our_shard else get_text_source(fields)
    return row if text_source == PERSON else row | {TEXT_SOURCE: text_source}
