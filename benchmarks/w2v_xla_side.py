"""Our part of the benchmark: python -m benchmarks.w2v_xla_side JOB.json"""

import statistics
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import made_up_labels, read_job, time_updates, write_result
from w2v_xla import Config, load_config
from w2v_xla.backends import open_backend
from w2v_xla.backends.cpu.heap import keep_freed_memory
from w2v_xla.backends.self_check.attention import check_faster_attention
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.config.build import checked_copy
from w2v_xla.convert.source import read_model
from w2v_xla.data.collater import Row
from w2v_xla.objectives.base import objective_of
from w2v_xla.training.step import Learner

_PRESETS = {"updates": "tpu_base", "fine_tuning": "ctc_100h", "data2vec": "data2vec_base"}


def base_config(layers: int, precision: str, *overrides: str, preset: str = "tpu_base") -> Config:
    """Without LayerDrop, on every side: it would make fairseq's updates unequal, and its graphs many."""
    settings = [f"model.encoder_layers={layers}", "model.encoder_layerdrop=0", f"train.precision={precision}"]
    return load_config(preset, [*settings, *overrides])


def rows_of(waveforms: np.ndarray, config: Config) -> list[Row]:
    texts = ["".join(config.ctc.symbols[label] for label in labels) for labels in made_up_labels(*waveforms.shape)]
    return [Row(x, np.random.default_rng(row), texts[row]) for row, x in enumerate(waveforms)]


def updates(job: dict[str, Any]) -> dict[str, Any]:
    """Drawing masks and negatives is timed too, as it is for the others, though a run leaves it to workers."""
    preset = _PRESETS[job["task"]]
    config = base_config(job["layers"], job["precision"], *job.get("overrides", ()), preset=preset)
    if "model" in job:  # A transformers folder, which gives the architecture.
        config = checked_copy(config, read_model(job["model"]).config.architecture())
    keep_freed_memory(job["device"])  # As w2v-train does.
    backend = open_backend(job["device"], config.train)
    count, samples = job["waveforms"].shape
    backend = check_faster_attention(backend, config.model, {config.model.frames(samples): count})
    learner, collater = Learner(config, backend, State(initial_weights(config))), objective_of(config).collater()
    rows = rows_of(job["waveforms"].numpy(), config)
    host_seconds = []

    def update() -> Tensor:
        batch = backend.put_batch(collater(rows, samples))
        schedule = learner.schedule(len(host_seconds))
        start = time.thread_time()  # Not the wall's time: the call may wait for the device.
        learner.accumulate(batch, schedule)
        host_seconds.append(time.thread_time() - start)
        learner.update(schedule)
        return learner.state["encoder.mask_embedding"]

    result = time_updates(job, update)
    if backend.compiler.static_shapes:  # The first call compiles, the second only traces, and the rest replay.
        result |= {"trace_seconds": host_seconds[1], "replay_seconds": statistics.median(host_seconds[2:])}
    return result


def ctc_loss(job: dict[str, Any]) -> dict[str, Any]:
    """The loss and its gradient alone, in turn with Base's whole step, encoder unfrozen."""
    config = load_config("ctc_100h", [f"model.encoder_layers={job['layers']}", "train.precision=fp32"])
    backend, waveforms = open_backend(job["device"], config.train), job["waveforms"].numpy()
    learner, rows = Learner(config, backend, State(initial_weights(config))), rows_of(waveforms, config)
    batch = backend.put_batch(learner.objective.collater()(rows, waveforms.shape[1]))
    shape = (len(rows), config.model.frames(waveforms.shape[1]), learner.model.head.out_features)
    logits, valid = backend.put(torch.randn(shape)), backend.put(torch.ones(shape[:2], dtype=torch.bool))

    def loss_and_gradient(logits: Tensor, valid: Tensor, labels: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        logits = logits.detach().requires_grad_()
        loss = backend.kernels.ctc(logits, valid, labels, lengths).sum()
        return loss, *torch.autograd.grad(loss, logits)

    alone, schedule = backend.compiler.graph(loss_and_gradient), learner.schedule(0)
    parts = {
        "step_seconds": lambda: learner.accumulate(batch, schedule),
        "loss_seconds": lambda: alone(logits, valid, batch.labels, batch.label_lengths),
    }
    seconds: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(2 + 5):  # The first compiles, and the second traces.
        for name, part in parts.items():
            start = time.perf_counter()
            part()
            backend.wait()
            seconds[name].append(time.perf_counter() - start)
    result = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    return result | {
        "loss_share": result["loss_seconds"] / result["step_seconds"],
        **backend.compiler.counters()._asdict(),
    }


if __name__ == "__main__":
    job = read_job()
    tasks = dict.fromkeys(_PRESETS, updates) | {"ctc_loss": ctc_loss}
    write_result(job, tasks[job["task"]](job))
