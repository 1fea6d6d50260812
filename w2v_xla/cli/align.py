"""Cut a long recording by its text into clips that train, with the time and the confidence of each word."""

import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from w2v_xla import storage
from w2v_xla.cli.clips import clips_and_losses, require_audio
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_model_arguments, command, load_recogniser
from w2v_xla.cli.drafts import STATUSES, add_output_arguments, write_drafts
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.data.decoders.select import AUDIO_SUFFIXES
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.provenance import get_draft_text_source
from w2v_xla.data.manifests.rows import whole_text
from w2v_xla.data.table import ALIGNER, MODEL, PERSON
from w2v_xla.drafts import LISTING, SUFFIXES
from w2v_xla.drafts.inputs import Input
from w2v_xla.errors import W2vError, first_few, shell
from w2v_xla.outputs import find_output

if TYPE_CHECKING:
    import numpy as np

    from w2v_xla.drafts.write import Drafts
    from w2v_xla.inference.alignment.align import Alignment
    from w2v_xla.inference.transcripts import Utterance

log = logging.getLogger(__name__)

_VERSION = "2"  # of the aligner, in the cache key of its results
_TIMED = tuple(suffix.lower() for name, suffix in SUFFIXES.items() if name != "txt")


@command
def main(argv: Arguments) -> int:
    parser = StrictArgumentParser("w2v-align", description=__doc__, epilog=STATUSES)
    add_model_arguments(parser)
    several = "a recording; or without TEXT, a manifest of recordings with their texts, or a folder with .txt files"
    parser.add_argument("audio", metavar="AUDIO", help=several)
    parser.add_argument("text", nargs="*", metavar="TEXT", help="a plain text file; each line becomes a clip or more")
    add_output_arguments(parser, LISTING, required=True)
    limit = "exit with status 1 if more than this fraction of a recording's text is left out (default: %(default)s)"
    parser.add_argument("--max-unaligned", type=float, default=0.2, metavar="FRACTION", help=limit)
    args = parser.parse_intermixed_args(argv)
    if not 0 <= args.max_unaligned <= 1:
        parser.error(f"--max-unaligned must be from 0 to 1; got {args.max_unaligned}")
    overrides = [word for word in args.text if word.partition("=")[0] in ARCHITECTURE_KEYS]
    if len(files := [word for word in args.text if word not in overrides]) > 1:
        parser.error("give one AUDIO and one TEXT. For several, give their folder or a manifest as AUDIO")
    require_audio(args.audio)
    text = _read_text(files[0], args.audio) if files else None
    text_source = get_draft_text_source(find_output(files[0]), [text, *text.splitlines()]) if text else PERSON

    from w2v_xla.drafts.journal import Result
    from w2v_xla.drafts.write import Drafts, Job
    from w2v_xla.inference.alignment.align import align, spell
    from w2v_xla.inference.alignment.markup import find_numeral
    from w2v_xla.inference.alignment.spelling import Sounds

    model = load_recogniser(args, overrides)
    rate, form = model.config.data.sample_rate, args.format or LISTING
    inputs, lost = _inputs(args.audio, text, text_source, rate)
    sounds = Sounds(model._alphabet)

    def work(each: Input, emissions: Iterator["np.ndarray"], seconds: float) -> Result:
        name = files[0] if files else f"the text of {each.path}"
        spelling = spell(each.table.text(each.clip) or "", model._alphabet, name)
        alignment = align(emissions, spelling, model.config, name)
        kept = sum(utterance.end - utterance.start for utterance in alignment.utterances)
        log.info(f"{each.path}: {len(alignment.utterances):,} clips, with {kept:,.0f} of its {seconds:,.0f} seconds.")
        unaligned_length = sum(len(line.text) for line in alignment.left_out if any(map(str.isalnum, line.text)))
        return Result(seconds, list(alignment.utterances), _remarks(alignment, name), unaligned_length)

    def find_exclusion_reason(utterance: "Utterance") -> str | None:
        numeral = find_numeral(utterance, sounds) if form == LISTING else None
        return numeral and f"{numeral} is not written as it is spoken, so spell it out"

    def get_text_source(clip: Input) -> str:
        return MODEL if clip.table[clip.clip].text_source == MODEL else ALIGNER

    reading = Reading(rate, transcripts=False, columns=True)
    held_out = model._open_held_out([args.audio], reading) if form == LISTING else None
    job = Job(
        "w2v-align", "Aligning", work, _VERSION, args.out, form, 0, held_out, get_text_source, find_exclusion_reason
    )
    status = write_drafts(drafts := Drafts(model, job), inputs, lost)
    fractions = [(clip.path, _report_unaligned(drafts, clip)) for clip in inputs]
    if failures := [f"{fraction:.0%} for {path}" for path, fraction in fractions if fraction > args.max_unaligned]:
        log.error(
            f"The text that is left out exceeds --max-unaligned {args.max_unaligned:g}: {first_few(failures)}. The "
            "rest is written. Correct the lines named above, use a better model, or raise --max-unaligned."
        )
    return int(bool(status or failures))


