"""Records what one revision computes: python -m benchmarks.same_numbers_side DATA FOLDER.

It runs against the package of either revision, so it uses as little as it can beyond the public functions.
"""

import hashlib
import json
import logging
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from w2v_xla import load_config, train
from w2v_xla.data.reader import StepReader
from w2v_xla.plan.slices import find_slice
from w2v_xla.plan.tpu import trace_graphs

MICRO = Path(__file__).parent.parent / "tests/micro.yaml"
_LARGE_STYLE = "model.extractor_mode=layer_norm model.layer_norm_first=true data.normalize=true"
_MORE_NEGATIVES = "model.cross_sample_negatives=3 model.codebook_negatives=2 model.negatives_from_everywhere=true"
VARIANTS = {
    "plain": "",
    "Large's style": f"{_LARGE_STYLE} model.checkpoint_activations=true optimizer.ema_decay=0.9 optimizer.clip_norm=1",
    "more negatives": f"{_MORE_NEGATIVES} masking.mask_channel_prob=0.2 masking.require_same_masks=true data.fit=crop",
    "quantized input": "model.quantize_input=true model.quantize_targets=false model.target_glu=true",
    "frozen features, bf16": "model.feature_grad_mult=0 train.precision=bf16 masking.mask_selection=poisson",
}
TPU_SHAPES = {"tpu_base": [5, 250_000], "tpu_large": [3, 320_000]}


def _is_compared(metric: str) -> bool:
    """Times differ, and a single corpus's figures repeat the others."""
    return "seconds" not in metric and metric != "corpora"


def record_run(data: str, run_dir: Path, settings: list[str]) -> dict[str, Any]:
    """A digest of each batch, and every metric that is not a time."""
    batches, read = [], StepReader.read

    def noting(reader: StepReader, step: Any) -> Any:
        loaded = read(reader, step)
        fields = loaded.batch._asdict() if isinstance(loaded.batch, tuple) else vars(loaded.batch)  # By revision.
        tensors = {name: tensor for name, tensor in fields.items() if tensor is not None}
        batches.append({name: hashlib.sha256(tensor.numpy()).hexdigest() for name, tensor in tensors.items()})
        return loaded

    places = [f"data.train={data}/train", f"data.valid={data}/valid", f"run_dir={run_dir}"]
    StepReader.read = noting
    try:
        train(load_config(MICRO, [*places, "train.max_updates=20", "train.validate_every=10", *settings]))
    finally:
        StepReader.read = read
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {"batches": batches, "metrics": [{k: v for k, v in line.items() if _is_compared(k)} for line in lines]}


def record_graph(path: Path) -> dict[str, Any]:
    """How often each operation occurs, with its shapes and attributes, and how the arguments are split and reused."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    with ir.Context() as context:
        stablehlo.register_dialect(context)
        text = str(stablehlo.deserialize_portable_artifact(context, path.read_bytes()))
    operations = Counter(re.sub(r"%[\w#]+", "%", line.strip()) for line in text.splitlines() if "stablehlo." in line)
    return {"operations": operations, "order": hashlib.sha256(text.encode()).hexdigest()} | json.loads(
        path.with_suffix(".json").read_text()
    )


def record(data: str, folder: Path) -> dict[str, Any]:
    results = {}
    for device in ("cpu", "xla"):
        for name, settings in VARIANTS.items():
            run_dir = folder / f"run-{len(results)}"
            results[f"{device}, {name}"] = record_run(data, run_dir, [f"device={device}", *settings.split()])
    for preset, shape in TPU_SHAPES.items():
        config, graphs = load_config(preset, ["optimizer.shard_state=true"]), {"step": shape, "optimizer": None}
        for name, path in trace_graphs(config, graphs, find_slice("v5e-8"), "bf16", folder).items():
            results[f"v5e-8, {preset}, {name}"] = record_graph(path)
    return results


if __name__ == "__main__":
    logging.disable(logging.INFO)
    Path(sys.argv[2], "result.json").write_text(json.dumps(record(sys.argv[1], Path(sys.argv[2]))))
