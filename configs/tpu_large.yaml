# wav2vec 2.0 Large, 317 million parameters, with fairseq's Libri-Light recipe (wav2vec2_large_librivox).
# That is later than the paper, and not the same as the paper's.
# Give it data: data.train=PATH here or on the command line, or W2V_DATA. On GPUs add --device cuda.
device: tpu

data:
  min_samples: 32000
  max_samples: 320000
  num_buckets: 8
  normalize: true

model:
  extractor_mode: layer_norm
  conv_bias: true
  feature_grad_mult: 1.0
  layer_norm_first: true
  encoder_layers: 24
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  final_dim: 768
  encoder_layerdrop: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  dropout_input: 0.0
  dropout_features: 0.0
  latent_temp: [2.0, 0.1, 0.999995]

loss:
  feature_penalty_weight: 0

optimizer:
  lr: 5e-3
  warmup_updates: 32000

train:
  max_updates: 1000000
  batch_seconds: 9600  # 2.7 hours: the recipe's 128 GPUs with 1.2 million samples each.
  device_batch_seconds: 75
