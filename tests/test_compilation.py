"""Graph counts on real torch_xla, and under torch.compile."""

import functools
import logging

import pytest
import torch

from tests.helpers import collate, make_learner, micro, needs_xla, run_config, snapshot, train_arguments, unseen_model
from w2v_xla import train
from w2v_xla.backends import open_backend
from w2v_xla.backends.cuda.kernels import FlashKernels
from w2v_xla.cli import train as train_command
from w2v_xla.errors import RunFailed
from w2v_xla.objectives.pretraining import model as pretraining_head
from w2v_xla.plan.dry_run import dry_run
from w2v_xla.training import loop
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.step import Learner


@needs_xla
def test_one_graph_per_bucket_no_fallback_and_no_read_between_logs(
    corpus, valid_corpus, tmp_path, xla_counters, monkeypatch
):
    from w2v_xla.backends.xla.graph import device_reads

    reads, shapes = {}, set()
    train_one_update, put_batch = loop.Trainer._train_one_update, open_backend("xla", micro().train).put_batch

    def counting_reads(self, loaded, update):
        self.backend.put_batch = lambda batch: [shapes.add(tuple(batch.waveforms.shape)), put_batch(batch)][1]
        train_one_update(self, loaded, update)
        del self.backend.put_batch
        reads[update] = device_reads()

    monkeypatch.setattr(loop.Trainer, "_train_one_update", counting_reads)
    settings = ("device=xla", "data.num_buckets=3", "train.max_updates=30", "train.log_every=10", "data.num_workers=1")
    settings += (f"data.valid={valid_corpus}", "optimizer.ema_decay=0.9", unseen_model())
    config = run_config(corpus, tmp_path, *settings)
    train(config)

    assert read_metrics(str(tmp_path))[0]["compilations"] == 3 + 1 + 3 and xla_counters() == (3 + 1 + 3, 0)
    assert [update for update in range(1, 30) if reads[update + 1] != reads[update]] == [10, 20] and reads[1] == 0
    plan = dry_run(config, 1, "fp32")
    assert {(bucket["rows"], bucket["samples"]) for bucket in plan["buckets"]} == shapes
    assert sum(plan["graphs"].values()) == xla_counters().compilations


@needs_xla
@pytest.mark.slow
@pytest.mark.parametrize(("updates", "replays"), [(1000, True), (25, False)])
def test_schedules_that_pass_through_0_and_1_need_no_new_graph(updates, replays, xla_counters):
    temperature = f"model.latent_temp=[2, 1, {0.5 ** (2 / updates)}]"
    settings = (f"train.max_updates={updates - 1}", "optimizer.lr=1e-4", f"train.compile={replays}")
    config = micro(temperature, *settings, unseen_model())
    learner, batches = make_learner(config, "xla"), [collate(config, [2000], seed=seed) for seed in range(12)]
    assert len({batch.kept_layers.item() for batch in batches}) == 2
    for update in range(updates):
        schedule = learner.schedule(update)
        learner.accumulate(learner.backend.put_batch(batches[update % 12]), schedule)
        learner.update(schedule)
    assert snapshot(learner).optimizer["steps"] == updates
    assert xla_counters() == (2, 0)
    assert [trace.confirmed for trace in getattr(learner.accumulate, "traces", {}).values()] == [True] * replays


@needs_xla
@pytest.mark.parametrize(
    "option",
    [
        "model.cross_sample_negatives=3",
        "model.codebook_negatives=3",
        "model.negatives_from_everywhere=true",
        "model.quantize_targets=false",
        "model.quantize_input=true",
        "model.target_glu=true",
    ],
)
@pytest.mark.slow
def test_each_option_is_one_graph(option, xla_counters):
    masks = ("masking.mask_channel_prob=0.2", "masking.mask_selection=poisson")
    config = micro(option, "train.compile=false", *masks, unseen_model())
    learner = make_learner(config, "xla")
    for seed in range(3):
        batch = collate(config, [1000 + 300 * seed, 2000], seed=seed)
        learner.accumulate(learner.backend.put_batch(batch), learner.schedule(seed))
    assert learner.backend.fetch([learner.totals])[0].isfinite().all()
    assert xla_counters() == (1, 0)


