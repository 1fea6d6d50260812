"""Lists a corpus as the second release did: with its splits, and with rows rewritten for today's readers."""

import contextlib
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from w2v_xla import storage
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.data import audio
from w2v_xla.data.decoders import select
from w2v_xla.data.decoders.address import split_channel
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.decoders.source import open_source
from w2v_xla.data.manifests import fairseq, lhotse, nemo, tables, tar
from w2v_xla.data.manifests.base import AUDIO_KEYS, Manifest, Reading, read_together
from w2v_xla.data.manifests.find import Found, find_manifests, read_when_needed
from w2v_xla.data.manifests.folder import AUDIO, list_audio
from w2v_xla.data.manifests.kinds import manifest_of
from w2v_xla.data.manifests.rows import Row
from w2v_xla.data.manifests.select import list_clips, refuse_parquet, validates
from w2v_xla.data.manifests.sidecars import TRANSCRIPTS
from w2v_xla.data.manifests.splits import Splits
from w2v_xla.data.table import ClipTable
from w2v_xla.data.upgrade import release_1
from w2v_xla.data.upgrade.release_3 import use_release_3_rules
from w2v_xla.errors import W2vError

_WORDS = {"test": {"test", "eval"}, "valid": {"valid", "validation", "val", "dev"}, "train": {"train", "training"}}
_WAS_NOT_READ = re.compile(r"ss-corpus-[\w-]+\.tsv$|/[^/]+\.jsonl?(\.gz)?$")
_TEXTS_IN_TAR = ("text", "sentence", "transcription", "transcript", "normalized_text")
_KEYS: dict[Callable, tuple[Sequence[str], Sequence[str]]] = {  # of a row's text and language, where not NeMo's
    tables.read_common_voice: (["sentence"], ["locale", "source_lang"]),
    tar.read_tar: (_TEXTS_IN_TAR, ["lang", "language", "locale"]),
}
_LIBRISPEECH = re.compile(r"(?:^|/)(train|dev|test)-(?:clean|other)(?:-\d+)?/")


def list_as_release_2(source: str, split: str | None, reading: Reading) -> ClipTable:
    """Returns what `list_clips` gave in that release, with what today's rules hold out of it."""
    reading = use_release_3_rules(reading)
    if source == SYNTHETIC:
        return list_clips(source, split, reading)
    found = find_manifests(source, reading=reading)
    refuse_parquet(source, found.manifests.values())
    splits = _divided(found, split or "valid")
    manifests = [each if each.kind == AUDIO else each._replace(read=_read) for each in splits[split or "valid"]]
    table = read_together(source, manifests, reading._replace(text_suffix="", columns=False))  # It read no x.txt.
    table = replace(table, is_legacy=True)
    if split != "train":
        return table
    return replace(table, has_validation=validates(splits.get("valid", [])), held_out=_held_out_today(found, reading))


def was_misread(path: str, listed: int, actual: int, sample_rate: int) -> bool:
    """Says whether a file of `actual` samples is unchanged since an earlier release found `listed` in it."""
    with contextlib.suppress(BadAudio):
        by_header = release_1.inspect(path, sample_rate).samples
        if by_header != actual and not audio.count_is_stale(listed, by_header, sample_rate):
            return True
    return was_listed_as_one_stream(path, listed, sample_rate)


def was_listed_as_one_stream(path: str, listed: int, sample_rate: int) -> bool:
    """Says whether FFmpeg finds that length if it takes a WAV's last chunks for sound, and parts no joined files."""
    if not select.has_pyav():
        return False
    from w2v_xla.data.decoders.pyav import Part, PyavDecoder

    with contextlib.suppress(BadAudio), open_source(split_channel(path)[0]) as source:
        everything = Part(range(source.size), ignores_length=True)
        with contextlib.closing(PyavDecoder(source, [everything])) as decoder:
            return decoder.frames * sample_rate // decoder.rate == listed
    return False


def _read(path: str, reading: Reading) -> ClipTable:
    _, path, read = manifest_of(path)
    texts, languages = _KEYS.get(read, (["text"], ["lang", "source_lang"]))

    def adapt(row: Row) -> Row:
        """Keeps the keys that the release read. To it, NaN was a text, and no offset was an offset of 0."""
        text = next((row[key] for key in texts if key in row), None)
        return {key: row[key] for key in AUDIO_KEYS if key in row} | {
            "offset": row.get("offset") or 0,
            "text": str(text) if isinstance(text, float | bool) else text,
            "lang": next(filter(None, map(row.get, languages)), None),
        }

    return _READERS.get(read, read)(path, reading._replace(adapt=adapt))


