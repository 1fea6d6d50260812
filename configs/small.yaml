# The smallest model that learns real speech, in under an hour on two CPU cores. Give it an hour of audio or more, as
# data.train=PATH, and fine-tune it with ctc_small. docs/objectives.md says what to expect.
data:
  min_samples: 32000
  max_samples: 48000
  num_buckets: 1
  normalize: true

masking:
  mask_prob: 0.5
  mask_length: 3  # Every masked frame is then within the positional convolution's reach of one that is not.

model:
  extractor_mode: default
  conv_feature_layers: "[(64,32,16), (96,5,5), (128,4,2), (128,2,2)]"
  conv_pos: 8  # With 32, fine-tuning can settle on letters a tenth of a second from their sounds.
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
  dropout_features: 0.0
  final_dim: 128
  latent_vars: 64
  latent_temp: [2.0, 0.5, 0.9997]
  num_negatives: 50

loss:
  feature_penalty_weight: 0

optimizer:
  lr: 1.5e-3
  warmup_updates: 200

train:
  max_updates: 16000
  batch_seconds: 15
  device_batch_seconds: null  # Each device takes an equal share, with no accumulation.
  log_every: 200
  validate_every: 2000
