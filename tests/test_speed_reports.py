"""What a run tells of its own speed: its share of the chip's peak, and a profile."""

import gzip
import json

import pytest
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import DEVICES, assert_same_run, ctc_config, run_config, train_until
from w2v_xla import load_config, load_model, train
from w2v_xla.backends.cpu.backend import CpuBackend
from w2v_xla.chips import gpu_flops
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.base import objective_of
from w2v_xla.plan.dry_run import dry_run
from w2v_xla.report.page import render_report
from w2v_xla.training.costs import step_flops
from w2v_xla.training.run_folder import read_metrics

NO_LAYERDROP = "model.encoder_layerdrop=0"


@pytest.fixture
def known_peak(monkeypatch):
    monkeypatch.setattr(CpuBackend, "peak_flops", property(lambda _: 1e9, lambda *_: None), raising=False)


def flops_in(run_dir):
    return [line["peak_share"] * 1e9 * line["seconds"] for line in read_metrics(str(run_dir)) if "seconds" in line]


def test_the_share_is_the_plans_arithmetic_over_the_time_and_the_peak(known_peak, corpus, trained_run, tmp_path):
    config = run_config(corpus, tmp_path, "data.num_buckets=1")
    train(run_config(corpus, tmp_path, "data.num_buckets=1", "model.checkpoint_activations=true", NO_LAYERDROP))
    assert flops_in(tmp_path) == pytest.approx([2 * dry_run(config, 1, "fp32")["flops_per_update"]] * 3)
    assert "MFU" in (tmp_path / "train.log").read_text()
    assert ["MFU: the share of the chip" in render_report(str(run)) for run in (tmp_path, trained_run)] == [True, False]


def test_a_layer_that_is_skipped_is_no_work(known_peak, corpus, tmp_path):
    settings = ("data.num_buckets=1", "train.max_updates=2", "model.encoder_layerdrop=0.5")
    train(run_config(corpus, tmp_path, *settings, "model.encoder_layers=4"))
    of_half_the_layers = dry_run(run_config(corpus, tmp_path, *settings, "model.encoder_layers=2"), 1, "fp32")
    assert flops_in(tmp_path) == pytest.approx([2 * of_half_the_layers["flops_per_update"]])


def test_a_frozen_encoder_counts_for_its_forward_pass_alone(known_peak, transcribed, tmp_path):
    train(ctc_config(transcribed, tmp_path, "data.num_buckets=1", NO_LAYERDROP))
    frozen, unfrozen, _ = flops_in(tmp_path)
    config = load_model(tmp_path).config
    plan, objective = dry_run(config, 1, "fp32"), objective_of(config)
    (bucket,) = plan["buckets"]
    with FlopCounterMode(display=False) as forward:
        logits = objective.model(Kernels())(objective.collater().empty(bucket["rows"], bucket["samples"])).logits
    of_the_head = 2 * logits.numel() * config.model.encoder_embed_dim  # its weight's gradient
    # A line has two updates of two steps.
    assert frozen == pytest.approx(4 * (forward.get_total_flops() + of_the_head))
    assert unfrozen == pytest.approx(2 * plan["flops_per_update"])


def test_bases_arithmetic_is_what_its_shapes_give():
    convolutions = 2 * 512 * (10 * 49_999 + 512 * (3 * (24_999 + 12_499 + 6_249 + 3_124) + 2 * (1_562 + 781)))
    layers = 12 * 2 * 781 * 768 * (4 * 768 + 2 * 3072 + 2 * 781)
    positions = 2 * 781 * 768 * 48 * 128
    by_hand = 3 * (convolutions + layers + positions)
    assert step_flops(load_config("tpu_base"), 1, 250_000, False) == pytest.approx(by_hand, rel=0.02)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        *[
            ("NVIDIA H100 80GB HBM3", 989),
            ("NVIDIA H100 PCIe", 756),
            ("NVIDIA A100-SXM4-40GB", 312),
            ("NVIDIA L4", 121),
        ],
        *[("NVIDIA A10G", None), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None), ("NVIDIA RTX A4000", None)],
    ],
)
def test_a_gpu_is_known_by_its_name_or_not_at_all(name, teraflops):
    assert gpu_flops(name) == (teraflops and teraflops * 1e12)


@DEVICES
def test_a_profile_holds_three_updates(device, corpus, tmp_path):
    train(run_config(corpus, tmp_path, f"device={device}", "data.num_buckets=1", "train.profile_at=2"))
    (path,) = (tmp_path / "profiles/2").rglob("*trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
    step, count = {"cpu": ("aten::_fused_adam_", 3), "xla": ("PjRtComputationClient::ExecuteComputation", 3 * 3)}[
        device
    ]
    assert names.count(step) == count


def test_a_profile_reaches_a_bucket_though_the_run_stops_within_it(corpus, s3):
    from w2v_xla import storage

    train_until(2, run_config(corpus, "s3://speech/profiled", "train.profile_at=2"))
    assert storage.size("s3://speech/profiled/profiles/2/trace.json.gz")


def test_a_profile_that_fails_does_not_end_the_run(corpus, valid_corpus, trained_run, tmp_path, caplog):
    (tmp_path / "profiles").touch()
    train(run_config(corpus, tmp_path, f"data.valid={valid_corpus}", "optimizer.ema_decay=0.5", "train.profile_at=1"))
    assert "The profile failed" in caplog.text
    assert_same_run(tmp_path, trained_run)
