"""Base's step beside fairseq's and transformers': on a real device, and through the TPU's compiler."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import QUICK_COMPILE, SMALL_RECIPE, fairseq_arguments, our_command, run_logged, run_sides
from benchmarks.w2v_xla_side import base_config
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.plan import tpu
from w2v_xla.plan.slices import find_slice

# Rows and samples of an update. The CPU's are small enough to take seconds.
SHAPES = {"cpu": (2, 160_000), "xla": (2, 80_000), "cuda": (4, 250_000), "tpu": (4, 250_000)}


def waveforms(rows: int, samples: int) -> np.ndarray:
    return np.stack([synthetic_speech(np.random.default_rng(row), samples) for row in range(rows)])


def whole_updates(folder: Path, device: str, layers: int, task: str = "updates") -> dict[str, Any]:
    """Times each tool's updates in pretraining, or with task="fine_tuning" in fine-tuning."""
    on_xla, accelerated = device in ("xla", "tpu"), device in ("cuda", "tpu")
    environment = {"xla": tpu.OFFLINE_ENVIRONMENT, "tpu": {"PJRT_DEVICE": "TPU"}}.get(device)
    job = {"task": task, "device": device, "layers": layers, "precision": "bf16" if accelerated else "fp32"}
    job |= {"warm_up": 4 if on_xla or accelerated else 2, "updates": 30 if accelerated else 7}
    if device == "xla" and task == "fine_tuning":  # The others take 20 s for each.
        job |= {"warm_up": 2, "updates": 5}
    tools = ["w2v_xla", "fairseq"]
    if not (on_xla and task == "updates"):  # There, transformers would compile at every step.
        tools.append("transformers")
    results: dict[str, Any] = {}
    for group in [[tool] for tool in tools] if accelerated else [tools]:  # A TPU serves one process at a time.
        results |= run_sides(group, folder, waveforms(*SHAPES[device]), environment, **job)
    return results


def compiler_estimates(folder: Path, layers: int) -> dict[str, Any]:
    """Forward and backward for one v5e chip. Ours also adds the gradients to their running sums."""
    target, shape = find_slice("v5e-1"), SHAPES["tpu"]
    job = {"task": "trace", "device": "xla", "layers": layers, "precision": "bf16"}
    traced = run_sides(["fairseq"], folder, waveforms(*shape), tpu.OFFLINE_ENVIRONMENT, **job)
    if fallbacks := traced["fairseq"]["fallbacks"]:
        raise RuntimeError(f"fairseq's step is not one graph: {fallbacks}")
    graphs = tpu.trace_graphs(base_config(layers, "bf16"), {"w2v_xla": shape}, target, "bf16", folder)
    graphs["fairseq"] = folder / "fairseq/fairseq.mlirbc"
    results = {tool: tpu.compile_cached(path, target) for tool, path in graphs.items()}
    return {tool: result | tpu.estimates(result, target) for tool, result in results.items()}


def compilations(folder: Path, manifests: Path) -> dict[str, Any]:
    """Each tool's own training command on XLA's CPU device: 30 updates, 3 buckets."""
    shared = [f"task.data={manifests}", "optimization.max_update=30", "dataset.disable_validation=true"]
    shared += ["task.max_sample_size=250000", "+task.num_batch_buckets=3", "+task.enable_padding=true"]
    environment = tpu.OFFLINE_ENVIRONMENT | QUICK_COMPILE
    ours = folder / "w2v_xla"
    command = our_command("train", "--config", SMALL_RECIPE, "--device", "xla", f"run_dir={ours}", *shared)
    run_logged(command, ours, environment)
    last_line = json.loads((ours / "metrics.jsonl").read_text().splitlines()[-1])
    on_tpu = ["common.tpu=true", "+task.precompute_mask_indices=true", "checkpoint.no_save=true"]
    on_tpu += ["+task.inferred_w2v_config={mask_prob:0.65}"]  # Its TPU path fails without this section.
    arguments = fairseq_arguments(folder / "fairseq", *shared, *on_tpu)
    theirs = run_sides(["fairseq"], folder, np.zeros(0), environment, task="compilations", arguments=arguments)
    return {"w2v_xla": {"compilations": last_line["compilations"]}, **theirs}
