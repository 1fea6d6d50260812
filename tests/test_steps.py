"""Steps of several micro-batches, and compiling every graph at the start."""

import os
import re
import signal
import threading

import pytest

from tests.helpers import (
    assert_same_training,
    ctc_config,
    finish,
    needs_xla,
    run_config,
    saved_state,
    start_training,
    train_until,
    unseen_model,
)
from w2v_xla import W2vError, load_config, train
from w2v_xla.chips import CHIPS, GIB
from w2v_xla.training.loop import Trainer
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.step import Learner
from w2v_xla.training.step_sizes import batches_that_fit, even_share

# As a TPU's compiler words them.
NO_HBM = "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 21.90G of 15.48G hbm."


@pytest.fixture(scope="module")
def settings(valid_corpus):
    """Six micro-batches, with all that is taken over a micro-batch."""
    over_a_batch = ("model.cross_sample_negatives=2", "masking.require_same_masks=true")
    return (f"data.valid={valid_corpus}", "optimizer.ema_decay=0.5", "train.batch_seconds=3", *over_a_batch)


@pytest.fixture(scope="module")
def one_by_one(corpus, settings, tmp_path_factory):
    train(run_config(corpus, run_dir := tmp_path_factory.mktemp("one by one"), *settings))
    return run_dir


