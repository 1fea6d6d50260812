# Fine-tunes a pretrained model on about 10 minutes of transcribed speech. The architecture comes from that model.
# The recipe is fairseq's base_10m.yaml, but where marked. On GPUs add --device cuda.
objective: ctc
device: tpu
init_from: ???  # Give --init-from MODEL.

data:
  min_samples: 0
  max_samples: 560000  # Ours: 35 s.
  num_buckets: 2  # Ours. An update takes its clips from one, so a small corpus needs few.

ctc:
  freeze_fraction: 0.76923  # 10,000 updates

masking:
  mask_prob: 0.65
  mask_channel_prob: 0.25
  mask_channel_length: 64

model:
  feature_grad_mult: 0
  encoder_layerdrop: 0.1
  activation_dropout: 0.1
  dropout: 0
  attention_dropout: 0
  dropout_input: 0

optimizer:
  lr: 5e-5
  phase_ratio: [0.1, 0.4, 0.5]
  final_lr_scale: 0.05
  eps: 1e-8
  weight_decay: 0

train:
  max_updates: 13000
  batch_seconds: 1600
  device_batch_seconds: 50  # Ours: a quarter of fairseq's, so that up to 32 devices can share an update.
  validate_every: 1000  # Ours.

for_large:  # What fairseq's recipe for Large changes.
  optimizer: {lr: 1e-4}
