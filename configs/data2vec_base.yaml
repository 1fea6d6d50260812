# data2vec 2.0 on wav2vec 2.0's Base encoder, with fairseq's LibriSpeech recipe (v2/base_audio_only_task).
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
  mask_prob: 0.5
  mask_length: 5

model:
  extractor_mode: layer_norm
  feature_grad_mult: 1.0
  encoder_layerdrop: 0.05
  dropout: 0.1
  attention_dropout: 0.1
  dropout_input: 0.0

data2vec:
  masks: 8
  target_layers: 8
  teacher_decay: [0.999, 0.99999]
  teacher_decay_updates: 75000

optimizer:
  lr: 7.5e-4
  warmup_updates: 8000

train:
  max_updates: 400000
  batch_seconds: 480  # The recipe's 8 GPUs with a million samples each, in whole crops.
  device_batch_seconds: 20  # With its 8 masks, the student sees 80 s.
