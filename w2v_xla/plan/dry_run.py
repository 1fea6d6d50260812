"""Buckets, arithmetic and memory, without a device or weights."""

from typing import Any

from w2v_xla.checkpoint.models import meta_model
from w2v_xla.config import Config, with_settings
from w2v_xla.data.buckets import make_buckets, padding_fraction
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.data.table import TableBuilder
from w2v_xla.objectives.base import objective_of
from w2v_xla.training.costs import gathered_bytes, state_bytes, step_costs
from w2v_xla.training.start import with_data
from w2v_xla.training.summary import describe_buckets, describe_corpora, describe_data
from w2v_xla.training.validation import Validation

_BUCKET_COUNTS = (1, 2, 4, 8, 16, 32)


def dry_run(config: Config, devices: int, precision: str) -> dict[str, Any]:
    """`config` must have its micro-batch settled. Without data, it plans one bucket of the longest clips."""
    steps = Layout(devices).accumulation_steps(config.train)
    if config.data.train:
        config, mixture, valid = with_data(config, None, None)
    else:
        config, mixture, valid = with_settings(config, {"data.weights": None}), _one_longest_clip(config), None
    buckets = make_buckets(mixture, config, config.data.num_buckets)
    schedule = TrainingSchedule(buckets, config.train.seed, steps * devices)
    validation_graphs = len(Validation(valid, config, len(buckets)).buckets) if valid else 0
    described = describe_buckets(schedule, config)
    for bucket in described:
        bucket["flops"], bucket["activation_bytes"] = step_costs(config, bucket["rows"], bucket["samples"], precision)
    parameters = sum(weight.numel() for weight in meta_model(config).parameters())
    phases = len({objective_of(config).is_frozen(done) for done in (0, config.train.max_updates - 1)})
    return {
        "parameters": parameters,
        "devices": devices,
        "precision": precision,
        "accumulation_steps": steps,
        "data": describe_data(mixture, schedule, config) if config.data.train else None,
        "corpora": describe_corpora(mixture, schedule, config) if config.data.train else [],
        "buckets": described,
        "other_bucket_counts": [_with_bucket_count(n, mixture, config) for n in _BUCKET_COUNTS if config.data.train],
        "graphs": {"training": phases * len(buckets), "optimizer": phases, "validation": validation_graphs},
        "flops_per_update": steps * devices * sum(b["flops"] * share for b, share in zip(described, schedule.shares)),
        "memory_bytes": {
            **state_bytes(config, devices),
            "gathered": gathered_bytes(config, devices, precision),
            "activations": max(bucket["activation_bytes"] for bucket in described),
        },
    }


def _one_longest_clip(config: Config) -> Mixture:
    builder = TableBuilder("no data", "/")
    builder.add("longest", config.data.max_samples)
    return Mixture([builder.build()])


def _with_bucket_count(count: int, mixture: Mixture, config: Config) -> dict[str, Any]:
    buckets = make_buckets(mixture, config, count)
    return {
        "num_buckets": count,
        "padding_fraction": padding_fraction(buckets),
        "hours_per_pass": sum(bucket.audio_samples for bucket in buckets) / config.data.sample_rate / 3600,
    }
