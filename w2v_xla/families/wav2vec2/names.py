"""What fairseq, fairseq2 and transformers call this family's weights."""

_FRONT_END, _STACK = "encoder.front_end", "encoder.stack"
_CONV, _LAYER = "feature_extractor.conv_layers.{}", "encoder.layers.{}"
# Ours, fairseq's and transformers'. transformers keeps those marked with * outside its "wav2vec2." module.
WEIGHTS = [
    (f"{_FRONT_END}.feature_encoder.convs.{{}}", f"{_CONV}.0", f"{_CONV}.conv"),
    (f"{_FRONT_END}.feature_encoder.norms.{{}}", f"{_CONV}.2", f"{_CONV}.layer_norm"),
    (f"{_FRONT_END}.feature_norm", "layer_norm", "feature_projection.layer_norm"),
    (f"{_FRONT_END}.feature_projection", "post_extract_proj", "feature_projection.projection"),
    (f"{_FRONT_END}.input_quantizer.codebook", "input_quantizer.vars", ""),
    (f"{_FRONT_END}.input_quantizer.projection", "input_quantizer.weight_proj", ""),
    (f"{_FRONT_END}.input_projection", "project_inp", ""),
    ("encoder.mask_embedding", "mask_emb", "masked_spec_embed"),
    (f"{_STACK}.positional_conv.magnitude", "encoder.pos_conv.0.weight_g", "encoder.pos_conv_embed.conv.weight_g"),
    (f"{_STACK}.positional_conv.direction", "encoder.pos_conv.0.weight_v", "encoder.pos_conv_embed.conv.weight_v"),
    (f"{_STACK}.positional_conv.bias", "encoder.pos_conv.0.bias", "encoder.pos_conv_embed.conv.bias"),
    (f"{_STACK}.norm", "encoder.layer_norm", "encoder.layer_norm"),
    *[
        (f"{_STACK}.layers.{{}}.{ours}", f"{_LAYER}.{fairseq}", f"{_LAYER}.{transformers}")
        for ours, fairseq, transformers in [
            ("attention.query", "self_attn.q_proj", "attention.q_proj"),
            ("attention.key", "self_attn.k_proj", "attention.k_proj"),
            ("attention.value", "self_attn.v_proj", "attention.v_proj"),
            ("attention.output", "self_attn.out_proj", "attention.out_proj"),
            ("attention_norm", "self_attn_layer_norm", "layer_norm"),
            ("expand", "fc1", "feed_forward.intermediate_dense"),
            ("contract", "fc2", "feed_forward.output_dense"),
            ("feed_forward_norm", "final_layer_norm", "final_layer_norm"),
        ]
    ],
    ("quantizer.codebook", "quantizer.vars", "*quantizer.codevectors"),
    ("quantizer.projection", "quantizer.weight_proj", "*quantizer.weight_proj"),
    ("target_projection", "project_q", "*project_q"),
    ("prediction_projection", "final_proj", "*project_hid"),
    ("target_glu", "target_glu.0", ""),
    ("head", "w2v_encoder.proj", "*lm_head"),
]
# How the start of fairseq's name, or a part of it, becomes fairseq2's.
IN_FAIRSEQ2 = {
    r"^feature_extractor\.conv_layers(\.\d+)\.0\.": r"encoder_frontend.feature_extractor.layers\1.conv.",
    r"^feature_extractor\.conv_layers(\.\d+)\.2\.1\.": r"encoder_frontend.feature_extractor.layers\1.layer_norm.",
    r"^feature_extractor\.conv_layers(\.\d+)\.2\.": r"encoder_frontend.feature_extractor.layers\1.group_norm.",
    "^layer_norm": "encoder_frontend.post_extract_layer_norm",
    "^post_extract_proj": "encoder_frontend.model_dim_proj",
    "^mask_emb": "masker.temporal_mask_embed",
    r"^encoder\.pos_conv\.0": "encoder_frontend.pos_encoder.conv",
    "out_proj": "output_proj",
    "fc1": "ffn.inner_proj",
    "fc2": "ffn.output_proj",
    "final_layer_norm": "ffn_layer_norm",
    "vars$": "entries",
    "weight_proj": "entry_proj",
    "^project_q": "final_target_proj",
}
