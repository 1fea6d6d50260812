"""Measure w2v_xla beside fairseq 0.12.2 and transformers. Keep the machine quiet while it runs."""

import argparse
import functools
import json
import logging
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import data2vec, fine_tuning, learning, speed
from benchmarks.checkpoints import checkpoint_memory
from benchmarks.collectives import traffic
from benchmarks.compile_time import until_all_compiled
from benchmarks.data_scale import data_scale
from benchmarks.doc_tables import doc_tables
from benchmarks.drafts.report import drafts
from benchmarks.drafts.self_training import self_training
from benchmarks.families import released
from benchmarks.families.speed import family_updates
from benchmarks.gain.report import plot_gain
from benchmarks.gain.runs import pretraining_gain
from benchmarks.gpu_form import gpu_form
from benchmarks.held_out import measure_held_out
from benchmarks.long_runs import long_runs
from benchmarks.mixtures import shares_drawn
from benchmarks.plots import plot_curves
from benchmarks.processes import call_in_python, set_up_xla_python
from benchmarks.shards import from_a_bucket
from benchmarks.start import start_times
from benchmarks.tables import ratios, table
from benchmarks.transcribing import on_real_speech
from benchmarks.vad import find_speech
from w2v_xla import W2vError
from w2v_xla.backends import resolve_device
from w2v_xla.config import DataConfig
from w2v_xla.data.manifests.fairseq import write_manifest
from w2v_xla.data.sources import open_corpus
from w2v_xla.versions import installed_version

PARTS = (
    "compiler",
    "updates",
    "fine_tuning",
    "transcribing",
    "collectives",
    "compile_time",
    "gpu_form",
    "compilations",
    "start",
    "checkpoints",
    "data",
    "vad",
    "held_out",
    "shards",
    "mixtures",
    "learning",
    "bf16",
    "long_runs",
    "ctc_loss",
    "new_head",
    "data2vec",
    "families",
    "released_features",
    "released_fine_tuning",
    "pretraining_gain",
    "drafts",
    "self_training",
)
_DEFAULT_PARTS = PARTS[1:6]
_ON_SPEECH = {"transcribing", "vad", "new_head", "released_features", "released_fine_tuning", "pretraining_gain"}
_ON_SPEECH |= {"drafts", "self_training"}
_ON_TORCH_XLA = {"compiler", "collectives", "compile_time", "compilations", "ctc_loss", "data2vec"}
_RESUMABLE = {"pretraining_gain", "self_training"}  # These take no time by the clock.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parts = f"any of {', '.join(PARTS)}, or all (default: {', '.join(_DEFAULT_PARTS)})"
    parser.add_argument("parts", nargs="*", metavar="PART", help=parts)
    parser.add_argument(
        "--device", choices=speed.SHAPES, help="for updates, fine_tuning, families and bf16 (default: cpu and xla)"
    )
    parser.add_argument("--layers", type=int, default=12, help="fewer of Base's layers, for a quick look")
    speech = "a folder with train/ and valid/ (default: W2V_SPEECH_DIR, or else the synthetic corpus)"
    parser.add_argument("--speech", default=os.environ.get("W2V_SPEECH_DIR"), help=speech)
    parser.add_argument("--fairseq-source", type=Path, help="for data2vec: a clone of fairseq, at commit 3d262bb")
    iban = "for held_out: the data directory of the Iban corpus (default: W2V_IBAN_DIR)"
    parser.add_argument("--iban", type=Path, default=os.environ.get("W2V_IBAN_DIR"), help=iban)
    parser.add_argument("--w2v-bert", default=released.W2V_BERT, help="for released_*: its name, or a folder")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/benchmark-%Y%m%d-%H%M%S")))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - {*PARTS, "all"}:
        parser.error(f"{', '.join(unknown)}: give {parts}")
    if args.out.exists() and not (args.parts and _RESUMABLE.issuperset(args.parts)):
        parser.error(f"{args.out} exists, and its runs would be resumed rather than timed; give another --out")
    defaults = [part for part in _DEFAULT_PARTS if args.speech or part != "transcribing"]
    args.parts = (
        PARTS if "all" in args.parts else args.parts or (["updates", "fine_tuning"] if args.device else defaults)
    )
    if not args.speech and (parts := _ON_SPEECH.intersection(args.parts)):
        parser.error(f"{', '.join(sorted(parts))} needs real speech: give --speech")

    def leave_out(part: str, need: str) -> None:
        args.parts = [each for each in args.parts if each != part]
        if not args.parts:
            parser.error(f"{part} needs {need}")
        print(f"Leaving out the {part} part: it needs {need}", file=sys.stderr)

    if "data2vec" in args.parts and not args.fairseq_source:
        leave_out("data2vec", "--fairseq-source, as no release of fairseq has the model.")
    if "held_out" in args.parts and not args.iban:
        leave_out("held_out", "--iban, the data directory of OpenSLR's corpus 24.")
    if "compiler" in args.parts and not call_in_python(
        set_up_xla_python(), functools.partial(installed_version, "libtpu")
    ):
        leave_out("compiler", "the TPU's compiler, which is not installed. scripts/setup plan adds it.")
    return args


