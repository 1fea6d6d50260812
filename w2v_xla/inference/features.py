"""Writes clips' features as they are computed, and never over other features."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from w2v_xla import storage
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.windows import UnreadableAudio, Window, joined_features
from w2v_xla.outputs import OutputWriter, Overwrite, Provenance

_FRAMES_AT_ONCE = 4_096


def write_features(
    model: PretrainedModel, table: ClipTable, names: Mapping[int, str], layer: int, folder: Path
) -> Iterator[str | None]:
    """Writes an .npy file of [frames, width] for each clip, and yields None, or why the clip cannot be read.

    A file that is there already must hold the same features, as after a stop.
    """
    writer, model_checksum = OutputWriter("w2v-features", Overwrite.SAME_RESULT), model._checksum()
    recordings = model._run((model._clip(table, clip) for clip in names), [layer])
    for (clip, name), windows in zip(names.items(), recordings, strict=True):
        destination = folder / name
        try:
            with storage.staging(destination) as partial:
                # In bf16 the values cannot identify a result: another batch may move them more than another layer does.
                provenance = Provenance(cache_key=f"{model_checksum:08x} {layer} {_write(partial, windows, model):08x}")
                if not (reason := writer.find_conflict(str(destination), provenance)):
                    writer.move_file(str(partial), str(destination), provenance)
                elif not _hold_the_same(destination, partial):
                    raise W2vError(
                        f"{destination} {reason}. It does not hold the features of {table.describe(clip)} with this "
                        "model, --layer and --precision. Choose another --out, or remove it."
                    )
        except UnreadableAudio as error:
            yield str(error)
        else:
            yield None


def _write(path: Path, windows: Iterable[Window], model: PretrainedModel) -> int:
    """Writes a recording's features, and returns a checksum of its audio."""
    header = {"descr": "<f4", "fortran_order": False}
    audio, frames, width = 0, 0, model.config.model.encoder_embed_dim

    def summed(window: Window) -> Window:
        nonlocal audio
        audio = zlib.crc32(window.waveform.tobytes(), audio)
        return window

    with open(path, "wb") as file:
        # numpy pads its header so that the first dimension can grow in place.
        np.lib.format.write_array_header_1_0(file, header | {"shape": (frames, width)})
        for piece in joined_features(map(summed, windows), model.config):
            file.write(piece.tobytes())
            frames += len(piece)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (frames, width)})
    return audio


def _hold_the_same(first: Path, second: Path) -> bool:
    """Compares two files within fp32's rounding, for one that has no record."""
    try:
        ours, theirs = (np.load(path, mmap_mode="r") for path in (first, second))
    except (ValueError, EOFError, IsADirectoryError):
        return False
    parts = (slice(start, start + _FRAMES_AT_ONCE) for start in range(0, len(theirs), _FRAMES_AT_ONCE))
    return ours.shape == theirs.shape and all(
        np.linalg.norm(ours[part] - theirs[part]) <= 1e-4 * np.linalg.norm(theirs[part]) for part in parts
    )
