"""Export a model for transformers or fairseq."""

import w2v_xla
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_model_arguments, add_model_settings, command


@command
def main(argv: Arguments) -> None:
    parser = StrictArgumentParser("w2v-convert", description=__doc__)
    add_model_arguments(parser, with_device=False)
    parser.add_argument("destination", metavar="DEST", help="a new folder for hf, a new .pt file for fairseq")
    parser.add_argument("--to", required=True, type=str.lower, choices=("hf", "fairseq"))
    add_model_settings(parser)
    args = parser.parse_intermixed_args(argv)
    w2v_xla.convert_model(args.model, args.destination, args.to, ema=args.ema, best=args.best, overrides=args.overrides)
    print(f"Wrote {args.destination}")
