# @package _group_
# A recipe in fairseq's format that both tools can train on two cores: 0.4 million parameters, 32 s of audio an update.
model:
  _name: wav2vec2
  conv_feature_layers: "[(64,10,5)] + [(64,3,2)] * 4 + [(64,2,2)] * 2"
  extractor_mode: layer_norm
  conv_pos: 32
  conv_pos_groups: 8
  encoder_layers: 2
  encoder_attention_heads: 4
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 256
  layer_norm_first: true
  attention_dropout: 0.0
  dropout: 0.0
  quantize_targets: true
  latent_vars: 32
  latent_temp: [2.0, 0.5, 0.998]
  final_dim: 64
  num_negatives: 20

criterion:
  _name: wav2vec
  infonce: true
  loss_weights: [0.1, 0]
  log_keys: [prob_perplexity, code_perplexity, temp]

task:
  _name: audio_pretraining
  data: ???
  normalize: true
  min_sample_size: 32000
  max_sample_size: 64000

dataset:
  max_tokens: 512000
  required_batch_size_multiple: 1
  num_workers: 0
  validate_interval_updates: 200
  validate_interval: 100000

optimization:
  max_update: 1000
  lr: [0.001]

optimizer:
  _name: adam
  adam_betas: (0.9,0.98)
  adam_eps: 1.0e-6
  weight_decay: 0.01

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 80

common:
  log_interval: 50
  log_format: json

checkpoint:  # Only the last update is saved.
  no_epoch_checkpoints: true
  save_interval: 1000000

distributed_training:
  distributed_world_size: 1
