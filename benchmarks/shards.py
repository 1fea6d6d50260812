"""What one worker reads from a slow bucket: shards, and the same clips as loose files."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.loopback_s3 import loopback_s3
from benchmarks.processes import ROOT
from w2v_xla import storage
from w2v_xla.data.manifests.fairseq import read_manifest, write_manifest

LATENCY_SECONDS = 0.05


def from_a_bucket(folder: Path, manifests: Path) -> dict[str, Any]:
    corpus, results = read_manifest(str(manifests / "train.tsv")), {}
    with loopback_s3("speech") as s3:
        for clip in range(len(corpus)):
            storage.write_bytes(f"s3://speech/loose/{corpus.name(clip)}", storage.read_bytes(corpus.path(clip)))
        write_manifest("s3://speech/loose/train.tsv", corpus, range(len(corpus)), root=".")
        pack = [
            sys.executable,
            "-m",
            "w2v_xla.cli.manifest",
            manifests / "train.tsv",
            "--pack",
            "--valid-fraction",
            "0",
        ]
        start = time.perf_counter()
        subprocess.run([*pack, "--out", "s3://speech/packed"], cwd=ROOT, check=True, stdout=sys.stderr)
        packing = {"packed_audio_seconds_per_second": corpus.lengths.sum() / 16_000 / (time.perf_counter() - start)}
        s3.latency = LATENCY_SECONDS
        for name, steps in (("packed", 300), ("loose", 30)):
            command = [sys.executable, "-m", "benchmarks.data_scale", f"s3://speech/{name}", str(steps)]
            results[name] = json.loads(subprocess.check_output(command, cwd=ROOT))
    results["packed"] |= packing
    return results
