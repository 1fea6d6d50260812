"""How long w2v-train takes on XLA's CPU device until every graph of a run with 8 buckets has compiled."""

import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import our_command, start_logged
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT
from w2v_xla.training.run_folder import read_metrics

_BUCKETS = 8
# These are the smallest updates that hold Base's longest crop, as the first update is timed too.
_SETTINGS = ("train.batch_seconds=16", "train.device_batch_seconds=16", "train.log_every=1")


def until_all_compiled(folder: Path, manifests: Path, layers: int) -> dict[str, Any]:
    """Times the command until a line of its metrics counts every bucket's graph and the optimizer's."""
    settings = [f"data.train={manifests}/train.tsv", f"data.num_buckets={_BUCKETS}", f"run_dir={folder}/run"]
    settings += [f"model.encoder_layers={layers}", *_SETTINGS]
    command, start = our_command("train", "--config", "tpu_base", "--device", "xla", *settings), time.monotonic()
    process = start_logged(command, folder, OFFLINE_ENVIRONMENT)
    try:
        while not (lines := read_metrics(f"{folder}/run")) or lines[-1]["compilations"] <= _BUCKETS:
            if process.poll() is not None:
                sys.exit(f"error: the run ended with status {process.returncode}. See {folder}/output.log.")
            time.sleep(0.2)
        seconds = time.monotonic() - start
    finally:
        process.kill()
        process.wait()
    return {"w2v_xla": {"seconds": seconds, "compile_seconds": sum(line["compile_seconds"] for line in lines)}}
