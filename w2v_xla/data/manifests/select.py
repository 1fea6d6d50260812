"""Makes a table of what data.train, data.valid or a command's AUDIO names."""

from collections.abc import Iterable
from dataclasses import replace

from w2v_xla import storage
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import Manifest, Reading, read_together
from w2v_xla.data.manifests.fairseq import FAIRSEQ
from w2v_xla.data.manifests.find import find_manifests, list_input_files, read_when_needed
from w2v_xla.data.manifests.folder import list_audio, list_folder
from w2v_xla.data.manifests.parquet import PARQUET
from w2v_xla.data.manifests.split_names import splits_in
from w2v_xla.data.manifests.splits import Splits
from w2v_xla.data.synthetic import synthetic_folder
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError, shell


def list_clips(source: str, split: str | None, reading: Reading) -> ClipTable:
    """Lists a split of a manifest, of a folder that holds some, of a folder of audio, or of "synthetic".

    Without a `split`, it was named to be scored: that takes its validation split, or all of it if it has no splits.
    """
    if source == SYNTHETIC:
        split = "train" if split == "train" else "valid"
        table = list_folder(str(synthetic_folder(reading.sample_rate) / split), reading)
        return replace(table, has_validation=True, split=split, is_legacy=reading.is_legacy)
    return replace(_list_split(source, split, reading), is_legacy=reading.is_legacy)


def _list_split(source: str, split: str | None, reading: Reading) -> ClipTable:
    found = find_manifests(source, reading=reading)
    refuse_parquet(source, found.manifests.values())
    if split is None and found.is_named:  # Its owner chose these rows, wherever their files lie.
        table = read_together(source, list(found.manifests.values()), reading)
        if not any(table.splits.values):
            return table
    splits = Splits(found, reading)
    if split == "train":
        has_validation = validates(splits.manifests["valid"]) or "valid" in splits.by_rows
        table = replace(splits.read(split), split=split if splits.is_divided else "all")
        return replace(table, has_validation=has_validation, held_out=tuple(splits.held_out()))
    if not splits.is_divided and (split != "test" or "test" in splits_in(storage.absolute(source).rpartition("/")[2])):
        return splits.read("train")
    split = split or ("valid" if splits.has("valid") or splits.has("train") else "test")
    return replace(splits.read(split), split=split)


def validates(manifests: list[Manifest]) -> bool:
    """Says whether a run validates on these unasked. As in fairseq, any .tsv but valid.tsv must be named."""
    return any(each.kind != FAIRSEQ or each.path.endswith("valid.tsv") for each in manifests)


def all_clips(source: str, reading: Reading) -> ClipTable:
    """Lists all of a folder's audio, whatever manifests lie in it, or if it has none, every split of those."""
    names = list_input_files(source, reading) if storage.is_folder(source) else []
    if any(name.lower().endswith(AUDIO_SUFFIXES) for name in names):
        return reading.validate_texts(list_audio(source, reading, names))
    found = find_manifests(source, reading=reading)
    manifests = list(found.manifests.values())
    if found.manifests.keys() & {"train.tsv", "train.jsonl"}:  # Beside those, only the usual splits were looked for.
        others = [name for name in found.files if name.endswith((".tsv", ".jsonl")) and name not in found.manifests]
        manifests += (read_when_needed(storage.join(source, name)) for name in others if splits_in(name))
    table = read_together(source, manifests, reading)
    return table.only(table.first_rows()) if len(manifests) > 1 else table


def refuse_parquet(source: str, manifests: Iterable[Manifest]) -> None:
    if any(manifest.kind == PARQUET for manifest in manifests):
        raise W2vError(
            f"{source}: in a parquet file, no clip can be reached by itself. Pack it first, with: "
            f"w2v-manifest {shell(source)} --out DIR --pack"
        )
