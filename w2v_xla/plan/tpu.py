"""Puts the trainer's graphs through the TPU compiler, in subprocesses, and says whether they fit."""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from w2v_xla import storage
from w2v_xla.config import Config, with_settings
from w2v_xla.errors import W2vError
from w2v_xla.plan.slices import Slice
from w2v_xla.versions import installed_version

log = logging.getLogger(__name__)

_COMPILER = {"torch_xla": "2.9", "libtpu": "0.0.21", "jax": "0.7.1", "jaxlib": "0.7.1"}
# Without the first five, libtpu and jax ask the cloud's metadata server what machine they are on.
OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "CPU_NUM_DEVICES": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    # The compiler's flags that torch_xla sets on a TPU VM.
    "LIBTPU_INIT_ARGS": "--xla_latency_hiding_scheduler_rerun=1 --xla_tpu_enable_flash_attention=false "
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
}
# The runtime keeps a little of each chip's HBM for itself, and the next batch is uploaded while a step runs.
USABLE_HBM = 0.95


def require_compiler() -> None:
    for package, version in _COMPILER.items():
        found = installed_version(package) or "none"
        if not f"{found}.".startswith(f"{version}."):
            raise W2vError(
                f"--tpu needs {package} {version} (installed: {found}). On x86-64 Linux with Python 3.12, run "
                "scripts/setup plan in a clone of w2v_xla, then use .venv-xla/bin/w2v-plan."
            )


def plan_on_tpu(config: Config, plan: dict[str, Any], target: Slice, all_buckets: bool) -> dict[str, Any]:
    """`plan` is the dry run's, for the slice's number of chips. It plans the step that a run can fall back on."""
    config = with_settings(config, {"train.batches_per_step": 1})
    by_size = sorted(plan["buckets"], key=lambda bucket: bucket["activation_bytes"], reverse=True)
    buckets = {f"{b['rows']}x{b['samples']}": b for b in (by_size if all_buckets else by_size[:1])}
    shapes = {name: [bucket["rows"], bucket["samples"]] for name, bucket in buckets.items()} | {"optimizer": None}
    graphs = []
    with tempfile.TemporaryDirectory(prefix="w2v-plan-") as folder:
        for name, path in trace_graphs(config, shapes, target, plan["precision"], Path(folder)).items():
            graph = {"name": name, **compile_cached(path, target)}
            if name in buckets and graph["hbm_bytes"]:
                graph["hbm_bytes"] += plan["memory_bytes"]["optimizer"]  # It stays on the chip, unseen by this graph.
            if not graph["out_of_memory"]:
                graph |= estimates(graph, target)
            graphs.append(graph)
    sizes = [graph["hbm_bytes"] for graph in graphs]
    needed = max(sizes) if all(sizes) else None
    if needed:  # The code of every graph stays loaded.
        needed += graphs[0].get("code_bytes", 0) * (sum(plan["graphs"].values()) - 1)
    refused = any(graph["out_of_memory"] for graph in graphs)
    return {
        "slice": target.name,
        "chips": target.chips,
        "hbm_capacity_bytes": target.chip.hbm_bytes,
        "hbm_bytes": needed,
        "fits": not refused and needed is not None and needed <= USABLE_HBM * target.chip.hbm_bytes,
        "graphs": graphs,
    }


def trace_graphs(
    config: Config, shapes: dict[str, Any], target: Slice, precision: str, folder: Path
) -> dict[str, Path]:
    job = {"config": config.flat(), "chips": target.chips, "precision": precision, "graphs": shapes}
    (folder / "job").write_text(json.dumps(job))
    _run("Tracing", "w2v_xla.plan.trace", str(folder / "job"))
    return {name: folder / f"{name}.mlirbc" for name in shapes}


def compile_cached(path: Path, target: Slice) -> dict[str, Any]:
    """The key covers the graph, the slice, the compiler and the code that reads its answer."""
    digest = hashlib.sha256(repr((target, _COMPILER, OFFLINE_ENVIRONMENT)).encode())
    for part in (path, path.with_suffix(".json"), *map(Path(__file__).with_name, ("compiler.py", "hlo.py"))):
        digest.update(part.read_bytes() if part.exists() else b"")
    cached = storage.cache_folder() / "plan" / f"{digest.hexdigest()}.json"
    if cached.exists():
        log.info(f"{path.stem} for {target.name}: from the cache")
    else:
        result = path.with_suffix(".result")
        _run(f"Compiling {path.stem} for {target.name}", "w2v_xla.plan.compiler", str(path), target.name, str(result))
        storage.write_bytes(str(cached), result.read_bytes())
    return json.loads(cached.read_text())


def estimates(graph: dict[str, Any], target: Slice) -> dict[str, float]:
    chip = target.chip
    return {
        "matrix_floor_cycles": graph["flops"] / chip.flops * chip.hertz,
        "estimated_seconds": max(graph["estimated_cycles"] / chip.hertz, graph["bytes_accessed"] / chip.bandwidth),
    }


def _run(activity: str, module: str, *arguments: str) -> None:
    """Shows a running clock on a terminal, and a line a minute elsewhere."""
    log.info(f"{activity} ...")
    command, start = [sys.executable, "-m", module, *arguments], time.monotonic()
    clock = tqdm(bar_format="{elapsed}", disable=None, leave=False)
    with clock, tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, env=os.environ | OFFLINE_ENVIRONMENT, stdout=output, stderr=output)
        try:
            while True:
                try:
                    status = child.wait(60 if clock.disable else 1)
                    break
                except subprocess.TimeoutExpired:
                    clock.refresh()
                    if clock.disable:
                        log.info(f"{activity}: {(time.monotonic() - start) / 60:.0f} min so far")
        finally:
            child.kill()
        if status == -signal.SIGKILL:
            raise W2vError(f"{activity} was killed, most likely for lack of RAM. Use a machine with more.")
        if status:
            output.seek(0)
            raise W2vError(f"{activity} failed: {output.read().strip()[-1500:]}")