def _read_fairseq(path: str, reading: Reading) -> ClipTable:
    """Reads a .wrd or else a .ltr, whose labels may have several letters."""
    suffix = next((each for each in (".wrd", ".ltr") if storage.is_file(posixpath.splitext(path)[0] + each)), "")
    table = fairseq.read_with_transcripts(path, reading._replace(text_suffix=suffix, symbols=True))
    if suffix != ".ltr" or reading.symbols or not reading.transcripts:
        return table
    letters = ("".join((table.text(clip) or "").split()) for clip in range(len(table)))
    return table.with_texts(each.replace("|", " ").strip() for each in letters)


def _read_cuts(path: str, reading: Reading) -> ClipTable:
    """Makes a clip of a supervision in every cut that lists it."""
    builder = lhotse.LhotseBuilder(path, reading)
    return builder.table_of(clip for *_, clip in builder.each_row(builder.supervisions_of))


_READERS: dict[Callable, Callable[[str, Reading], ClipTable]] = {
    fairseq.read_with_transcripts: _read_fairseq,
    lhotse.read_cuts: _read_cuts,
    nemo.read_nemo: functools.partial(nemo.read_nemo, transcoded=False),
    tar.read_tar: functools.partial(tar.read_tar, by_sample=False),
}


def _held_out_today(found: Found, reading: Reading) -> tuple[ClipTable, ...]:
    """Reads what the run is warned of. A manifest, which may be very long, is not read again for its rows' splits."""
    with contextlib.suppress(W2vError):
        splits = Splits(found, Reading(reading.sample_rate, transcripts=False))
        is_audio = any(manifest.kind == AUDIO for manifest in found.manifests.values())
        return tuple(splits.held_out() if is_audio else splits.held_out_by_manifests())
    return ()


def _divided(found: Found, wanted: str) -> dict[str, list[Manifest]]:
    """Returns the manifests of each split. A corpus that has no splits gives all of them to the one that is wanted."""
    whole = list(found.manifests.values())
    manifests = {name: each for name, each in found.manifests.items() if not _WAS_NOT_READ.search(name)}
    if found.is_named:
        splits = {wanted: whole}
    elif not manifests or whole[0].kind == AUDIO or "valid.tsv" in set(found.files) - manifests.keys():
        splits = _of_audio(found, wanted)
    else:
        splits = _by_names(manifests, found.prefers_plain_names, wanted)
    if wanted not in splits:
        raise W2vError(f"{found.source} has no {wanted} split.")
    return splits


def _split_named(name: str) -> str | None:
    parts = (set(re.findall("[a-z]+", part)) for part in reversed(name.lower().split("/")))
    return next((split for words in parts for split, signs in _WORDS.items() if words & signs), None)


def _of_audio(found: Found, wanted: str) -> dict[str, list[Manifest]]:
    folder, subsets = found.source, defaultdict(list)
    everything = [Manifest(AUDIO, folder, list_audio)]
    if "valid.tsv" in found.files:
        return {"train": everything, "valid": [read_when_needed(storage.join(folder, "valid.tsv"))]}
    for name in found.files if any(name.endswith(TRANSCRIPTS) for name in found.files) else ():
        subset = _LIBRISPEECH.search(name)
        subsets[(subset and _split_named(subset[1])) or "train"].append(name)
    if len(subsets) < 2 or not any(map(_LIBRISPEECH.search, subsets["train"])):
        return {wanted: everything}
    return {
        split: [Manifest(AUDIO, folder, functools.partial(list_audio, names=own))] for split, own in subsets.items()
    }


def _by_names(manifests: dict[str, Manifest], prefers_plain_names: bool, wanted: str) -> dict[str, list[Manifest]]:
    # Where Common Voice's validated.tsv stood in for train.tsv, the other tables were not read.
    pooled = {posixpath.dirname(name) for name in manifests if posixpath.basename(name) == "train"}
    groups = defaultdict(list)
    for name in manifests:
        if posixpath.dirname(name) not in pooled or not name.endswith(".tsv"):
            groups[_split_named(name)].append(name)
    if len(groups) == 1 and "train" not in groups:
        return {wanted: list(manifests.values())}
    splits = {}
    for split, names in {"train": groups["train"] or groups[None], "valid": groups["valid"]}.items():
        plain = [name for name in names if prefers_plain_names and split in re.split("[/.]", name)]
        splits[split] = [manifests[name] for name in plain or names]
    return {split: own for split, own in splits.items() if own}
