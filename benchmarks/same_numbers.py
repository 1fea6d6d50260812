"""Shows that a change of structure changes no number: python -m benchmarks.same_numbers REVISION.

The working tree and REVISION train the same small runs, in eager mode and on XLA, and trace the presets for a TPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.processes import QUICK_COMPILE, ROOT, check_out
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT

TOLERANCE = 1e-6


def differences(before: Any, after: Any, place: str = "") -> list[str]:
    """Fractions may differ by TOLERANCE. All else must be equal."""
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            difference
            for key in before | after
            for difference in differences(before.get(key, "absent"), after.get(key, "absent"), f"{place}/{key}")
        ]
    are_close = isinstance(before, float) and isinstance(after, float) and abs(before - after) <= TOLERANCE
    return [] if before == after or are_close else [f"{place}: {before} before, {after} now"]


def _write_clips(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, clips in (("train", 24), ("valid", 7)):
        (folder / split).mkdir(parents=True)
        for clip in range(clips):
            soundfile.write(folder / split / f"{clip}.wav", synthetic_speech(rng, rng.integers(1200, 9000)), 16_000)


def _record_both(revision: str, folder: Path) -> list[dict[str, Any]]:
    _write_clips(folder / "data")
    earlier = folder / "code"
    shutil.copytree(ROOT / "benchmarks", earlier / "benchmarks")
    shutil.copytree(ROOT / "tests", earlier / "tests")
    check_out(revision, earlier)
    environment = os.environ | OFFLINE_ENVIRONMENT | QUICK_COMPILE | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.same_numbers_side", folder / "data"]
    sides = {folder / "before": earlier, folder / "after": ROOT}
    processes = [subprocess.Popen([*command, out], cwd=code, env=environment) for out, code in sides.items()]
    if any([process.wait() for process in processes]):
        sys.exit("error: one of the two revisions failed; its output is above.")
    return [json.loads((out / "result.json").read_text()) for out in sides]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.same_numbers", description=__doc__)
    parser.add_argument("revision", metavar="REVISION")
    with tempfile.TemporaryDirectory(prefix="w2v-") as folder:
        before, after = _record_both(parser.parse_args().revision, Path(folder))
    for name, expected in before.items():
        found = differences(expected, after[name])
        verdict = "identical" if expected == after[name] else f"{len(found)} differences" if found else "within 1e-6"
        if "operations" in expected:
            size = f"{sum(expected['operations'].values()):,} operations"
        else:
            size = f"{len(expected['batches'])} batches, {len(expected['metrics'])} lines of metrics"
        print(f"{name:<32}{size:<36}{verdict}", *(f"  {line[:200]}" for line in found[:5]), sep="\n")
    return int(bool(differences(before, after)))


if __name__ == "__main__":
    sys.exit(main())
