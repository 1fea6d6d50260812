# What w2v-check trains: every part of the model, small enough to compile quickly anywhere.
run_dir: runs
data: {min_samples: 24000, max_samples: 96000, num_buckets: 2, num_workers: 1}
model:
  conv_feature_layers: "[(32,20,10), (32,16,8), (64,8,8)]"
  conv_pos: 16
  conv_pos_groups: 2
  encoder_layers: 1
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 2
  encoder_layerdrop: 0.0
  final_dim: 64
  latent_vars: 32
  num_negatives: 20
masking: {mask_length: 5}
optimizer: {lr: 1e-4, warmup_updates: 0}
train: {device_batch_seconds: 12}
ctc: {freeze_updates: 0}
