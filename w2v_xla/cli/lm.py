"""Build an n-gram language model for a recogniser from plain text, and tune its weights on validation clips."""

import dataclasses
import sys
from typing import TYPE_CHECKING

from w2v_xla import storage
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_model_arguments, command, load_recogniser
from w2v_xla.config import Config
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.errors import W2vError, printable, shell
from w2v_xla.lm.ngrams import library
from w2v_xla.objectives.ctc.settings import TEXT_RULES

if TYPE_CHECKING:
    from w2v_xla.inference.tuning import Tuning

_TEXT_KEYS = ("ctc.plain_text", "ctc.lower_case", "ctc.drop_punctuation", "ctc.keep", "ctc.language", "ctc.best_by")


@command
def main(argv: Arguments) -> None:
    epilog = f"As in w2v-eval, key=value sets {', '.join(_TEXT_KEYS)}. Exit status: 0 done, 2 bad input."
    parser = StrictArgumentParser("w2v-lm", description=__doc__, epilog=epilog)
    add_model_arguments(parser)
    kinds = "text files, or corpora for their training transcripts; or one ARPA or KenLM file, to tune"
    parser.add_argument("text", nargs="+", metavar="TEXT", help=kinds)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder that --lm then takes")
    data_help = "a corpus whose validation clips tune the weights; may be given several times"
    parser.add_argument("--data", action="append", metavar="VALID", help=data_help)
    args = parser.parse_intermixed_args(argv)
    overrides = [word for word in args.text if word.partition("=")[0] in ARCHITECTURE_KEYS]
    settings = [word for word in args.text if word.partition("=")[0] in _TEXT_KEYS]
    if not (sources := list(dict.fromkeys(word for word in args.text if word not in overrides + settings))):
        parser.error("give TEXT")
    for source in sources:
        if source != SYNTHETIC and not storage.is_file(source) and not storage.is_folder(source):
            raise W2vError(f"There is no {source}. Give a text file, a corpus, or an ARPA or KenLM file.")
    library()

    from w2v_xla.data.manifests.base import Reading
    from w2v_xla.inference.tuning import open_tuning_clips, tune
    from w2v_xla.lm.build import built
    from w2v_xla.lm.folder import UNTUNED, check_destination, write_folder
    from w2v_xla.lm.sources import is_corpus
    from w2v_xla.objectives.ctc.text import Alphabet

    check_destination(args.out)
    model = load_recogniser(args, overrides)
    config = _with_text_settings(model.config, settings)
    alphabet, reading = Alphabet(config.ctc), Reading.of(config)
    valid, data = open_tuning_clips(args.data, config) if args.data else None, ", ".join(args.data or ())
    corpora = [*filter(is_corpus, sources), *(valid.sources if valid else ())]
    registry = model._open_held_out(corpora, reading, valid.tables if valid else ())
    with built(sources, alphabet, registry, reading) as (ngrams, spelling):
        tuning = tune(model, valid, ngrams, spelling, alphabet) if valid else None
        weights = UNTUNED if not tuning else tuning.weights if tuning.tuned < tuning.greedy else None
        figures = tuning and {"data": data, **tuning._asdict(), "weights": tuning.weights._asdict()}
        record = {"model": args.model, "text": sources, "tuning": figures}
        write_folder(args.out, ngrams.file, alphabet, spelling.of_symbols, weights, record)
    print(printable("\n".join(_result_lines(tuning, data, args.out))))


def _with_text_settings(config: Config, settings: list[str]) -> Config:
    from w2v_xla.config.build import build_config
    from w2v_xla.config.files import COMMAND_LINE, parse_overrides

    if not (stated := parse_overrides(settings)):
        return config
    rules = {"ctc.text_rules": TEXT_RULES} if stated.keys() - {"ctc.best_by"} else {}
    wished = build_config(("the model", config.flat() | rules), (COMMAND_LINE, stated), stored=True)
    return dataclasses.replace(config, ctc=wished.ctc)


def _result_lines(tuning: "Tuning | None", data: str, out: str) -> list[str]:
    use = f"Wrote {out}. Give --lm {shell(out)} to w2v-transcribe or w2v-eval."
    if tuning is None:
        return [use, "Its weights are not tuned, and it may do worse than greedy decoding. --data VALID tunes them."]
    weights = ", ".join(f"{name} {value:g}" for name, value in tuning.weights._asdict().items())
    lines = [
        f"{tuning.rate.upper()} {tuning.tuned:.2%} with the language model ({weights}), {tuning.greedy:.2%} greedy",
        f"These are of the {tuning.clips:,} clips of {data} that it was tuned on, which flatters it. For a figure to "
        "publish, run w2v-eval --lm on other clips, such as --split test.",
    ]
    if tuning.tuned < tuning.greedy:
        return [*lines, use]
    return [*lines, f"It does not beat greedy decoding, so --lm {shell(out)} will decode greedily. More text may help."]


if __name__ == "__main__":
    sys.exit(main())
