# wav2vec 2.0 Base, 95,044,608 parameters, with the paper's LibriSpeech recipe.
# Give it data: data.train=PATH here or on the command line, or W2V_DATA. On GPUs add --device cuda.
# The architecture is the schema's default. It is left unstated so that --init-from can bring its own.
device: tpu

data:
  min_samples: 32000
  max_samples: 250000
  num_buckets: 8

masking:
  mask_prob: 0.65  # The paper's 0.065 span starts per frame, times the span of 10.
  mask_length: 10

model:
  feature_grad_mult: 0.1
  encoder_layerdrop: 0.05
  dropout: 0.1
  attention_dropout: 0.1
  dropout_input: 0.1
  dropout_features: 0.1
  latent_temp: [2.0, 0.5, 0.999995]
  num_negatives: 100

loss:
  diversity_weight: 0.1
  feature_penalty_weight: 10

optimizer:
  lr: 5e-4
  warmup_updates: 32000

train:
  max_updates: 400000
  batch_seconds: 5600  # 1.6 hours: the paper's 64 GPUs with 1.4 million samples each.
  device_batch_seconds: 87.5
