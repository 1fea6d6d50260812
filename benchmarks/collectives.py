"""What the chips of a v5e-8 exchange in an update of tpu_base, counted in the graphs that XLA's partitioner makes."""

import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.processes import QUICK_COMPILE, run_logged
from w2v_xla import load_config
from w2v_xla.data.buckets import rows_for
from w2v_xla.data.layout import Layout
from w2v_xla.plan.slices import find_slice
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT, trace_graphs
from w2v_xla.training.step_sizes import batches_that_fit, even_share

SLICE = find_slice("v5e-8")
_COLLECTIVE = re.compile(r" = (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def numbers_exchanged(hlo: str) -> Counter[str]:
    """Returns how many numbers the results of each kind of collective hold."""
    numbers: Counter[str] = Counter()
    for result, kind in _COLLECTIVE.findall(hlo):
        for shape in re.findall(r"\[([\d,]*)\]", result):
            numbers[kind] += math.prod(int(size) for size in shape.split(",") if size)
    return numbers


def partitioned(graph: Path) -> str:
    command = [sys.executable, "-m", "benchmarks.cpu_compiler", graph, SLICE.name, graph.with_suffix(".result")]
    run_logged(command, graph.with_suffix(""), OFFLINE_ENVIRONMENT | QUICK_COMPILE)
    return graph.with_suffix(".hlo").read_text()


def traffic(folder: Path, layers: int) -> dict[str, Any]:
    """Counts an update of the longest bucket, in steps as large as a run on that slice would first try."""
    config = load_config("tpu_base", settings := [f"model.encoder_layers={layers}"])
    shape = rows_for(config.data.max_samples, config), config.data.max_samples
    total = Layout(SLICE.chips).accumulation_steps(config.train)
    size = even_share(total, batches_that_fit(config, *shape, SLICE.chip.hbm_bytes, SLICE.chips, "bf16"))
    config, steps = load_config("tpu_base", [*settings, f"train.batches_per_step={size}"]), total // size
    graphs = trace_graphs(config, {"step": shape, "optimizer": None}, SLICE, "bf16", folder)
    step, optimizer = (numbers_exchanged(partitioned(graph)) for graph in graphs.values())
    return {
        "w2v_xla": {
            "steps": steps,
            "numbers_all_reduced": steps * step["all-reduce"] + optimizer["all-reduce"],
            "numbers_exchanged": steps * step.total() + optimizer.total(),
        }
    }
