"""Show a run's buckets, graphs, arithmetic and memory, and with --tpu whether it compiles and fits."""

import argparse
import logging

import w2v_xla
from w2v_xla.cli.common import Arguments, StrictArgumentParser, add_config_arguments, as_json, command
from w2v_xla.config import Config
from w2v_xla.data.layout import Layout
from w2v_xla.errors import W2vError
from w2v_xla.plan.slices import CAVEATS, find_slice

log = logging.getLogger(__name__)


@command
def main(argv: Arguments) -> int:
    parser = StrictArgumentParser(
        "w2v-plan", description=__doc__, epilog="Exit status: 0 fits, 1 does not fit, 2 bad input."
    )
    add_config_arguments(parser)
    hardware = parser.add_mutually_exclusive_group()
    hardware.add_argument("--tpu", metavar="SLICE", help="compile for a slice such as v4-8, v5e-8, v5p-16 or v6e-8")
    hardware.add_argument("--devices", type=int, default=1, metavar="N", help="plan for N devices, without compiling")
    parser.add_argument("--all-buckets", action="store_true", help="compile every bucket, not only the largest")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(argv)
    if args.devices < 1 or (args.all_buckets and not args.tpu):
        parser.error("--devices must be at least 1" if args.devices < 1 else "--all-buckets needs --tpu")

    return _plan(w2v_xla.load_config(args.config, args.overrides), args)


def _plan(config: Config, args: argparse.Namespace) -> int:
    from w2v_xla.plan.dry_run import dry_run
    from w2v_xla.plan.text import plan_lines, tpu_lines
    from w2v_xla.plan.tpu import plan_on_tpu, require_compiler
    from w2v_xla.training.start import starting_point

    config.init_from = args.init_from or config.init_from
    if config.recipe_notes.takes_architecture and not config.init_from:
        raise W2vError(config.recipe_notes.unmet_start)
    target = find_slice(args.tpu) if args.tpu else None
    devices = target.chips if target else args.devices
    config, _ = starting_point(config, None, Layout(devices), only_planned=True)
    train = config.train
    if target:
        if target.generation in CAVEATS:
            log.warning(CAVEATS[target.generation])
        require_compiler()
        if train.precision == "fp16":
            raise W2vError("train.precision=fp16 is for older GPUs. On a TPU use bf16 or fp32.")
    automatic = "bf16" if target or config.device in ("tpu", "cuda") else "fp32"
    plan = dry_run(config, devices, automatic if train.precision == "auto" else train.precision)
    if not args.json:
        print("\n".join(plan_lines(plan, config, target)), flush=True)
    if target:
        plan["tpu"] = plan_on_tpu(config, plan, target, args.all_buckets)
        if not args.json:
            print("\n".join(tpu_lines(plan["tpu"], plan, config)))
    if args.json:
        print(as_json(plan, indent=1))
    return int(target is not None and not plan["tpu"]["fits"])
