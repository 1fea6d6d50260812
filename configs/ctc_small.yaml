# Fine-tunes a run of small or data2vec_small (--init-from) in ten minutes on two CPU cores, or trains that model from
# scratch. Give it about half an hour of transcribed clips or more, as data.train=PATH.
objective: ctc

unless_init_from:  # As in small.yaml.
  data:
    normalize: true
  model:
    extractor_mode: default
    conv_feature_layers: "[(64,32,16), (96,5,5), (128,4,2), (128,2,2)]"
    conv_pos: 8
    conv_pos_groups: 8
    encoder_layers: 4
    encoder_embed_dim: 128
    encoder_ffn_embed_dim: 512
    encoder_attention_heads: 4

data:
  min_samples: 0
  max_samples: 320000
  num_buckets: 8
  speed_perturbation: 0.12

ctc:
  best_by: cer  # So small a model gets few whole words right.

masking:
  mask_prob: 0.0  # It would learn to write its letters in the masked frames, and nowhere else.

model:
  feature_grad_mult: 1.0
  encoder_layerdrop: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  dropout_input: 0.0

optimizer:
  lr: 1.5e-3
  warmup_updates: 50
  clip_norm: 100

train:
  max_updates: 2000
  batch_seconds: 18
  device_batch_seconds: null  # Each device takes an equal share, with no accumulation.
  log_every: 100
  validate_every: 250
