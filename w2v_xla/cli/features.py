"""Write one layer's features for each audio file, as .npy files of [frames, width]."""

import logging
import posixpath
from collections import Counter
from pathlib import Path, PurePosixPath

from tqdm import tqdm

import w2v_xla
from w2v_xla import storage
from w2v_xla.cli.clips import clips_and_losses, require_audio
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_model_arguments, add_model_settings, command
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.table import UNKNOWN_LENGTH, WHOLE, ClipTable

log = logging.getLogger(__name__)


@command
def main(argv: Arguments) -> int:
    statuses = "Exit status: 0 done, 1 a file could not be read, 2 bad input."
    parser = StrictArgumentParser("w2v-features", description=__doc__, epilog=statuses)
    add_model_arguments(parser)
    parser.add_argument("audio", metavar="AUDIO", help="a file, a folder or a manifest")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument(
        "--layer", type=int, default=-1, metavar="N", help="0 is the transformer's input (default: last)"
    )
    add_model_settings(parser)
    parser.set_defaults(precision="fp32")
    args = parser.parse_intermixed_args(argv)
    if storage.is_url(args.out):
        parser.error("--out must be a local folder")

    require_audio(args.audio)

    from w2v_xla.inference.features import write_features

    model = w2v_xla.load_model(
        args.model, device=args.device, ema=args.ema, best=args.best, overrides=args.overrides, precision=args.precision
    )
    table, lost = clips_and_losses(args.audio, Reading(model.config.data.sample_rate, transcripts=False))
    layer, out, written = model.layer_index(args.layer), Path(args.out).expanduser(), 0
    # Those that are there come first, so that a folder of other features is refused before anything is added to it.
    files = dict(sorted(_output_names(table).items(), key=lambda pair: not (out / pair[1]).exists()))
    for fault in tqdm(write_features(model, table, files, layer, out), total=len(files), unit=" files", disable=None):
        if fault:
            log.warning(f"Left out {fault}")
        else:
            written += 1
    precision = model._backend.precision
    print(f"Wrote layer {layer} of {written:,} of {len(files) + len(lost):,} files to {args.out}, in {precision}")
    return int(written < len(files) + len(lost))


def _output_names(table: ClipTable) -> dict[int, str]:
    """Names each clip's file, inside the output folder: a/b.flac becomes a/b.npy, or a/b.flac.npy beside a/b.wav.

    One of several segments gets its first sample and its length: a/b.flac.16000+48000.npy.
    """
    clips = {(table.path(clip), *_span(table, clip)): clip for clip in range(len(table))}.values()
    inside = {
        clip: "/".join("__" if part == ".." else part for part in PurePosixPath(table.name(clip).lstrip("/")).parts)
        for clip in clips
    }
    stems = {clip: posixpath.splitext(name)[0] for clip, name in inside.items()}
    stem_uses, name_uses = Counter(stems.values()), Counter(inside.values())
    for clip, name in inside.items():
        if name_uses[name] > 1 and (span := _span(table, clip)):
            inside[clip] = f"{name}.{span[0]}+{'end' if span[1] == UNKNOWN_LENGTH else span[1]}"
    return {
        clip: storage.add_suffix(stem if stem_uses[stem] == 1 else inside[clip], ".npy") for clip, stem in stems.items()
    }


def _span(table: ClipTable, clip: int) -> tuple[int, ...]:
    return () if table.offsets[clip] == WHOLE else (table.offsets.item(clip), table.lengths.item(clip))