def write_manifests(speech: str | None, folder: Path) -> Path:
    for split in ("train", "valid"):
        corpus = open_corpus(os.path.join(speech, split) if speech else "synthetic", split, DataConfig())
        write_manifest(str(folder / f"{split}.tsv"), corpus, range(len(corpus)))
    return folder


def measurements(args: argparse.Namespace, manifests: Path) -> dict[str, Callable[[Path], dict[str, Any]]]:
    """By name, each taking a folder to work in."""
    devices = [args.device] if args.device else ["cpu", "xla"]
    for device in devices:
        resolve_device(device)  # Fails now if it is not there.
    partial, speech = functools.partial, Path(args.speech or "").resolve()
    every = {
        "compiler-v5e": partial(speed.compiler_estimates, layers=args.layers),
        **{f"updates-{each}": partial(speed.whole_updates, device=each, layers=args.layers) for each in devices},
        **{
            f"fine_tuning-{each}": partial(speed.whole_updates, device=each, layers=args.layers, task="fine_tuning")
            for each in devices
        },
        "transcribing": lambda folder: on_real_speech(speech),
        "collectives": partial(traffic, layers=args.layers),
        "compile_time": partial(until_all_compiled, manifests=manifests, layers=args.layers),
        "compilations": partial(speed.compilations, manifests=manifests),
        "gpu_form": partial(gpu_form, layers=args.layers),
        "long_runs": long_runs,
        "start": start_times,
        "checkpoints": checkpoint_memory,
        "data": partial(data_scale, manifests=manifests),
        "vad": partial(find_speech, manifests=manifests),
        "held_out": lambda folder: measure_held_out(folder, args.iban.resolve(), manifests),
        "shards": partial(from_a_bucket, manifests=manifests),
        "mixtures": shares_drawn,
        "learning": partial(learning.against_fairseq, manifests=manifests),
        "bf16": partial(learning.bf16_against_fp32, manifests=manifests, device=devices[-1]),
        "ctc_loss": partial(fine_tuning.loss_share, layers=args.layers),
        "new_head": partial(fine_tuning.new_head, speech=speech),
        "data2vec": partial(data2vec.against_fairseq, layers=args.layers, fairseq_source=args.fairseq_source),
        **{f"families-{each}": partial(family_updates, device=each) for each in devices},
        "released_features": partial(released.against_transformers, speech=speech, model=args.w2v_bert),
        "released_fine_tuning": partial(released.fine_tuned, speech=speech, model=args.w2v_bert),
        "pretraining_gain": partial(pretraining_gain, speech=speech),
        "drafts": partial(drafts, speech=speech),
        "self_training": partial(self_training, speech=speech),
    }
    return {name: measure for name, measure in every.items() if name.partition("-")[0] in args.parts}


def uses_torch_xla(name: str, args: argparse.Namespace) -> bool:
    """Return whether the measurement `name` runs in the torch_xla environment, and not in the default one."""
    part, _, device = name.partition("-")
    return part in _ON_TORCH_XLA or ((args.device or "xla") if part == "bf16" else device) in ("xla", "tpu")


def machine() -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    described = {"processor": processor and processor[1], "vectors": torch.backends.cpu.get_cpu_capability()}
    versions = {package: installed_version(package) for package in ("torch", "transformers")}
    return described | {"cores": os.cpu_count(), "python": platform.python_version(), **versions}


def main() -> None:
    args = parse_arguments()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    out, report = args.out.resolve(), {"machine": machine()}
    for name, measure in measurements(args, write_manifests(args.speech, out / "manifests")).items():
        (out / name).mkdir(exist_ok=True)
        run = functools.partial(measure, out / name)
        results = call_in_python(set_up_xla_python(), run) if uses_torch_xla(name, args) else run()
        report[name] = {"results": results, "ratios": ratios(results)}
        (out / "results.json").write_text(json.dumps(report, indent=1))
        if name in ("learning", "bf16"):
            plot_curves(results, out / f"{name}.png")
        if name == "pretraining_gain":
            plot_gain(results, out / "gain.png")
        elif name not in ("drafts", "self_training", "held_out"):
            print(table(name, results), file=sys.stderr if args.json else sys.stdout, flush=True)
    print(json.dumps(report, indent=1) if args.json else "\n".join(doc_tables(report)))


if __name__ == "__main__":
    try:
        main()
    except W2vError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The parts that had finished are in results.json.")
