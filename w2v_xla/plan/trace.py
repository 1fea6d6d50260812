"""Traces the trainer's graphs as a TPU would get them. It changes torch_xla's global state, so it runs in a process
of its own: python -m w2v_xla.plan.trace JOB.json
"""

import json
import sys
from pathlib import Path
from typing import Any, cast

import torch

from w2v_xla.backends.xla.graph import Graph
from w2v_xla.backends.xla.tracing import TracingBackend
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import meta_weights
from w2v_xla.config.build import build_config
from w2v_xla.training.step import Learner


def trace(job: dict[str, Any], folder: Path) -> None:
    """Writes NAME.mlirbc and NAME.json for each of job["graphs"]: a name and a shape, or None for the optimizer."""
    config = build_config(("the plan", job["config"]), stored=True)
    batches = config.train.batches_per_step or 1
    backend = TracingBackend(job["chips"], job["precision"], larger_steps=batches > 1)
    for name, shape in job["graphs"].items():
        with torch.device("meta"):
            learner = Learner(config, backend, State(meta_weights(config)))
        if shape is None:
            bytecode, details = backend.program(cast(Graph, learner.update), learner.schedule(0))
        else:
            batch = backend.put_batch(*[learner.objective.collater().empty(*shape)] * batches)
            bytecode, details = backend.program(cast(Graph, learner.accumulate), batch, learner.schedule(0))
        (folder / f"{name}.mlirbc").write_bytes(bytecode)
        (folder / f"{name}.json").write_text(json.dumps(details))


if __name__ == "__main__":
    trace(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)
