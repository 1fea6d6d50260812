"""transformers' part of the benchmark: python -m benchmarks.transformers_side JOB.json"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCTC,
    SeamlessM4TFeatureExtractor,
    Wav2Vec2Config,
    Wav2Vec2ForPreTraining,
)
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

from benchmarks.timing import (
    made_up_labels,
    read_job,
    spelt_out_weight_norm,
    time_updates,
    write_result,
)


def updates(job: dict[str, Any]) -> dict[str, Any]:
    dropouts = {"feat_proj_dropout": 0.1, "feat_quantizer_dropout": 0.1, "activation_dropout": 0.0, "layerdrop": 0.0}
    config = Wav2Vec2Config(num_hidden_layers=job["layers"], **dropouts)
    device, waveforms = job["device"], job["waveforms"]
    model = Wav2Vec2ForPreTraining(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, (0.9, 0.98), 1e-6, fused=True)
    shape = (len(waveforms), int(model._get_feat_extract_output_lengths(waveforms.shape[1])))

    def update() -> torch.Tensor:
        masks = _compute_mask_indices(shape, 0.65, 10, min_masks=2)
        negatives = _sample_negative_indices(shape, config.num_negatives, masks)
        with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bf16"):
            loss = model(
                waveforms.to(device),
                mask_time_indices=torch.from_numpy(masks).to(device),
                sampled_negative_indices=torch.from_numpy(negatives).to(device),
            ).loss
        (loss / masks.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.wav2vec2.masked_spec_embed

    return time_updates(job, update)


def fine_tuning(job: dict[str, Any]) -> dict[str, Any]:
    """With ctc_100h's masks and dropout, and like it with the feature encoder frozen."""
    noise = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "final_dropout": 0.0, "activation_dropout": 0.1}
    noise |= {"layerdrop": 0.0, "mask_time_prob": 0.65, "mask_feature_prob": 0.5, "mask_feature_length": 64}
    noise |= {"mask_feature_min_masks": 0, "conformer_conv_dropout": 0.0}
    config = AutoConfig.from_pretrained(job["model"]) if "model" in job else Wav2Vec2Config()
    config.ctc_zero_infinity = True
    getattr(config, "audio_config", config).update({"num_hidden_layers": job["layers"], **noise})
    model = AutoModelForCTC.from_config(config)
    inputs = _frozen_front_end_and_inputs(model, job["waveforms"])
    on_xla = job["device"] in ("xla", "tpu")
    device, end_step = _repair_xla_path(model.base_model) if on_xla else (torch.device(job["device"]), lambda: None)
    trained = [weight for weight in model.to(device).train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, (0.9, 0.98), 1e-8, 0.0, fused=not on_xla, capturable=on_xla)
    labels = torch.from_numpy(made_up_labels(*job["waveforms"].shape))

    def update() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bf16"):
            loss = model(**{name: x.to(device) for name, x in inputs.items()}, labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()
        return trained[-1]

    return time_updates(job, update)


def _frozen_front_end_and_inputs(model: Any, waveforms: torch.Tensor) -> dict[str, torch.Tensor]:
    """Freezes any feature encoder. In transformers' favour, its filterbanks are made once, and ours in each update."""
    if model.config.model_type == "wav2vec2-bert":
        made = SeamlessM4TFeatureExtractor()(waveforms.numpy(), sampling_rate=16_000, return_tensors="pt")
        return {"input_features": made.input_features}
    if model.config.model_type == "omniasr_ctc":
        model.model.audio_tower.subsampling.conv_layers.requires_grad_(False)
        return {"input_values": waveforms[:, None], "padding_mask": torch.ones_like(waveforms, dtype=torch.int32)}
    model.freeze_feature_encoder()
    return {"input_values": waveforms}


def _repair_xla_path(encoder: Any) -> tuple[torch.device, Callable[[], None]]:
    """In its favour: its masks, which it applies by boolean indexing, would compile a graph at every step."""
    import torch_xla

    def masked(x: torch.Tensor, **_: Any) -> torch.Tensor:
        config, (rows, frames, width) = encoder.config, x.shape
        over_time = _compute_mask_indices((rows, frames), config.mask_time_prob, config.mask_time_length)
        channels = _compute_mask_indices((rows, width), config.mask_feature_prob, config.mask_feature_length)
        x = torch.where(torch.from_numpy(over_time[..., None]).to(x.device), encoder.masked_spec_embed, x)
        return x.masked_fill(torch.from_numpy(channels[:, None]).to(x.device), 0.0)

    encoder._mask_hidden_states, torch._weight_norm = masked, spelt_out_weight_norm
    return torch_xla.device(), torch_xla.sync


if __name__ == "__main__":
    job = read_job()
    write_result(job, {"updates": updates, "fine_tuning": fine_tuning}[job["task"]](job))
