"""Each family's fine-tuning update beside transformers', with the widths of a released model and few layers."""

import shutil
from pathlib import Path
from typing import Any

from benchmarks.processes import run_sides
from benchmarks.speed import SHAPES, waveforms
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT

LAYERS = 2
_LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True, "num_attention_heads": 16}
# transformers' class, and what the released model's config changes in its defaults.
RELEASED = {
    "w2v-BERT 2.0": ("Wav2Vec2Bert", {}),
    "WavLM Large": ("WavLM", _LARGE | {"hidden_size": 1024, "intermediate_size": 4096, "conv_bias": False}),
    "HuBERT Base": ("Hubert", {}),
    "MMS 1B": ("Wav2Vec2", _LARGE | {"hidden_size": 1280, "intermediate_size": 5120, "adapter_attn_dim": 16}),
    "Omnilingual 300M": ("OmniASRCTC", {}),
}
_EXTRACTORS = {"Wav2Vec2Bert": "SeamlessM4T", "OmniASRCTC": "OmniASR"}


def save_random(name: str, folder: Path) -> None:
    import transformers

    kind, settings = RELEASED[name]
    config = getattr(transformers, f"{kind}Config")(vocab_size=32, **settings)
    getattr(config, "audio_config", config).num_hidden_layers = LAYERS
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    getattr(transformers, f"{_EXTRACTORS.get(kind, 'Wav2Vec2')}FeatureExtractor")().save_pretrained(folder)


def family_updates(folder: Path, device: str) -> dict[str, Any]:
    """Returns each tool's result for each family, under "FAMILY: TOOL"."""
    job = {"task": "fine_tuning", "device": device, "layers": LAYERS, "precision": "fp32", "warm_up": 2}
    job["updates"], environment = (3, OFFLINE_ENVIRONMENT) if device == "xla" else (7, None)
    results, audio = {}, waveforms(*SHAPES[device])
    for name in RELEASED:
        save_random(name, model := folder / name / "model")
        sides = run_sides(["w2v_xla", "transformers"], folder / name, audio, environment, model=str(model), **job)
        results |= {f"{name}: {tool}": result for tool, result in sides.items()}
        shutil.rmtree(model)
    return results
