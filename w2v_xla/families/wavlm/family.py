"""WavLM in transformers, and in Microsoft's .pt files."""

from typing import ClassVar

from w2v_xla.families.wav2vec2.family import Wav2Vec2Family

_OURS, _THEIRS = "encoder.stack.layers.{}.attention", "encoder.layers.{}.attention"
# Microsoft's files have fairseq's names and settings, and these in addition.
FAIRSEQ_WEIGHTS = [
    ("encoder.stack.distance_bias", "encoder.layers.0.self_attn.relative_attention_bias.weight"),
    (f"{_OURS}.gates", "encoder.layers.{}.self_attn.grep_linear"),
    (f"{_OURS}.gate_scale", "encoder.layers.{}.self_attn.grep_a"),
]


class WavLmFamily(Wav2Vec2Family):
    title, stack = "WavLM", "wavlm"
    model_type, module = "wavlm", "wavlm"
    encoder_class, recogniser_class = "WavLMModel", "WavLMForCTC"
    has_pretraining_head = False

    weights: ClassVar = [
        *Wav2Vec2Family.weights,
        ("encoder.stack.distance_bias", f"{_THEIRS.format(0)}.rel_attn_embed.weight"),
        (f"{_OURS}.gates", f"{_THEIRS}.gru_rel_pos_linear"),
        (f"{_OURS}.gate_scale", f"{_THEIRS}.gru_rel_pos_const"),
    ]
    settings: ClassVar = Wav2Vec2Family.settings | {
        "num_buckets": "wavlm.buckets",
        "max_bucket_distance": "wavlm.max_distance",
    }