def _report_unaligned(drafts: "Drafts", clip: Input) -> float:
    """Log what is left out of `clip`'s text, and return that fraction of its characters."""
    if (result := drafts.find_result(clip)) is None:
        return 0
    for warning in result.remarks:
        log.warning(warning)
    excluded_length = 0
    for utterance in result.utterances:
        if reason := drafts.job.find_exclusion_reason(utterance):
            log.warning(f"Left out {clip.path} from {utterance.start:.2f} s: {reason}: {utterance.text}")
            excluded_length += len(utterance.text)
    aligned_length = sum(len(utterance.text) for utterance in result.utterances)
    return (result.unaligned_length + excluded_length) / (result.unaligned_length + aligned_length)


def _read_text(path: str, audio: str) -> str:
    if not storage.is_file(path):
        raise W2vError(f"There is no file {path}. TEXT is a file of plain text.")
    if path.lower().endswith(_TIMED):
        raise W2vError(f"{path} has times already. Make clips of it with: w2v-manifest {shell(path)} --out DIR")
    if path.lower().endswith(AUDIO_SUFFIXES) or storage.is_folder(audio):
        raise W2vError(f"Give one recording and then its text, and not {audio} and {path}.")
    if not (text := whole_text(path)).strip():
        raise W2vError(f"{path} is empty.")
    return text


def _inputs(audio: str, text: str | None, text_source: str, sample_rate: int) -> tuple[list[Input], int]:
    """Returns the recordings that have a text, and the number of the others."""
    reading = Reading(sample_rate, transcripts=text is None, columns=True, annotations=False, keeps_lines=True)
    table, lost = clips_and_losses(audio, reading)
    if text is not None:
        if len(table) != 1:
            raise W2vError(f"{audio} lists {len(table):,} clips, and TEXT is for one. Put the texts in the manifest.")
        table = table.with_texts([text]).with_text_sources([text_source])
    if not table.has_text.any():
        raise W2vError(f"{audio} has no text. Give TEXT, or put a .txt beside each recording.")
    for clip in (~table.has_text).nonzero()[0].tolist():
        lost.append(f"Left out {table.describe(clip)}: it has no text.")
        log.warning(lost[-1])
    return [Input(audio, table, clip) for clip in table.has_text.nonzero()[0].tolist()], len(lost)


def _remarks(alignment: "Alignment", name: str) -> list[str]:
    lines = [
        f"Left out {name}, line {x.line}: {x.cause}: {x.text[:80]}{'...' * (len(x.text) > 80)}"
        for x in alignment.left_out
    ]
    if alignment.unspoken:
        lines.append(f"Removed from {name} as not spoken: {first_few(list(dict.fromkeys(alignment.unspoken)), 10)}")
    return lines


if __name__ == "__main__":
    sys.exit(main())
