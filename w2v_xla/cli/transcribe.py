"""Transcribe recordings of any length with a fine-tuned model, as text, subtitles, drafts to correct or a manifest."""

import argparse
import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from w2v_xla import storage
from w2v_xla.cli.clips import clips_and_losses, require_audio
from w2v_xla.cli.common import (
    Arguments,
    StrictArgumentParser,
    add_lm_argument,
    add_model_arguments,
    as_json,
    command,
    load_recogniser,
    write_as_utf_8,
)
from w2v_xla.cli.drafts import STATUSES, add_output_arguments, write_drafts
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.sidecars import USUAL_SUFFIXES
from w2v_xla.data.table import MODEL
from w2v_xla.drafts import LISTING
from w2v_xla.drafts.inputs import Input
from w2v_xla.errors import W2vError, printable
from w2v_xla.outputs import OutputWriter, Provenance

if TYPE_CHECKING:
    import numpy as np

    from w2v_xla.inference.model import PretrainedModel

log = logging.getLogger(__name__)

_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
_TITLE = "Transcribing"


@command
def main(argv: Arguments) -> int:
    parser = StrictArgumentParser("w2v-transcribe", description=__doc__, epilog=STATUSES)
    add_model_arguments(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders or manifests")
    parser.add_argument("--json", action="store_true", help="print a line for each file, with its words' times")
    add_output_arguments(parser, "txt")
    add_lm_argument(parser)
    parser.add_argument("--min-confidence", type=float, metavar="P", help="leave out the utterances under this")
    args = parser.parse_intermixed_args(argv)
    overrides = [word for word in args.audio if word.partition("=")[0] in ARCHITECTURE_KEYS]
    if not (sources := [word for word in args.audio if word not in overrides]):
        parser.error("give AUDIO")
    if args.json if args.out else (args.format or args.min_confidence is not None):
        parser.error("--format and --min-confidence need --out DIR, and --json prints in its place")
    if not 0 <= (args.min_confidence or 0) <= 1:
        parser.error("--min-confidence must be from 0 to 1")
    for source in sources:
        require_audio(source)

    model = load_recogniser(args, overrides)
    return _write(model, sources, args) if args.out else print_transcripts(model, sources, args.json, args.lm)


def _inputs(sources: list[str], reading: Reading) -> tuple[list[Input], list[dict[str, str]]]:
    tables = [(source, *clips_and_losses(source, reading)) for source in sources]
    inputs = [Input(source, table, clip) for source, table, _ in tables for clip in range(len(table))]
    return inputs, [{"path": source, "error": line} for source, _, lost in tables for line in lost]


def _write(model: "PretrainedModel", sources: list[str], args: argparse.Namespace) -> int:
    from w2v_xla.drafts.journal import Result
    from w2v_xla.drafts.write import Drafts, Job
    from w2v_xla.inference.decoding import decode

    config, lm, held_out = model.config, model._lm(args.lm), None
    rate = config.data.sample_rate
    inputs, missing = _inputs(sources, Reading(rate, transcripts=False, columns=True))
    if args.format == LISTING:
        held_out = model._open_held_out(sources, Reading(rate, transcripts=False, columns=True))

    def work(each: Input, emissions: Iterator["np.ndarray"], seconds: float) -> Result:
        return Result(seconds, list(decode(emissions, model._alphabet, config, lm).utterances), [])

    settings = storage.stamp(args.lm) if args.lm else ""
    job = Job(
        "w2v-transcribe", _TITLE, work, settings, args.out, args.format or "txt", args.min_confidence or 0, held_out
    )
    return write_drafts(Drafts(model, job), inputs, len(missing))


def print_transcripts(
    model: "PretrainedModel", sources: list[str], in_json: bool = False, lm: str | None = None
) -> int:
    """Prints a line for each clip of the sources, in their order, and returns the exit status."""
    from w2v_xla.drafts.listen import listen
    from w2v_xla.inference.decoding import decode

    write_as_utf_8()
    rate, search = model.config.data.sample_rate, model._lm(lm)
    inputs, missing = _inputs(sources, Reading(rate, transcripts=False))
    asked = len(inputs) + len(missing)

    def work(each: Input, emissions: Iterator["np.ndarray"], seconds: float) -> dict[str, Any]:
        """Times count from the start of the file, for a segment too."""
        transcript, offset = decode(emissions, model._alphabet, model.config, search), each.offset(rate)
        words = [dataclasses.asdict(word) for x in transcript.utterances for word in x.later_by(offset).words]
        segment = {"offset": offset, "duration": seconds} if each.is_segment else {}
        return {"path": each.path, **segment, "text": transcript.text, "words": words}

    for each, result in zip(inputs, listen(model, inputs, work, _TITLE), strict=True):
        if isinstance(result, W2vError):
            missing.append({"path": each.path, "error": f"Left out {result}"})
            log.warning(missing[-1]["error"])
            continue
        is_the_one_file = sources == [result["path"]] and len(inputs) == 1
        tqdm.write(as_json(result) if in_json else result["text"] if is_the_one_file else _line(result))
        sys.stdout.flush()
        if len(inputs) == 1:
            _record_redirected_output(result["path"], result["text"])
    for fault in missing if in_json else ():
        print(as_json(fault))
    if missing:
        log.error(f"{len(missing):,} of {asked:,} files could not be read.")
    return int(bool(missing))


def _record_redirected_output(recording: str, text: str) -> None:
    """Record standard output as a draft if it is the sidecar of `recording`, as after `> talk.txt`."""
    for path in (stem + suffix for stem in (os.path.splitext(recording)[0], recording) for suffix in USUAL_SUFFIXES):
        is_stdout = False
        with contextlib.suppress(OSError):  # `path` does not exist, or standard output has no file descriptor.
            is_stdout = os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
        if is_stdout:
            provenance = Provenance(MODEL, recording=storage.absolute(recording), texts=[text])
            OutputWriter("w2v-transcribe").record_file(path, storage.checksum(path), provenance)


def _line(result: dict[str, Any]) -> str:
    start = f" from {result['offset']:.2f} s" if result.get("offset") else ""
    return f"{printable(result['path']).translate(_ESCAPES)}{start}\t{result['text']}"


if __name__ == "__main__":
    sys.exit(main())
