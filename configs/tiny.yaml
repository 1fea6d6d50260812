# A model that learns in minutes on two CPU cores: for trying the tool, and for testing a change to it.
data:
  train: synthetic  # The built-in corpus. Set data.train and data.valid to use your own audio.
  min_samples: 24000
  max_samples: 32000
  num_buckets: 2
  normalize: true

masking:
  require_same_masks: true  # It leaves holes in the spans, which a model this small learns from much sooner.

model:
  extractor_mode: layer_norm
  conv_feature_layers: "[(32,20,10), (32,8,4), (64,4,4), (64,2,2)]"
  feature_grad_mult: 1.0
  layer_norm_first: true
  conv_pos: 32
  conv_pos_groups: 8
  encoder_layers: 2
  encoder_embed_dim: 96
  encoder_ffn_embed_dim: 192
  encoder_attention_heads: 4
  final_dim: 64
  latent_vars: 32
  latent_temp: [2.0, 0.5, 0.998]
  num_negatives: 20
  encoder_layerdrop: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  dropout_input: 0.0
  dropout_features: 0.0

loss:
  feature_penalty_weight: 0

optimizer:
  lr: 2e-3
  warmup_updates: 80

train:
  max_updates: 1000
  batch_seconds: 32
  device_batch_seconds: null  # Each device takes an equal share, with no accumulation.
  log_every: 50
  validate_every: 250

checkpoint:
  every_updates: 250

health:
  chance_updates: 600
