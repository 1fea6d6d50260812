"""Give a model's validation metrics or error rates and, with labels, a linear probe's accuracy on each layer."""

import logging
import sys
from typing import Any

from w2v_xla.cli.common import (
    Arguments,
    StrictArgumentParser,
    add_lm_argument,
    add_model_arguments,
    add_overrides,
    as_json,
    command,
)
from w2v_xla.data.manifests import SPLITS
from w2v_xla.errors import printable

log = logging.getLogger(__name__)


@command
def main(argv: Arguments) -> int:
    statuses = "Exit status: 0 all was scored, 1 a clip was not, 2 bad input."
    parser = StrictArgumentParser("w2v-eval", description=__doc__, epilog=statuses)
    add_model_arguments(parser)
    data_help = "a manifest or a directory; repeat the flag, or write [a,b], for several"
    parser.add_argument("--data", required=True, action="append", metavar="PATH", help=data_help)
    parser.add_argument("--split", type=str.lower, choices=SPLITS, help="of a corpus that has several (valid)")
    parser.add_argument(
        "--labels", metavar="TSV", help="tab-separated rows of a path, a class and optionally a speaker"
    )
    parser.add_argument("--json", action="store_true")
    add_lm_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="write the clips, the most doubtful first, and a page of errors")
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)

    from w2v_xla.inference.evaluate import evaluate
    from w2v_xla.report.errors.files import check_folder, write_review

    if args.out:
        check_folder(args.out)
    data_name = ", ".join(args.data)
    options = (args.device, args.ema, args.overrides, args.best, args.split, args.precision, args.lm)
    results, lines = evaluate(args.model, args.data, args.labels, *options, by_clip=bool(args.out))
    if args.out:
        rows = results.pop("ranked")
        results["wer_interval"], said = write_review(args.out, f"{args.model} on {data_name}", results, rows)
        lines += said
    print(as_json(results, indent=1) if args.json else "\n".join([*lines, *_other_lines(results, data_name)]))
    if missing := results["missing"]:
        log.error(f"These figures lack {len(missing):,} clip(s). {' '.join(missing[:3])}{' ...' * (len(missing) > 3)}")
    return int(bool(missing))


def _other_lines(results: dict[str, Any], data: str) -> list[str]:
    lines = []
    if split := results.get("split"):
        lines.append(f"Scored {'all' if split == 'all' else f'the {split} split'} of {printable(data)}")
    if lm := results.get("lm"):
        lines.append(f"Decoded with the language model {printable(lm)}")
    if probe := results.get("probe"):
        lines += [
            f"Linear probe: {probe['clips']:,} clips, {probe['classes']} classes, held-out accuracy over "
            f"{probe['folds']} folds that share no {probe['folds_by']} "
            f"(commonest class {probe['majority_accuracy']:.3f})",
            f"Not probed: {probe['unlabelled_clips']:,} scored clips without a label, and "
            f"{probe['unmatched_labels']:,} labels of audio that is not scored",
            "layer  this model  random weights",
            *(f"{row['layer']:>5}{row['accuracy']:>12.3f}{row['random_accuracy']:>16.3f}" for row in probe["layers"]),
        ]
    return [*lines, f"Computed in {results['precision']}"]


if __name__ == "__main__":
    sys.exit(main())
