"""Finds the manifests in what a user names."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from w2v_xla import storage
from w2v_xla.config import DataConfig
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import Manifest, Reading
from w2v_xla.data.manifests.fairseq import FAIRSEQ
from w2v_xla.data.manifests.folder import AUDIO, list_folder, visible_files
from w2v_xla.data.manifests.json_rows import JSON_SUFFIXES
from w2v_xla.data.manifests.kaldi import RECORDINGS, select_recording_lists
from w2v_xla.data.manifests.kinds import CUTS, first_rows, manifest_of, mentions_audio
from w2v_xla.data.manifests.rows import EmptyCorpusError
from w2v_xla.data.manifests.sidecars import without_sidecars
from w2v_xla.data.manifests.split_names import is_held_out, splits_in
from w2v_xla.data.manifests.tables import SPONTANEOUS, is_common_voice
from w2v_xla.data.manifests.tar import is_tar_name
from w2v_xla.errors import W2vError
from w2v_xla.outputs import OutputInfo

UNFINISHED = ".unfinished"  # the folder in which w2v-manifest keeps its progress
_SPLIT_FILE = re.compile(r"(train|(valid|validation|val|dev|test|eval)([-_](clean|other))?)\.(tsv|jsonl)")
_COMMON_VOICE_SIGNS = ("/train.tsv", "/validated.tsv")
_OUR_SUFFIX, _OUR_SHARD = r"\.(tsv|jsonl|wrd|ltr|phn|columns)(\.old\d*)?", r"-\d{6,}\.tar"
# A folder may hold a .json beside each of a million clips.
_MAX_JSON_MISSES = 20
_OUTPUT_SUFFIXES = (".jsonl", ".json", ".txt", ".arpa", ".bin")
_DEFAULT_READING = Reading(DataConfig.sample_rate)


class Found(NamedTuple):
    source: str
    manifests: dict[str, Manifest]  # by the name that may give each one's split
    is_named: bool = False  # The source is these manifests, and not a folder that was searched for them.
    prefers_plain_names: bool = False  # Beside a plain `train`, one like `train_10h` is likely to be a part of it.
    files: Sequence[str] = ()  # that were seen in the folder
    notes: Sequence[str] = ()
    selected: tuple[str, ...] = ()  # the files that the corpus is limited to, if they were given one by one


def find_manifests(source: str, out: str | None = None, reading: Reading = _DEFAULT_READING) -> Found:
    """Returns a source's manifests, but not those that w2v-manifest has left in its output folder, `out`.

    Another command's output is a manifest only if it is named, or is a listing with no other corpus beside it.
    """
    if not storage.is_folder(source):
        paths = [source] if storage.is_file(source) else _subsets(source)
        return Found(source, {path: manifest_of(path) for path in paths}, is_named=True)
    names = storage.list_names(source)
    if out is None or not storage.is_same_place(source, out):
        if UNFINISHED in names and not {"train.tsv", "train.jsonl"} & set(names):
            raise W2vError(f"w2v-manifest has not finished writing {source}. Run the same command to go on.")
    elif not _holds_common_voice(source, names):
        names = [name for name in names if not re.fullmatch(r"(train|valid|test)\.tsv", name)]
    outputs = _find_outputs(source, [name for name in names if name.endswith(".jsonl")], reading)
    others = [name for name in names if name not in outputs]
    listings = [name for name, output in outputs.items() if output.text_source]
    if listings and not _has_own_corpus(source, others, out, reading):
        others, outputs = sorted([*others, *listings]), {name: x for name, x in outputs.items() if name not in listings}
    found = _by_top_files(source, others, reading) or _by_all_files(source, out, reading)
    notes = [
        f"{storage.join(source, name)} is an output of {output.command}, and is read only if it is named itself."
        for name, output in outputs.items()
    ]
    if notes and not found.files:
        raise EmptyCorpusError(" ".join([f"{source} holds no corpus.", *notes]))
    return found._replace(notes=notes)


def list_input_files(directory: str, reading: Reading, splits_first: bool = False) -> list[str]:
    """Return the visible files under `directory`, without the outputs that could be taken for part of a corpus.

    A draft that is named after a recording stays, as the readers decide whether it has a person's text.
    """
    names = visible_files(directory, splits_first)
    outputs = _find_outputs(directory, without_sidecars(names, _OUTPUT_SUFFIXES), reading)
    if outputs and not any(name.lower().endswith(AUDIO_SUFFIXES) for name in names):  # Listings are then the corpus.
        outputs = {name: output for name, output in outputs.items() if not output.text_source}
    return [name for name in names if name not in outputs]


def _find_outputs(directory: str, names: Iterable[str], reading: Reading) -> dict[str, OutputInfo]:
    outputs = ((name, reading.find_output(storage.join(directory, name))) for name in names)
    return {name: output for name, output in outputs if output and output.command != "w2v-manifest"}


def _has_own_corpus(directory: str, names: list[str], out: str | None, reading: Reading) -> bool:
    """Return whether `directory` has a corpus that a listing would hide. Its `names` are without the listing."""
    if found := _by_top_files(directory, names, reading):
        return not all(map(is_held_out, found.manifests))
    found = _by_all_files(directory, out, reading)
    if (manifest := next(iter(found.manifests.values()))).kind != AUDIO:
        return True
    if not (audio_names := [name for name in found.files if name.lower().endswith(AUDIO_SUFFIXES)]):
        return False
    needs_text = reading.transcripts and reading.annotations and reading.text_suffix != ""
    if not needs_text or any(map(is_held_out, set(map(posixpath.dirname, audio_names)))):
        return True
    table = manifest.read(manifest.path, reading)
    return bool((table.has_text & (table.text_sources.ids == 0)).any())


def read_when_needed(path: str) -> Manifest:
    """Return a manifest for `path` that does not open the file until its rows are read."""
    kind = FAIRSEQ if path.endswith(".tsv") else "JSON lines"
    return Manifest(kind, path, lambda path, reading: manifest_of(path).read(path, reading))


def _subsets(source: str) -> list[str]:
    """Returns the manifests that a name stands for: in fairseq, dev,small.tsv is dev.tsv and small.tsv."""
    folder, name = posixpath.split(source)
    subsets = name.removesuffix(".tsv").split(",") if name.endswith(".tsv") else []
    paths = [storage.join(folder, f"{subset.strip()}.tsv") for subset in subsets] if len(subsets) > 1 else [source]
    if missing := [path for path in paths if not storage.is_file(path)]:
        raise W2vError(f"There is no {missing[0]}. Give a folder of audio or a manifest, such as a .tsv.")
    return paths


def _by_top_files(folder: str, names: list[str], reading: Reading) -> Found | None:
    for split in ("train", "valid"):
        if f"{split}.tsv" in names and f"{split}.jsonl" in names:
            raise W2vError(f"{folder} holds both {split}.tsv and {split}.jsonl. Remove one, or name the one to use.")
    if _holds_common_voice(folder, names):
        return Found(folder, _common_voice_tables(folder, "", names), files=names)
    for suffix in (".tsv", ".jsonl"):
        if f"train{suffix}" in names:
            own = (name for name in names if name.endswith(suffix) or name in ("valid.tsv", "valid.jsonl"))
            found = {name: read_when_needed(storage.join(folder, name)) for name in own if _SPLIT_FILE.fullmatch(name)}
            return Found(folder, found, prefers_plain_names=True, files=names)
    if RECORDINGS in names:
        scp = storage.join(folder, RECORDINGS)
        return Found(folder, {scp: manifest_of(scp)}, is_named=True, files=names)
    if kaldi := select_recording_lists(names, reading):
        found = {name: manifest_of(storage.join(folder, name)) for name in kaldi}
        return Found(folder, found, is_named=len(kaldi) == 1, prefers_plain_names=True, files=names)
    manifests = {} if "valid.tsv" in names else _json_manifests(folder, names)
    return Found(folder, manifests, prefers_plain_names=True, files=names) if manifests else None


def _by_all_files(folder: str, out: str | None, reading: Reading) -> Found:
    def manifests(names: Iterable[str]) -> dict[str, Manifest]:
        return {name: manifest_of(storage.join(folder, name)) for name in names}

    root, names = storage.absolute(folder), list_input_files(folder, reading, splits_first=True)
    if out is not None and (inside := storage.place_within(out, root)) is not None:
        # In a folder of tar files and nothing else, those that are named as we name ours are the corpus.
        has_other = inside or any(name.lower().endswith((*AUDIO_SUFFIXES, ".parquet")) for name in names)
        ours = re.compile(re.escape(inside) + rf"(train|valid|test)({_OUR_SUFFIX}|{_OUR_SHARD if has_other else '$'})")
        names = [name for name in names if not ours.fullmatch(name)]
    near = [name for name in names if name.count("/") <= 2]
    tables = manifests(name for name in near if SPONTANEOUS.fullmatch(posixpath.basename(name)))
    for language in sorted({posixpath.dirname(name) for name in near if name.endswith(_COMMON_VOICE_SIGNS)} - {""}):
        if _holds_common_voice(place := storage.join(folder, language), found := storage.list_names(place)):
            tables |= _common_voice_tables(folder, language, found)
    if tables:
        return Found(folder, tables, files=near)
    if kaldi := select_recording_lists(near, reading):
        return Found(folder, manifests(kaldi), prefers_plain_names=True, files=near)
    if any(name.lower().endswith(AUDIO_SUFFIXES) for name in names):
        shards = []
    else:
        shards = [name for name in names if is_tar_name(name) or name.lower().endswith(".parquet")]
    audio = {"": Manifest(AUDIO, folder, functools.partial(list_folder, names=names))}
    return Found(folder, manifests(shards) or _in_split_folders(folder, names) or audio, files=names)


def _in_split_folders(folder: str, names: list[str]) -> dict[str, Manifest]:
    """Finds JSON manifests in train/, dev/ and the like, if all of the corpus lies in such folders and each has one."""
    inside: dict[str, list[str]] = defaultdict(list)
    for name in names:
        part, _, rest = name.partition("/")
        if rest and splits_in(part):
            inside[part] += [rest] * ("/" not in rest)
        elif name.lower().endswith(AUDIO_SUFFIXES):
            return {}
    found = {part: _json_manifests(storage.join(folder, part), own) for part, own in inside.items()}
    return {f"{part}/{name}": each for part, own in found.items() for name, each in own.items() if all(found.values())}


def _holds_common_voice(folder: str, names: list[str]) -> bool:
    table = next((name for name in ("train.tsv", "validated.tsv") if name in names), None)
    return table is not None and any(map(is_common_voice, first_rows(storage.join(folder, table))[:1]))


def _common_voice_tables(folder: str, language: str, names: list[str]) -> dict[str, Manifest]:
    """Returns a language's tables that have rows. Where train.tsv has none, validated.tsv stands in for it."""

    def filled(*tables: str) -> dict[str, Manifest]:
        paths = {name: storage.join(folder, storage.join(language, name)) for name in tables if name in names}
        return {storage.join(language, name): manifest_of(path) for name, path in paths.items() if first_rows(path)[1:]}

    whole = {storage.join(language, "train"): manifest for manifest in filled("validated.tsv").values()}
    if not (train := filled("train.tsv") or whole):
        raise W2vError(f"{storage.join(folder, language)}: neither train.tsv nor validated.tsv lists a clip.")
    return train | filled("dev.tsv", "valid.tsv", "test.tsv")


def _json_manifests(folder: str, names: list[str]) -> dict[str, Manifest]:
    found, misses = {}, 0
    for name in without_sidecars(names, JSON_SUFFIXES):
        if misses >= _MAX_JSON_MISSES:
            break
        path = storage.join(folder, name)
        if not name.startswith(".") and storage.is_file(path) and mentions_audio(path):
            manifest = manifest_of(path)
            found[posixpath.basename(manifest.path)] = manifest  # Lhotse's two files give the same one.
        else:
            misses += 1
    cuts = {name: manifest for name, manifest in found.items() if manifest.kind == CUTS}
    return cuts or found
