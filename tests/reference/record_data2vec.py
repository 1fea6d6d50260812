"""Records fairseq's data2vec 2.0 under our names: python -m tests.reference.record_data2vec FILE.pt [base]

See benchmarks/fairseq_data2vec.py for its environment. The model is tiny, unless `base` asks for the full size.
"""

import re
import sys

import torch
from fairseq.data.data_utils import compute_block_mask_1d

from benchmarks.fairseq_data2vec import data2vec_trainer

_NAMES = {
    r"^modality_encoders\.AUDIO\.": "",
    r"^local_encoder\.conv_layers\.(\d+)\.0": r"encoder.front_end.feature_encoder.convs.\1",
    r"^local_encoder\.conv_layers\.(\d+)\.2\.1": r"encoder.front_end.feature_encoder.norms.\1",
    r"^project_features\.1": "encoder.front_end.feature_norm",
    r"^project_features\.2": "encoder.front_end.feature_projection",
    r"^relative_positional_encoder\.1\.0": "encoder.stack.positional_conv",
    "weight_g": "magnitude",
    "weight_v": "direction",
    r"^context_encoder": "encoder.stack",
    r"^decoder\.blocks\.(\d+)\.0": r"decoder.convs.\1",
    r"^decoder\.proj": "decoder.projection",
    "^blocks": "encoder.stack.layers",
    r"attn\.proj": "attention.output",
    "norm1": "attention_norm",
    "norm2": "feed_forward_norm",
    r"mlp\.fc1": "expand",
    r"mlp\.fc2": "contract",
}
_QUIET = {"encoder_dropout": 0.0, "post_mlp_drop": 0.0, "attention_dropout": 0.0}
_QUIET_AUDIO = {"prenet_dropout": 0.0, "mask_noise_std": 0.0, "decoder": {"input_dropout": 0.0}}
_TINY = {"depth": 3, "embed_dim": 16, "num_heads": 2, "mlp_ratio": 1.5, "average_top_k_layers": 2}
_TINY_AUDIO = {
    "feature_encoder_spec": "[(8,10,5), (8,6,4), (12,4,4)]",
    "conv_pos_groups": 2,
    "decoder": {"input_dropout": 0.0, "decoder_dim": 8, "decoder_groups": 2},
}


def renamed(tensors, stack="encoder.stack"):
    ours = {}
    for name, tensor in tensors:
        for theirs, replacement in _NAMES.items():
            name = re.sub(theirs, replacement, name)
        name = name.replace("encoder.stack", stack)
        parts = [f"attention.{part}" for part in ("query", "key", "value")] if "attn.qkv" in name else [""]
        ours |= {name.replace("attn.qkv", part): x.detach().clone() for part, x in zip(parts, tensor.chunk(len(parts)))}
    return ours


def record(is_base):
    torch.manual_seed(0)
    settings = _QUIET | {"clone_batch": 3, "ema_decay": 0.5, "ema_end_decay": 0.9, "ema_anneal_end_step": 4}
    audio = _QUIET_AUDIO | ({} if is_base else _TINY_AUDIO)
    settings |= ({} if is_base else _TINY) | {"modalities": {"audio": audio}}
    model = data2vec_trainer({"model": settings}, positional_taps=128 if is_base else 8).get_model().train()
    with torch.no_grad():  # So that the student is not its teacher, and no bias is zero.
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.01 if is_base else 0.1)
    weights = renamed(model.named_parameters()) | renamed(model.ema.model.named_parameters(), "teacher")

    waveforms = torch.randn(2, 32_000 if is_base else 4_000)
    frames = model.modality_encoders["AUDIO"].local_features(waveforms).shape[1]
    masked = compute_block_mask_1d((6, frames), 0.5, 5, mask_prob_adjust=0.05).bool()
    result = model(waveforms, precomputed_mask=masked)
    loss = result["losses"]["AUDIO_regression"].sum()
    loss.backward()
    gradients = renamed((name, weight.grad) for name, weight in model.named_parameters())
    model.set_num_updates(1)
    return {
        "weights": weights,
        "waveforms": waveforms,
        "masked": masked.unflatten(0, (2, 3)),
        "loss": loss.detach(),
        "masked_frames": result["sample_size"],
        "gradients": gradients,
        "next_teacher": renamed(model.ema.model.named_parameters(), "teacher"),
    }


if __name__ == "__main__":
    torch.save(record("base" in sys.argv[2:]), sys.argv[1])
