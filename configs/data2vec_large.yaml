# data2vec 2.0 on wav2vec 2.0's Large encoder, with fairseq's Libri-Light recipe (v2/large_audio_only_task).
# That one has ALiBi, five positional convolutions and a cosine decay: docs/objectives.md says how this differs.
# Give it data: data.train=PATH here or on the command line, or W2V_DATA. On GPUs add --device cuda.
device: tpu
objective: data2vec

data:
  min_samples: 32000
  max_samples: 320000
  num_buckets: 8
  normalize: true

masking:
  mask_prob: 0.55
  mask_length: 5

model:
  extractor_mode: layer_norm
  feature_grad_mult: 1.0
  encoder_layers: 24
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  encoder_layerdrop: 0.0
  dropout: 0.1
  attention_dropout: 0.1
  dropout_input: 0.0

data2vec:
  masks: 12
  target_layers: 16
  teacher_decay: [0.9997, 1.0]
  teacher_decay_updates: 300000
  decoder_dim: 768

optimizer:
  lr: 4e-4
  warmup_updates: 10000
  clip_norm: 1
  decay_biases_and_norms: false

train:
  max_updates: 600000
  batch_seconds: 960  # The recipe's 48 GPUs with one crop each.
  device_batch_seconds: 20  # With its 12 masks, the student sees 108 s.
