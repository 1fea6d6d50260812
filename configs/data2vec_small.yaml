# The model of small.yaml under data2vec 2.0, in half of the time. Fine-tune it with ctc_small.
objective: data2vec

data:
  min_samples: 32000
  max_samples: 48000
  num_buckets: 1
  normalize: true

masking:
  mask_prob: 0.5
  mask_length: 3

model:
  extractor_mode: default
  conv_feature_layers: "[(64,32,16), (96,5,5), (128,4,2), (128,2,2)]"
  conv_pos: 8
  conv_pos_groups: 8
  encoder_layers: 4
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  feature_grad_mult: 1.0
  encoder_layerdrop: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  dropout_input: 0.0

data2vec:
  masks: 2
  target_layers: 4
  teacher_decay: [0.995, 0.9995]

optimizer:
  lr: 1.5e-3
  warmup_updates: 200

train:
  max_updates: 7200
  batch_seconds: 12
  device_batch_seconds: null  # Each device takes an equal share, with no accumulation.
  log_every: 200
  validate_every: 1800
