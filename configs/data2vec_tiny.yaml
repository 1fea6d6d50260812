# data2vec 2.0 on a model that learns in minutes on two CPU cores: for trying it, and for testing a change to it.
objective: data2vec

data:
  train: synthetic  # The built-in corpus. Set data.train and data.valid to use your own audio.
  min_samples: 24000
  max_samples: 32000
  num_buckets: 2
  normalize: true

masking:
  mask_prob: 0.5
  mask_length: 3

model:
  extractor_mode: default
  conv_feature_layers: "[(32,20,10), (32,8,4), (64,4,4), (64,2,2)]"
  conv_pos: 8
  conv_pos_groups: 8
  encoder_layers: 2
  encoder_embed_dim: 96
  encoder_ffn_embed_dim: 192
  encoder_attention_heads: 4
  feature_grad_mult: 1.0
  encoder_layerdrop: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  dropout_input: 0.0

data2vec:
  masks: 2
  teacher_decay: [0.99, 0.999]

optimizer:
  lr: 2e-3
  warmup_updates: 80

train:
  max_updates: 600
  batch_seconds: 16
  device_batch_seconds: null  # Each device takes an equal share, with no accumulation.
  log_every: 50
  validate_every: 200

checkpoint:
  every_updates: 200
