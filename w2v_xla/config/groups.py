"""Groups of the keys that every config has. A section of an objective or a stack declares its own."""

# A model's weights dictate these.
ARCHITECTURE_KEYS = (
    *("data.sample_rate", "data.normalize", "model.front_end", "model.extractor_mode", "model.conv_feature_layers"),
    *("model.conv_bias", "model.project_equal_widths", "model.stack", "model.conv_pos", "model.conv_pos_groups"),
    *("model.encoder_layers", "model.encoder_embed_dim", "model.encoder_ffn_embed_dim"),
    *("model.encoder_attention_heads", "model.layer_norm_first", "model.final_dim", "model.latent_vars"),
    *("model.latent_groups", "model.latent_dim", "model.quantize_targets", "model.quantize_input", "model.target_glu"),
)
# These decide which clips each update holds.
SCHEDULE_KEYS = (
    *("train.seed", "train.batch_seconds", "train.device_batch_seconds", "data.min_samples", "data.max_samples"),
    *("data.num_buckets", "data.fit", "data.sampling_alpha", "data.weights"),
)
# These decide validation's crops and masks, so losses are comparable only where all of them agree.
MASKED_VALIDATION_KEYS = (
    *("data.min_samples", "data.max_samples", "data.num_buckets", "train.device_batch_seconds"),
    *("masking.mask_prob", "masking.mask_length", "masking.mask_selection", "masking.mask_other"),
    *("masking.no_mask_overlap", "masking.mask_min_space", "masking.mask_channel_prob", "masking.mask_channel_length"),
    *("masking.mask_channel_selection", "masking.mask_channel_other", "masking.no_mask_channel_overlap"),
    "masking.mask_channel_min_space",
)
