"""Pretrain or fine-tune wav2vec 2.0. The same command again continues the run."""

import os
import sys

import w2v_xla
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_config_arguments, command
from w2v_xla.config.schema import DEVICES
from w2v_xla.errors import EXIT_INTERRUPTED


@command
def main(argv: Arguments) -> int:
    parser = StrictArgumentParser(
        "w2v-train",
        description=__doc__,
        epilog=f"Exit status: 0 finished, {EXIT_INTERRUPTED} interrupted and saved, 1 failed, 2 bad input.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--device", type=str.lower, choices=DEVICES, help="tpu insists on a TPU; xla takes any XLA device"
    )
    parser.add_argument("--xla-metrics-debug", action="store_true", help="print XLA's report with each log line")
    args = parser.parse_intermixed_args(argv)

    config = w2v_xla.load_config(args.config, args.overrides)
    config.device = args.device or config.device
    config.init_from = args.init_from or config.init_from

    from w2v_xla.backends import resolve_device
    from w2v_xla.backends.cpu.heap import keep_freed_memory
    from w2v_xla.backends.launch import launch, local_ranks

    device = resolve_device(config.device)
    # Only in a process that is ours alone. Gathered weights would fragment a heap that is never given back.
    if argv is None and not config.train.shard_weights:
        keep_freed_memory(device)
    if len(ranks := local_ranks(device)) > 1:
        return launch(["-m", "w2v_xla.cli.train", *(sys.argv[1:] if argv is None else argv)], ranks)
    os.environ.update(ranks[0])
    return 0 if w2v_xla.train(config, xla_metrics_debug=args.xla_metrics_debug).finished else EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
