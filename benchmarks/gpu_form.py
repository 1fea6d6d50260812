"""What can be measured of CUDA's form of the step without a GPU: its arithmetic, and how long it takes to compile."""

import dataclasses
import functools
import multiprocessing
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.flash_stand_in import standing_in
from w2v_xla import Config, load_config
from w2v_xla.backends import Backend, open_backend
from w2v_xla.backends.cuda.kernels import FlashKernels
from w2v_xla.batch import Batch, concatenate
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights, meta_weights
from w2v_xla.data.buckets import rows_for
from w2v_xla.data.collater import Row
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.costs import of_conv_gradients
from w2v_xla.training.step import Learner
from w2v_xla.training.warm_up import empty_step

_BUCKETS = np.linspace(250_000, 62_500, 8, dtype=int).tolist()


def gpu_form(folder: Path, layers: int) -> dict[str, Any]:
    """Beside the static step: the same kernels, but every layer computed, and one graph for each bucket."""
    results = {}
    for name, is_static in {"w2v_xla": False, "static_step": True}.items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            buckets = _BUCKETS[:2] if is_static else _BUCKETS  # Each of the static step's takes minutes.
            seconds = process.apply(_compile, (folder / name, layers, is_static, buckets))
        results[name] = {"buckets": len(buckets), "compile_seconds": seconds, "flops": _flops(layers, is_static)}
    return results


def make_static(backend: Backend) -> None:
    """Makes it compute the layers that it drops, and compile the whole step for each bucket."""
    backend.kernels.layer_drop = Kernels().layer_drop
    backend.compiler.compile_model = lambda model, forward: backend.compiler.compile(forward)
    backend.put_batch = functools.partial(Backend.put_batch, backend)


def _compile(cache: Path, layers: int, is_static: bool, buckets: list[int]) -> float:
    """Each bucket's first step less its second, with inductor's code for the CPU and two clips or more in a step."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    settings = [f"model.encoder_layers={layers}", "train.device_batch_seconds=32", "train.precision=bf16"]
    config = load_config("tpu_base", [*settings, "train.compile=true"])
    backend, seconds = open_backend("cpu", config.train), 0.0
    backend.kernels = FlashKernels()
    if is_static:
        make_static(backend)
    learner = Learner(config, backend, State(initial_weights(config)))
    with standing_in():
        for samples in buckets:
            for sign in (1, -1):
                start = time.monotonic()
                empty_step(learner, rows_for(samples, config), samples, 1)
                seconds += sign * (time.monotonic() - start)
    return seconds


def meta_learner(config: Config, kernels: Kernels) -> Learner:
    kernels.weight_norm = Kernels().weight_norm  # The fused one has no form on the meta device.
    return Learner(config, Backend(torch.device("meta"), kernels=kernels), State(meta_weights(config)))


def on_meta(batch: Batch) -> Batch:
    return dataclasses.replace(batch.map(lambda tensor: tensor.to("meta")), kept_layers=batch.kept_layers)


def _flops(layers: int, is_static: bool) -> int:
    """Of the matrix products in one update of the longest bucket, with the layers that its batches draw."""
    config, aten = load_config("tpu_base", [f"model.encoder_layers={layers}"]), torch.ops.aten
    learner, samples = meta_learner(config, FlashKernels()), _BUCKETS[0]
    if is_static:
        make_static(learner.backend)
    collater, frames = learner.objective.collater(), config.model.frames(samples)
    batches = [
        collater([Row(np.zeros(0), np.random.default_rng(seed))] * rows_for(samples, config), samples)
        for seed in range(learner.backend.layout.accumulation_steps(config.train))
    ]
    formulas = {  # PyTorch's own for flash attention need the borders' values.
        aten._flash_attention_forward: lambda q, *_, **__: 2 * 2 * q.numel() * frames,
        aten._flash_attention_backward: lambda q, *_, **__: 5 * 2 * q.numel() * frames,
        aten.convolution_backward: of_conv_gradients,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        learner.accumulate(on_meta(concatenate(batches)), learner.schedule(0))
    return counter.get_total_flops()
