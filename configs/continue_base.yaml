# Goes on pretraining a model of Base's kind (group norm, post-norm), such as facebook/wav2vec2-base, on your audio.
# The architecture comes from that model. On GPUs add --device cuda. The sources:
#   Sami   Getman et al., github.com/aalto-speech/northern-sami-asr, wav2vec2_base_multinode_512gpus_cont_pt.yaml
#   paper  Baevski et al., wav2vec 2.0, as in tpu_base.yaml
device: tpu
init_from: ???  # Give --init-from MODEL.

data:
  min_samples: 32000  # Sami
  max_samples: 250000  # paper. Sami's 60 s need far more memory.

model:
  feature_grad_mult: 0.1  # Sami
  encoder_layerdrop: 0.05  # Sami
  dropout: 0.1  # Sami, by fairseq's default
  attention_dropout: 0.1  # Sami, by fairseq's default
  dropout_input: 0.1  # Sami
  dropout_features: 0.1  # Sami
  latent_temp: [2.0, 0.5, 0.999995]  # Sami, by fairseq's default: the temperature starts afresh.

loss:
  diversity_weight: 0.1  # Sami
  feature_penalty_weight: 10  # Sami

optimizer:
  lr: 1e-4  # Sami
  warmup_updates: 1000  # Sami

train:
  max_updates: 12500  # Sami
  batch_seconds: 5600  # paper. Sami's 512 GPUs take up to 32 hours an update, more than many corpora have.
  device_batch_seconds: 87.5  # paper
  validate_every: 500  # Ours, for a short run.