@pytest.fixture
def step_sizes(monkeypatch):
    """Those that are trained, by the bucket's length."""
    seen, one_update = {}, Trainer._train_one_update

    def noting(trainer, *arguments):
        def put_batch(*batches):
            batch = type(trainer.backend).put_batch(trainer.backend, *batches)
            seen.setdefault(batch.waveforms.shape[1], set()).add(batch.micro_batches)
            return batch

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer.backend, "put_batch", put_batch)
            one_update(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_train_one_update", noting)
    return seen


@pytest.mark.parametrize(("most", "size"), [(2, 2), (5, 3), (100, 6)])
def test_larger_steps_train_the_same(most, size, corpus, settings, one_by_one, step_sizes, tmp_path):
    train(run_config(corpus, tmp_path, *settings, f"train.batches_per_step={most}"))
    assert list(step_sizes.values()) == [{size}] * 2
    assert f"{size} micro-batches at once" in (tmp_path / "train.log").read_text()
    assert_same_training(tmp_path, one_by_one)


def test_a_resume_may_change_the_step(corpus, settings, one_by_one, tmp_path):
    train_until(3, run_config(corpus, tmp_path, *settings, "train.batches_per_step=3"))
    train(run_config(corpus, tmp_path, *settings))
    assert_same_training(tmp_path, one_by_one)


def test_fine_tuning_too(transcribed, tmp_path):
    for size in (1, 2):
        train(
            ctc_config(transcribed, tmp_path / str(size), "optimizer.ema_decay=0.5", f"train.batches_per_step={size}")
        )
    assert_same_training(tmp_path / "2", tmp_path / "1")


@pytest.mark.parametrize(
    ("preset", "shape", "needed", "size"), [("tpu_base", (5, 250_000), 3.4, 4), ("tpu_large", (3, 320_000), 8.0, 2)]
)
def test_the_estimate_is_on_the_safe_side_of_the_compilers(preset, shape, needed, size):
    """`needed` is in GiB, for one micro-batch, from docs/plan.md."""
    config = load_config(preset)
    assert batches_that_fit(config, *shape, int(needed * GIB / 0.85), 8, "bf16") == 0
    assert even_share(8, batches_that_fit(config, *shape, CHIPS["v5e"].hbm_bytes, 8, "bf16")) == size


@pytest.fixture
def compiler(monkeypatch, xla_counters):
    """It refuses what `refusal(batch)` gives words for, on a device with all the memory that it likes."""
    from w2v_xla.backends.xla import private
    from w2v_xla.backends.xla.backend import XlaBackend
    from w2v_xla.backends.xla.graph import Graph

    def install(refusal):
        trace_ahead, compile_pending, refused = Graph.trace_ahead, private.compile_pending, []

        def noting(graph, *arguments):
            outputs = trace_ahead(graph, *arguments)
            if getattr(getattr(graph.function, "func", None), "__func__", None) is Learner._accumulate:
                refused.append((outputs, refusal(arguments[0])))
            return outputs

        def refusing(outputs):
            for words in (words for traced, words in refused if traced is outputs and words):
                raise ValueError(words)
            return compile_pending(outputs)

        monkeypatch.setattr(Graph, "trace_ahead", noting)
        monkeypatch.setattr(private, "compile_pending", refusing)
        monkeypatch.setattr(XlaBackend, "hbm_bytes", GIB)

    return install


@pytest.mark.slow
@needs_xla
def test_a_step_that_does_not_fit_gives_way_to_a_smaller_one(
    compiler, corpus, settings, one_by_one, step_sizes, tmp_path
):
    compiler(lambda batch: NO_HBM * (batch.waveforms.shape[1] == 4000 and batch.micro_batches > 2))
    train(run_config(corpus, tmp_path, *settings, "device=xla"))
    assert step_sizes.pop(4000) == {2} and list(step_sizes.values()) == [{6}]
    said = re.findall(
        r"A step of (\d) x 2 x 4,000 samples does not fit .* Trying (\d)", (tmp_path / "train.log").read_text()
    )
    assert said == [("6", "3"), ("3", "2")]
    assert_same_training(tmp_path, one_by_one)


@needs_xla
@pytest.mark.parametrize(
    ("words", "said"), [(NO_HBM, "Out of memory. Set"), ("No such", "refuses the graph of training")]
)
def test_a_refusal_of_the_plainest_step_ends_the_run(words, said, compiler, corpus, tmp_path):
    compiler(lambda *_: words)
    with pytest.raises(W2vError, match=said):
        train(run_config(corpus, tmp_path, "device=xla"))


@pytest.mark.slow
@needs_xla
def test_all_graphs_compile_side_by_side_before_the_first_update(transcribed, tmp_path, xla_counters, monkeypatch):
    from w2v_xla.backends.xla import ahead, private

    compile_pending, two_at_once, at_first_update, inside = private.compile_pending, threading.Event(), [], []
    one_update = Trainer._train_one_update

    def meeting(outputs):
        graph_hash = compile_pending(outputs)
        if threading.current_thread() is not threading.main_thread():
            inside.append(None)
            if len(inside) == 2:
                two_at_once.set()
            assert two_at_once.wait(120)
        return graph_hash

    monkeypatch.setattr(private, "compile_pending", meeting)
    monkeypatch.setattr(ahead, "own_cores", lambda: 2)
    monkeypatch.setattr(ahead, "_BYTES_TO_COMPILE", {False: 1})
    monkeypatch.setattr(
        Trainer, "_train_one_update", lambda *x: [at_first_update.append(xla_counters()), one_update(*x)]
    )
    # The frozen optimizer's graph has nothing but the head, so that needs a new width too.
    train(ctc_config(transcribed, tmp_path, "device=xla", unseen_model(), "model.encoder_embed_dim=18"))
    # Two buckets while frozen and one later, an optimizer for each phase, and two buckets of validation.
    assert at_first_update[0] == xla_counters() == (7, 0)
    assert "7 of 7 after" in (tmp_path / "train.log").read_text() and read_metrics(str(tmp_path))[0]["compile_seconds"]


@needs_xla
def test_a_resume_compiles_only_what_is_still_to_come_and_can_be_stopped(transcribed, tmp_path, xla_counters, caplog):
    train_until(2, config := ctc_config(transcribed, tmp_path, "data.num_buckets=1"))
    config.device = "xla"
    caplog.handler.addFilter(
        lambda record: " 1 of " not in record.getMessage() or signal.raise_signal(signal.SIGTERM) or True
    )
    result = train(config)
    caplog.handler.filters.clear()
    assert (result.update, result.finished) == (2, False) and "Compiling 3 graph(s)" in caplog.text


@needs_xla
@pytest.mark.release
def test_on_several_xla_devices(corpus, settings, one_by_one, tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path}/hlo --xla_dump_hlo_as_text"
    environment = {"CPU_NUM_DEVICES": "2", "XLA_FLAGS": flags}
    finish(
        start_training(corpus, tmp_path, *settings, "device=xla", "train.batches_per_step=3", environment=environment)
    )
    assert_same_training(tmp_path, one_by_one)
    # Each of the graphs that were compiled in threads writes over its own state, and validation over none.
    graphs = [path.read_text() for path in sorted(tmp_path.glob("hlo/*after_optimizations.txt"))][-5:]
    reused = sorted(graph.partition("\n")[0].count("-alias") for graph in graphs)
    weights = len(saved_state(tmp_path).model)
    assert reused == [0, 0, weights + 1, weights + 1, 5 * weights + 2]
