"""Check that this machine trains correctly: run it first, on each new machine. On a pod, run it on every host."""

import json

from w2v_xla.cli.common import Arguments, StrictArgumentParser, command
from w2v_xla.config.schema import DEVICES


@command
def main(argv: Arguments) -> int:
    parser = StrictArgumentParser(
        "w2v-check", description=__doc__, epilog="Exit status: 0 ready, 1 slow or failed, 2 bad input."
    )
    parser.add_argument("--device", type=str.lower, choices=DEVICES)
    parser.add_argument("--json", action="store_true", help="for a bug report")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="such as run_dir=gs://BUCKET or train.precision=fp32",
    )
    args = parser.parse_intermixed_args(argv)

    from w2v_xla.check.report import anonymous, check_machine, report_lines
    from w2v_xla.check.settings import small_config

    overrides = [*args.overrides, *([f"device={args.device}"] if args.device else [])]
    config = small_config(overrides)
    report = check_machine(config, overrides)
    print(json.dumps(anonymous(report, config.run_dir), indent=1) if args.json else "\n".join(report_lines(report)))
    return int(report["verdict"] != "ready")


if __name__ == "__main__":
    raise SystemExit(main())
