# Goes on pretraining any model on your audio, with data2vec 2.0. It needs no quantizer, so a fine-tuned model will do.
# The architecture comes from that model. On GPUs add --device cuda. No recipe for this is published. The sources:
#   paper  Baevski et al., data2vec 2.0, as in data2vec_base.yaml
#   Sami   Getman et al., as in continue_base.yaml
device: tpu
objective: data2vec
init_from: ???  # Give --init-from MODEL.

data:
  min_samples: 32000  # paper
  max_samples: 320000  # paper

masking:
  mask_prob: 0.5  # paper
  mask_length: 5  # paper

model:
  feature_grad_mult: 0.0  # Ours: the teacher shares the feature encoder, which thus cannot make the targets easier.
  encoder_layerdrop: 0.05  # paper
  dropout: 0.1  # paper
  attention_dropout: 0.1  # paper
  dropout_input: 0.0  # paper

data2vec:
  masks: 8  # paper
  teacher_decay: [0.9999, 0.99999]  # Ours: this teacher is good from the start.

optimizer:
  lr: 1e-4  # Sami
  warmup_updates: 1000  # Sami

train:
  max_updates: 12500  # Sami
  batch_seconds: 480  # paper
  device_batch_seconds: 20
  validate_every: 500
