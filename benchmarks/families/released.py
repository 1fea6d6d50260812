"""The released w2v-BERT 2.0 on real speech: its features beside transformers', its export, and fine-tuning it."""

import json
from pathlib import Path
from typing import Any

import soundfile
import torch

from benchmarks.fine_tuning import write_transcribed
from benchmarks.recognisers import train
from w2v_xla import convert_model, load_model

W2V_BERT = "facebook/w2v-bert-2.0"
# An update is one long clip. No clip is met three times, so there is nothing for masks or dropout to prevent.
_SHARED = (
    *("train.batch_seconds=17.5", "train.device_batch_seconds=17.5", "train.precision=bf16", "train.log_every=10"),
    *("masking.mask_prob=0", "masking.mask_channel_prob=0", "model.encoder_layerdrop=0", "model.activation_dropout=0"),
    *("checkpoint.keep_last=1", "checkpoint.keep_best=false"),
)
_STAGES = {
    "head": ("train.max_updates=300", "ctc.freeze_fraction=1", "optimizer.lr=5e-3"),
    "whole": ("train.max_updates=150", "ctc.freeze_fraction=0", "optimizer.lr=2e-5"),
}


def fine_tuned(folder: Path, speech: Path, model: str) -> dict[str, Any]:
    """Trains a head, and from there every weight. Returns the validations before, between and after."""
    data, results = write_transcribed(speech, folder / "data"), {}
    for stage, settings in _STAGES.items():
        seconds = train(
            "ctc_1h", run := folder / stage, "--init-from", model, f"data.train={data}", *_SHARED, *settings
        )
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        first, *_, last = ({key: line[key] for key in ("update", "wer", "cer")} for line in lines if "cer" in line)
        results = (results or {"untrained": first | {"seconds": 0}}) | {stage: last | {"seconds": seconds}}
        model = str(run)
    return results


@torch.no_grad()
def against_transformers(folder: Path, speech: Path, model: str) -> dict[str, Any]:
    """Returns the largest errors of any layer, in each validation speaker's first clip."""
    import transformers

    def states_in_transformers(source: str | Path) -> list[torch.Tensor]:
        extract = transformers.AutoFeatureExtractor.from_pretrained(source)
        encoder, states = transformers.AutoModel.from_pretrained(source), []
        for inputs in (extract(clip, sampling_rate=16_000, return_tensors="pt") for clip in clips):
            layers = encoder(**inputs, output_hidden_states=True).hidden_states
            states += [layer[0, : int(inputs.attention_mask.sum())] for layer in layers]
        return states

    speakers = sorted(path for path in (speech / "valid").iterdir() if path.is_dir())
    clips = [soundfile.read(min(speaker.glob("*.flac")), dtype="float32")[0] for speaker in speakers]
    expected, encoder = states_in_transformers(model), load_model(model).module.encoder
    rows = [(torch.from_numpy(clip)[None], torch.tensor([len(clip)])) for clip in clips]
    ours = [layer[0] for row in rows for layer in encoder.hidden_states(*row)]
    convert_model(model, folder / "export", "hf")

    def largest_error(states: list[torch.Tensor]) -> float:
        return max(float((x - y).norm() / y.norm()) for x, y in zip(states, expected, strict=True))

    exported = states_in_transformers(folder / "export")
    return {"w2v_xla": {"feature_error": largest_error(ours)}, "our export": {"feature_error": largest_error(exported)}}
