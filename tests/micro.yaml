# The smallest model that has every part. A frame is 80 samples, and every kind of noise is on.
device: cpu
data: {min_samples: 1000, max_samples: 4000, num_buckets: 2, num_workers: 0}
masking: {mask_length: 4}
model:
  conv_feature_layers: "[(8,10,5), (8,6,4), (12,4,4)]"
  conv_pos: 8
  conv_pos_groups: 2
  encoder_layers: 1
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 24
  encoder_attention_heads: 2
  encoder_layerdrop: 0.2
  final_dim: 8
  latent_vars: 6
  num_negatives: 5
optimizer: {lr: 1e-3, warmup_updates: 2}
train: {max_updates: 6, batch_seconds: 1, device_batch_seconds: 0.5, log_every: 2, validate_every: 0, on_recompile: error}
checkpoint: {every_updates: 0}
