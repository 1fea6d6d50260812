"""fairseq's part of the benchmark. It runs in fairseq's environment: python -m benchmarks.fairseq_side JOB.json"""

import os
import string
import sys
from pathlib import Path
from typing import Any

import fairseq
import torch
from fairseq.data.data_utils import compute_mask_indices
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

from benchmarks.fairseq_trainer import CTC_SCHEMAS, SCHEMAS, make_trainer, whole_config
from benchmarks.timing import made_up_labels, read_job, spelt_out_weight_norm, time_updates, write_result

RECIPES = Path(fairseq.__file__).parent / "examples/wav2vec/config"
BASE_RECIPE, CTC_RECIPE = RECIPES / "pretraining/wav2vec2_base_librispeech.yaml", RECIPES / "finetuning/base_100h.yaml"


def base_trainer(job: dict[str, Any]) -> Trainer:
    on_xla = job["device"] in ("xla", "tpu")
    if on_xla:
        _repair_xla_path()
    changes = {
        "common": {"fp16": False, "tpu": on_xla, "cpu": job["device"] == "cpu"},
        "task": {"data": "unused"},
        "distributed_training": {"distributed_world_size": 1},
        "model": {"encoder_layerdrop": 0.0, "encoder_layers": job["layers"]},
    }
    recipe = OmegaConf.load(BASE_RECIPE)
    if job["task"] == "fine_tuning":
        pretraining = OmegaConf.to_container(whole_config(recipe, changes), resolve=True)
        SCHEMAS.update(CTC_SCHEMAS)
        (job["folder"] / "dict.ltr.txt").write_text("".join(f"{letter} 1\n" for letter in string.ascii_letters[:28]))
        model = {"w2v_args": pretraining, "w2v_path": "", "no_pretrained_weights": True, "layerdrop": 0.0}
        recipe, changes = OmegaConf.load(CTC_RECIPE), changes | {"task": {"data": str(job["folder"])}, "model": model}
    trainer = make_trainer(recipe, changes)
    if job["precision"] == "bf16":
        criterion = trainer.get_criterion()
        criterion.forward = torch.autocast(trainer.device.type, torch.bfloat16)(criterion.forward)
    return trainer


def sample(job: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    """On XLA, fairseq draws its masks in the data loader."""
    source = job["waveforms"]
    inputs = {"source": source}
    if job["device"] in ("xla", "tpu"):
        shape = (len(source), (source.shape[1] - 400) // 320 + 1)
        inputs["mask_indices"] = torch.from_numpy(compute_mask_indices(shape, None, 0.65, 10, min_masks=2))
    return {"id": torch.arange(len(source)), "net_input": {key: x.to(trainer.device) for key, x in inputs.items()}}


def updates(job: dict[str, Any]) -> dict[str, Any]:
    trainer = base_trainer(job)

    def update() -> torch.Tensor:
        trainer.train_step([sample(job, trainer)])
        return trainer.get_model().mask_emb

    return time_updates(job, update)


def fine_tuning(job: dict[str, Any]) -> dict[str, Any]:
    trainer, labels = base_trainer(job), torch.from_numpy(made_up_labels(*job["waveforms"].shape))

    def update() -> torch.Tensor:
        inputs = {"source": job["waveforms"].to(trainer.device), "padding_mask": None}
        lengths = torch.full((len(labels),), labels.shape[1])
        batch = {"id": torch.arange(len(labels)), "target": labels.to(trainer.device), "target_lengths": lengths}
        trainer.train_step([batch | {"net_input": inputs, "ntokens": labels.numel()}])
        return trainer.get_model().w2v_encoder.proj.bias

    return time_updates(job, update)


def data2vec(job: dict[str, Any]) -> dict[str, Any]:
    """Its masks come from the data loader, as in its recipe. Each has as many frames, so no shape changes."""
    from fairseq.data.data_utils import compute_block_mask_1d

    from benchmarks.fairseq_data2vec import data2vec_trainer

    _repair_xla_path()
    layers, source = job["layers"], job["waveforms"]
    trainer = data2vec_trainer({"model": {"depth": layers, "average_top_k_layers": min(8, layers)}}, job["device"])
    shape = (len(source) * trainer.cfg.model.clone_batch, (source.shape[1] - 400) // 320 + 1)

    def update() -> torch.Tensor:
        inputs = {"source": source, "precomputed_mask": compute_block_mask_1d(shape, 0.5, 5, mask_prob_adjust=0.05)}
        inputs = {key: x.to(trainer.device) for key, x in inputs.items()}
        trainer.train_step([{"id": torch.arange(len(source)), "net_input": inputs}])
        return trainer.get_model().blocks[0].norm1.bias

    return time_updates(job, update)


def trace(job: dict[str, Any]) -> dict[str, Any]:
    """Forward and backward with the TPU's lowering, as StableHLO."""
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as xla_metrics
    import torch_xla.runtime as xr

    xr.use_spmd()
    xr.global_runtime_device_count()
    os.environ["PJRT_DEVICE"] = "TPU"
    trainer = base_trainer(job)
    model = trainer.get_model().train()
    loss, _, _ = trainer.get_criterion()(model, sample(job, trainer))
    loss.backward()
    outputs = [loss, *(weight.grad for weight in model.parameters())]
    (job["folder"] / "fairseq.mlirbc").write_bytes(xm.get_stablehlo_bytecode(outputs))
    return {"fallbacks": [name for name in xla_metrics.counter_names() if name.startswith("aten::")]}


def compilations(job: dict[str, Any]) -> dict[str, Any]:
    """Its whole training command, with its own buckets."""
    import torch_xla.debug.metrics as xla_metrics
    from fairseq_cli.hydra_train import cli_main

    _repair_xla_path()
    sys.argv[1:] = job["arguments"]
    cli_main()
    return {"compilations": xla_metrics.counter_value("UncachedCompile")}


def _repair_xla_path() -> None:
    """In fairseq's favour: without the first its step falls back to the CPU, and without the second it crashes."""
    import torch_xla.core.xla_model as xm

    sys.modules["torch.nn.utils.weight_norm"]._weight_norm = spelt_out_weight_norm
    xm.get_memory_info = lambda device: {"kb_free": 0, "kb_total": 0}


if __name__ == "__main__":
    job = read_job()
    tasks = {task.__name__: task for task in (updates, fine_tuning, data2vec, trace, compilations)}
    write_result(job, tasks[job["task"]](job))