@needs_xla
@pytest.mark.slow
def test_a_planted_dynamic_shape_is_caught(corpus, tmp_path, xla_counters, monkeypatch, caplog):
    penalty = pretraining_head.feature_penalty

    def with_boolean_indexing(features, valid, micro_batches):
        return penalty(features, valid, micro_batches) + features[valid].mean()

    monkeypatch.setattr(pretraining_head, "feature_penalty", with_boolean_indexing)
    settings = ("device=xla", "data.num_buckets=1", "train.max_updates=1", "train.batch_seconds=0.5")
    with pytest.raises(RunFailed, match=r"Update 1: the training step for shape \[2, 4000\] compiled"):
        train(run_config(corpus, tmp_path / "error", *settings, unseen_model()))
    with caplog.at_level(logging.WARNING):
        config = run_config(corpus, tmp_path / "warn", *settings, "data.max_samples=3900", "train.on_recompile=warn")
        assert train(config).finished
    assert "no new bucket explains" in caplog.text


@needs_xla
def test_a_python_number_that_changes_is_never_replayed():
    backend = open_backend("xla", micro().train)
    total, amounts = backend.put(torch.zeros(1)), iter(range(2, 8))
    add = backend.compiler.graph(lambda x: [total.add_(x * next(amounts)), None][1], writes=[total])
    for _ in range(6):
        add(backend.put(torch.ones(1)))
    assert backend.fetch([total])[0] == sum(range(2, 8))


@needs_xla
def test_state_that_a_graph_leaves_as_it_was_keeps_its_place():
    backend = open_backend("xla", micro().train)
    resting, total = backend.put(torch.full((1,), 7.0)), backend.put(torch.zeros(1))
    add = backend.compiler.graph(lambda x: (x, total.add_(x) * 2), writes=[resting, total])
    for _ in range(4):
        results = add(backend.put(torch.ones(1)))
    assert torch.cat(backend.fetch([resting, total, *results])).tolist() == [7, 4, 1, 8]


@pytest.mark.slow
@needs_xla
def test_xla_metrics_debug_prints_the_report(corpus, tmp_path, capsys):
    settings = ("data.num_buckets=1", "train.max_updates=1", "--device=xla", "--xla-metrics-debug")
    assert train_command.main(train_arguments(corpus, tmp_path, *settings)) == 0
    assert "Metric: ExecuteTime" in capsys.readouterr().err


@pytest.mark.slow
def test_the_cuda_step_compiles_one_layer_for_all_layers_and_buckets(corpus, tmp_path, monkeypatch, flash_on_the_cpu):
    """With CUDA's kernels and autocast, on the CPU. fullgraph=True raises on a graph break."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr("w2v_xla.backends.cpu.backend.CpuKernels", FlashKernels)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    settings = ("train.compile=true", "train.precision=bf16", "train.max_updates=12", "model.encoder_layers=3")
    settings += ("model.attention_dropout=0",)
    train(run_config(corpus, tmp_path, *settings, "train.batch_seconds=2", "train.batches_per_step=4"))
    assert flash_on_the_cpu and "Going on without" not in (tmp_path / "train.log").read_text()
    assert read_metrics(str(tmp_path))[-1]["compilations"] == 1
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.release
def test_inductor_agrees_with_eager(flash_on_the_cpu):
    from tests.helpers import assert_tensors_agree, totals_and_gradients
    from w2v_xla.checkpoint.contents import State
    from w2v_xla.checkpoint.models import initial_weights

    results = []
    for compiles in (True, False):
        config = micro(f"train.compile={compiles}", "model.attention_dropout=0", "model.encoder_layerdrop=0")
        backend = open_backend("cpu", config.train)
        backend.kernels = FlashKernels()
        backend.compiler.reset_counters()
        learner = Learner(config, backend, State(initial_weights(config)))
        for lengths in ([4000, 1500], [2000, 900, 0]):
            found = totals_and_gradients(learner, collate(config, lengths))
        results.append(found)
        assert backend.compiler.counters().compilations == compiles
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-4, atol=0)
    assert_tensors_agree(results[0][1], results[1][1], 1e-4)
