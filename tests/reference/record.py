"""Records what fairseq 0.12.2's own trainer computes, for tests/test_fairseq_parity.py.

    $(scripts/fairseq-env) -m tests.reference.record tests/reference

With `base` after the folder, it records one update of the whole Base model, which is too large to keep.

fairseq draws its own masks, negatives and Gumbel noise. The wrappers here only take note of them.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.fairseq_trainer import make_trainer

ROWS, SAMPLES = 2, 2000
MODEL = {
    "_name": "wav2vec2",
    "conv_feature_layers": "[(8,10,5), (8,6,4), (12,4,4)]",
    "conv_pos": 8,
    "conv_pos_groups": 2,
    "encoder_layers": 1,
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 24,
    "encoder_attention_heads": 2,
    "final_dim": 8,
    "latent_vars": 6,
    "latent_temp": [2.0, 0.5, 0.9],
    "num_negatives": 5,
    "mask_length": 4,
    "quantize_targets": True,
    "feature_grad_mult": 0.1,
    "dropout": 0.0,
    "attention_dropout": 0.0,
}
BASE_SAMPLES = 80_000
BASE = {key: MODEL[key] for key in ("_name", "quantize_targets", "feature_grad_mult", "dropout", "attention_dropout")}
BASE |= {"final_dim": 256}
# name: (updates, micro-batches in each, changes to the model)
CASES = {
    "group_norm": (10, 2, {"encoder_layers": 2}),
    "layer_norm": (10, 2, {"extractor_mode": "layer_norm", "layer_norm_first": True, "conv_bias": True, "conv_pos": 7}),
    "channel_masks": (1, 1, {"mask_channel_prob": 0.4, "mask_channel_length": 2}),
    "equal_widths": (1, 1, {"encoder_embed_dim": 12}),
    "cross_sample_negatives": (1, 1, {"cross_sample_negatives": 3}),
    "codebook_negatives": (1, 1, {"codebook_negatives": 3}),
    "negatives_from_everywhere": (1, 1, {"negatives_from_everywhere": True}),
    "continuous_targets": (1, 1, {"quantize_targets": False}),
    "quantize_input": (1, 1, {"quantize_input": True}),
    "target_glu": (1, 1, {"target_glu": True}),
}


def take_notes(trainer, notes):
    """Each forward pass adds a dict to `notes`."""
    model, criterion = trainer.get_model(), trainer.get_criterion()
    apply_mask, sample_negatives, forward = model.apply_mask, model.sample_negatives, criterion.forward
    gumbel_softmax, randint = F.gumbel_softmax, torch.randint

    def noting_masks(*args, **kwargs):
        x, mask = apply_mask(*args, **kwargs)
        notes[-1] |= {"mask": mask, "channel_mask": (x == 0).all(1)}
        return x, mask

    def noting_negatives(*args, **kwargs):
        negatives, notes[-1]["negatives"] = sample_negatives(*args, **kwargs)
        return negatives, None

    def noting_noise(logits, **kwargs):
        with torch.random.fork_rng():
            noise = -torch.empty_like(logits).exponential_().log()
        notes[-1][f"gumbel_{sum(key.startswith('gumbel') for key in notes[-1])}"] = noise
        return gumbel_softmax(logits, **kwargs)

    def noting_codes(**kwargs):
        drawn = randint(**kwargs)
        if drawn.dim() == 1:  # Only sample_from_codebook draws a flat list.
            notes[-1]["codebook_negatives"] = drawn
        return drawn

    def noting_losses(model, sample):
        notes.append({"waveforms": (sample["net_input"]["source"] * 128).to(torch.int8)})
        F.gumbel_softmax, torch.randint = noting_noise, noting_codes
        result = forward(model, sample)
        F.gumbel_softmax, torch.randint = gumbel_softmax, randint
        notes[-1]["logged"] = json.dumps(result[2])
        return result

    model.apply_mask, model.sample_negatives, criterion.forward = noting_masks, noting_negatives, noting_losses


def random_sample(samples=SAMPLES):
    loudness = torch.rand(ROWS, samples // 50).repeat_interleave(50, dim=1)
    source = ((torch.rand(ROWS, samples) - 0.4) * loudness * 200).round() / 128
    return {"id": torch.arange(ROWS), "net_input": {"source": source}}


def record(name, updates, micro_batches, changes):
    is_base = name == "base"
    length = BASE_SAMPLES if is_base else SAMPLES
    torch.manual_seed(0)
    np.random.seed(0)
    recipe = {
        "model": BASE if is_base else MODEL | changes,
        "task": {"_name": "audio_pretraining", "data": "audio"},
        "dataset": {"max_tokens": ROWS * length},
        "distributed_training": {"distributed_world_size": 1},
        "criterion": {
            "_name": "wav2vec",
            "infonce": True,
            "log_keys": ["prob_perplexity", "code_perplexity"],
            "loss_weights": [0.1, 10] if changes.get("quantize_targets", True) else [10],
        },
        "optimization": {"lr": [0.005], "max_update": 12, "update_freq": [micro_batches], "clip_norm": 3.0},
        "optimizer": {"_name": "adam", "adam_betas": "(0.9,0.98)", "adam_eps": 1e-6, "weight_decay": 0.01},
        "lr_scheduler": {"_name": "polynomial_decay", "warmup_updates": 3},
    }
    trainer, notes = make_trainer(recipe), []
    model = trainer.get_model()
    with torch.no_grad():  # Fresh biases of 0 and gains of 1 would hide a mix-up among them.
        for weight in model.parameters():
            weight += (0.01 if is_base and weight.dim() > 1 else 0.1) * torch.randn_like(weight)
    take_notes(trainer, notes)
    samples = [[random_sample(length) for _ in range(micro_batches)] for _ in range(updates)]
    arrays = {"recipe": json.dumps(recipe)} | {f"initial/{k}": v.clone() for k, v in model.state_dict().items()}
    for key, weight in model.named_parameters():
        weight.register_hook(
            lambda gradient, key=key: [arrays.setdefault(f"gradient/{key}", gradient.clone()), None][1]
        )
    for update in samples:
        trainer.train_step(update)
    if updates > 1:
        arrays |= {f"final/{key}": value for key, value in model.state_dict().items()}
        trainer.valid_step(random_sample())
    if name == "group_norm":
        trainer.consolidate_optimizer()
        trainer.cfg.model.base_layers = 0  # Saving asks for it. Only a config that Hydra built can do without.
        trainer.save_checkpoint("trained.pt", {"train_iterator": {"epoch": 1}})
    arrays |= {f"batch_{index}/{key}": value for index, note in enumerate(notes) for key, value in note.items()}
    (np.savez if is_base else np.savez_compressed)(
        f"{name}.npz", **{key: np.asarray(value) for key, value in arrays.items()}
    )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    for case, settings in ({"base": (1, 1, {})} if sys.argv[2:] == ["base"] else CASES).items():
        record(case, *settings)
