"""transformers' updates, with the presets' dropout and LayerDrop. Masks and negatives are ready in pinned memory."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

from benchmarks.gpu import timing
from benchmarks.timing import made_up_labels

_PRETRAINING = {"feat_proj_dropout": 0.1, "feat_quantizer_dropout": 0.1, "activation_dropout": 0.0, "layerdrop": 0.05}
_FINE_TUNING = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "final_dropout": 0.0, "activation_dropout": 0.1}
_FINE_TUNING |= {"layerdrop": 0.1, "mask_time_prob": 0.65, "mask_feature_prob": 0.5, "mask_feature_length": 64}


class Updates:
    def __init__(self, task: str, size: timing.Size):
        if task == "pretraining":
            model = Wav2Vec2ForPreTraining(Wav2Vec2Config(**_PRETRAINING, **dict(size.architecture)))
        else:
            model = Wav2Vec2ForCTC(Wav2Vec2Config(ctc_zero_infinity=True, **_FINE_TUNING, **dict(size.architecture)))
            model.freeze_feature_encoder()
        self.task, self.size, self.model = task, size, model.to(size.device).train()
        self.optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-6, fused=True)
        self.compiled, self.inputs = torch.compile(model), {rows: self._inputs(rows) for rows in size.peer_clips}
        torch.backends.cuda.matmul.allow_tf32 = True
        for _ in range(2):
            self._step(self.compiled, size.peer_clips[0])

    def measure(self) -> Iterator[tuple[str, dict[str, Any]]]:
        rates = [self._rate(self.model, rows) for rows in self.size.peer_clips]
        yield "transformers", max(rates, key=lambda rate: rate["audio_seconds_per_second"])
        yield "transformers, compiled", self._rate(self.compiled, self.size.peer_clips[0])

    def _inputs(self, rows: int) -> dict[str, torch.Tensor]:
        inputs = {"input_values": timing.clips(self.size.samples, rows)}
        if self.task == "pretraining":
            shape = (rows, int(self.model._get_feat_extract_output_lengths(self.size.samples)))
            inputs["mask_time_indices"] = masks = _compute_mask_indices(shape, 0.65, 10, min_masks=2)
            inputs["sampled_negative_indices"] = _sample_negative_indices(shape, self.model.config.num_negatives, masks)
        else:
            inputs["labels"] = made_up_labels(rows, self.size.samples)
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        return (
            {name: tensor.pin_memory() for name, tensor in tensors.items()} if self.size.device == "cuda" else tensors
        )

    def _step(self, model: Any, rows: int) -> None:
        inputs = {name: tensor.to(self.size.device, non_blocking=True) for name, tensor in self.inputs[rows].items()}
        with torch.autocast(self.size.device, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()

    def _rate(self, model: Any, rows: int) -> dict[str, Any]:
        steps = 2 * max(self.size.peer_clips) // rows

        def update() -> None:
            for _ in range(steps):
                self._step(model, rows)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return timing.rate(update, steps * rows * self.size.samples / 16_000) | {"clips_in_a_step": rows}
