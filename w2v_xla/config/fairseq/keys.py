"""Sorts the keys of fairseq 0.12.2's pretraining schema by how they are read. A slow test compares the two."""

import dataclasses
from typing import Any, NamedTuple

from w2v_xla.config.data import MaskingConfig
from w2v_xla.config.model import ModelConfig

_MASKING = [field.name for field in dataclasses.fields(MaskingConfig)]

RENAMED = {
    **{
        f"model.{f.name}": f"model.{f.name}"
        for f in dataclasses.fields(ModelConfig)
        if f.name not in ("project_equal_widths", "front_end", "stack", "licence", "transformers_attributes")
    },
    **{f"model.{name}": f"masking.{name}" for name in _MASKING},
    "task.sample_rate": "data.sample_rate",
    "task.normalize": "data.normalize",
    "task.min_sample_size": "data.min_samples",
    "task.max_sample_size": "data.max_samples",
    "dataset.num_workers": "data.num_workers",
    "dataset.validate_interval_updates": "train.validate_every",
    "common.seed": "train.seed",
    "common.log_interval": "train.log_every",
    "checkpoint.save_dir": "run_dir",
    "checkpoint.finetune_from_model": "init_from",
    "checkpoint.save_interval_updates": "checkpoint.every_updates",
    "optimization.max_update": "train.max_updates",
    "optimization.clip_norm": "optimizer.clip_norm",
    "optimizer.adam_betas": "optimizer.betas",
    "optimizer.adam_eps": "optimizer.eps",
    "optimizer.weight_decay": "optimizer.weight_decay",
    "lr_scheduler.warmup_updates": "optimizer.warmup_updates",
    "lr_scheduler.total_num_update": "optimizer.decay_updates",
    "lr_scheduler.end_learning_rate": "optimizer.end_lr",
    "lr_scheduler.power": "optimizer.power",
}
RESETS = tuple(f"checkpoint.reset_{part}" for part in ("optimizer", "lr_scheduler", "meters", "dataloader"))
# Each of these goes into computing the setting beside it.
DERIVED = {
    **dict.fromkeys(("task.data", "dataset.train_subset"), "data.train"),
    **dict.fromkeys(("dataset.valid_subset", "dataset.disable_validation"), "data.valid"),
    **dict.fromkeys(("distributed_training.distributed_world_size", "optimization.update_freq"), "train.batch_seconds"),
    **dict.fromkeys(("checkpoint.restore_file", "checkpoint.continue_once", *RESETS), "init_from"),
    **dict.fromkeys(("ema.store_ema", "ema.ema_decay"), "optimizer.ema_decay"),
    "checkpoint.checkpoint_suffix": "init_from",
    "task.enable_padding": "data.fit",
    "task.num_batch_buckets": "data.num_buckets",
    "dataset.max_tokens": "train.device_batch_seconds",
    "common.tpu": "device",
    "common.cpu": "device",
    "optimization.lr": "optimizer.lr",
    "lr_scheduler.lr": "optimizer.lr",
    "criterion.loss_weights": "loss.diversity_weight and loss.feature_penalty_weight",
    "checkpoint.keep_interval_updates": "checkpoint.keep_last",
    "checkpoint.keep_interval_updates_pattern": "checkpoint.keep_every_updates",
}
# With precompute_mask_indices these set the time masks. The channel masks drawn there never reach fairseq's model.
PRECOMPUTED = {f"task.inferred_w2v_config.{name}": f"masking.{name}" for name in _MASKING if "channel" not in name}
# Only one value of each of these keys is implemented.
ARCHITECTURE_LIMITS = {
    "model._name": "wav2vec2",
    "model.layer_type": "transformer",
    "model.activation_fn": "gelu",
    "model.pos_conv_depth": 1,
    "model.quantizer_depth": 1,
    "model.same_quantizer": False,
}
TRAINING_LIMITS = {
    "task._name": "audio_pretraining",
    "task.binarized_dataset": False,
    "criterion._name": "wav2vec",
    "criterion.infonce": True,
    "optimizer._name": "adam",
    "lr_scheduler._name": "polynomial_decay",
    "lr_scheduler.force_anneal": None,
    "optimization.max_epoch": 0,
    "optimization.sentence_avg": False,
    "optimization.use_bmuf": False,
    "model.mask_dropout": 0,
    "model.mask_channel_before": False,
    "model.crop_seq_to_multiple": 1,
}
_TO_THE_END = "the run goes on to its last update"
_WHOLE_VALIDATION = "every validation scores all the clips, in micro-batches of the training size"
_AVERAGE = "the average begins with the first weights, and follows every update"
_BEST = "the best checkpoint is the one with the lowest validation loss or error rate"
# These matter in fairseq and are not followed. Each has the value at which it does nothing, and what happens here.
ANNOUNCED: dict[str, tuple[Any, str]] = {
    "dataset.batch_size": (None, "dataset.max_tokens alone sets the size of a batch, so batches may be larger"),
    "dataset.required_batch_size_multiple": (1, "a micro-batch holds as many rows as fit, with no rounding down"),
    "dataset.curriculum": (0, "clips are shuffled from the start"),
    "dataset.grouped_shuffling": (False, "each update takes its clips from one bucket"),
    "dataset.combine_valid_subsets": (False, "name each validation subset in dataset.valid_subset"),
    "dataset.max_valid_steps": (None, _WHOLE_VALIDATION),
    "dataset.validate_after_updates": (0, "validation begins with the first interval"),
    "optimization.stop_time_hours": (0, _TO_THE_END),
    "optimization.stop_min_lr": (-1, _TO_THE_END),
    "checkpoint.patience": (-1, _TO_THE_END),
    "checkpoint.no_save": (False, "checkpoints are saved"),
    "checkpoint.best_checkpoint_metric": ("loss", _BEST),
    "checkpoint.maximize_best_checkpoint_metric": (False, _BEST),
    "checkpoint.keep_best_checkpoints": (-1, "one best checkpoint is kept"),
    "common.wandb_project": (None, "metrics go to Weights & Biases only under train.wandb_project"),
    "common.user_dir": (None, "no code is loaded from it, so whatever it changes in fairseq is not changed here"),
    "common.quantization_config_path": (None, "weights are not quantized"),
    "common.model_parallel_size": (1, "every device of distributed_world_size counts as one with a batch of its own"),
    "distributed_training.pipeline_model_parallel": (False, "every device counts as one with a batch of its own"),
    "distributed_training.slowmo_momentum": (None, "gradients are summed over all devices at every update"),
    "task.labels": (None, "pretraining reads no labels"),
    "ema.ema_start_update": (0, _AVERAGE),
    "ema.ema_seed_model": (None, _AVERAGE),
    "ema.ema_update_freq": (1, _AVERAGE),
}
# A new run goes on despite these, in either task, as it loses nothing by them. Any other announced key stops it.
WARN_ONLY = (
    *("dataset.required_batch_size_multiple", "dataset.grouped_shuffling", "dataset.max_valid_steps"),
    *("dataset.validate_after_updates", "checkpoint.no_save", "common.wandb_project", "task.labels"),
    *("optimization.sentence_avg", "criterion.zero_infinity"),
)
# These are fairseq's defaults where they differ from ours.
FAIRSEQ_DEFAULTS: dict[str, Any] = {
    "model.quantize_targets": False,
    "model.final_dim": 0,
    "model.encoder_layerdrop": 0.0,
    "model.dropout_input": 0.0,
    "model.dropout_features": 0.0,
    "model.feature_grad_mult": 1.0,
    "data.min_samples": 0,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.0,
    "optimizer.warmup_updates": 0,
}
# The other keys of these sections concern fairseq's own machinery, as do the keys after them.
IGNORED_SECTIONS = (
    *("common", "common_eval", "checkpoint", "dataset", "distributed_training", "hydra", "bmuf", "ema", "defaults"),
    *("generation", "eval_lm", "interactive", "scoring", "bpe", "tokenizer", "job_logging_cfg", "_name"),
)
IGNORED = (
    *("criterion.log_keys", "task.precompute_mask_indices", "task.inferred_w2v_config", "task.tpu"),
    *("task.text_compression_level", "optimizer.use_old_adam", "optimizer.tpu", "optimizer.fp16_adam_stats"),
    *("optimization._name", "optimization.skip_remainder_batch"),
    *("model.required_seq_len_multiple", "model.quantizer_factor", "model.max_positions"),
    *("model.attn_type", "model.pos_enc_type", "model.depthwise_conv_kernel_size", "model.fp16"),
)
# These keys of fairseq's are spelt nearly like one that is read. Any other such key is taken for a typo.
LOOK_ALIKES = (
    *("dataset.max_tokens_valid", "dataset.batch_size_valid", "dataset.validate_interval"),
    *("dataset.required_seq_len_multiple", "checkpoint.save_interval", "checkpoint.model_parallel_size"),
)
PATH_KEYS = (
    *("task.data", "dataset.train_subset", "dataset.valid_subset", "hydra.run.dir", "checkpoint.save_dir"),
    *("checkpoint.finetune_from_model", "checkpoint.restore_file", "checkpoint.continue_once", "model.w2v_path"),
)


class Dialect(NamedTuple):
    """Holds the tables that say how the keys of one fairseq task are read."""

    renamed: dict[str, str]
    derived: dict[str, str]
    limits: dict[str, Any]
    announced: dict[str, tuple[Any, str]]
    ignored: tuple[str, ...]  # prefixes
    defaults: dict[str, Any]  # by our keys
    implied: dict[str, Any]  # by fairseq's: defaults that are to be refused or announced as if they were stated


PRETRAINING = Dialect(
    RENAMED,
    DERIVED,
    ARCHITECTURE_LIMITS | TRAINING_LIMITS,
    ANNOUNCED,
    IGNORED,
    FAIRSEQ_DEFAULTS,
    {"criterion.infonce": False},
)
