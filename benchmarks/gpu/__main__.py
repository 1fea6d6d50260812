"""The hardware tests, and a GPU's speed beside transformers, in under 8 minutes. It downloads nothing."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.report import markdown
from benchmarks.gpu.run import parts
from benchmarks.gpu.timing import Size
from w2v_xla import W2vError
from w2v_xla.backends import resolve_device
from w2v_xla.data.cores import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--quick", action="store_true", required=True)
    parser.add_argument("--device", choices=["cuda"], required=True)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/benchmark-%Y%m%d-%H%M%S")))
    out = parser.parse_args().out.resolve()
    if out.exists():
        parser.error(f"{out} exists, and what has been compiled there would not be timed; give another --out")
    resolve_device("cuda")
    out.mkdir(parents=True)
    start, versions = time.monotonic(), {"torch": torch.__version__, "transformers": transformers.__version__}
    report = {"machine": {"gpu": torch.cuda.get_device_name(), "cores": usable_cores(), **versions}}
    for name, results in parts(out, Size()):
        report |= {name: report.get(name, {}) | results, "seconds": time.monotonic() - start}
        (out / "results.json").write_text(json.dumps(report, indent=1))
        print(f"After {report['seconds']:.0f} s:\n\n{markdown(name, results)}", flush=True)
    if failed := [name for name, results in report.items() if isinstance(results, dict) and "error" in results]:
        sys.exit(f"error: these parts failed: {', '.join(failed)}.")
    if report["hardware_tests"]["failed"] or not report["hardware_tests"]["passed"]:
        sys.exit(f"error: the hardware tests did not pass. See {out}/tests/output.log.")


if __name__ == "__main__":
    try:
        main()
    except W2vError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The parts that had finished are in results.json.")
