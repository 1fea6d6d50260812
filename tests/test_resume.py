"""Runs that are stopped, killed, damaged or changed."""

import errno
import json
import os
import random
import shutil
import signal
import threading
import time

import pytest

from tests.helpers import (
    DEVICES,
    ROOT,
    assert_same_run,
    assert_tensors_agree,
    contents,
    final_state,
    finish,
    run_config,
    start_training,
    train_until,
    wait_until,
    write_corpus,
)
from w2v_xla import W2vError, load_model, train
from w2v_xla.checkpoint.draft import Draft
from w2v_xla.checkpoint.format import read_checkpoint
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.config.training import CheckpointConfig
from w2v_xla.errors import RunFailed
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.saving import SaveTimer
from w2v_xla.training.validation import Validation

ENDLESS = ("train.max_updates=1000000", "optimizer.decay_updates=1000000", "data.num_workers=1", "train.log_every=20")


@DEVICES
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(device, corpus, valid_corpus, tmp_path):
    settings = (f"device={device}", f"data.valid={valid_corpus}", "optimizer.ema_decay=0.9", "data.num_buckets=1")
    settings += ("train.max_updates=11", "train.log_every=3", "train.validate_every=4")
    train(run_config(corpus, tmp_path / "unbroken", *settings))
    config = run_config(corpus, tmp_path / "broken", *settings)
    train_until(4, config)
    train_until(5, config)
    assert train(config).finished
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    logged = [(line["update"], line["split"][0]) for line in read_metrics(str(tmp_path / "broken"))]
    assert logged == [(3, "t"), (4, "v"), (6, "t"), (8, "v"), (9, "t"), (11, "t"), (11, "v")]


def test_metrics_have_the_promised_keys_and_cover_their_whole_interval(corpus, tmp_path):
    for every in (1, 6):
        train(run_config(corpus, tmp_path / str(every), f"train.log_every={every}"))
    each, (whole,) = read_metrics(str(tmp_path / "1")), read_metrics(str(tmp_path / "6"))
    assert whole["masked_frames"] == sum(line["masked_frames"] for line in each)
    for key in ("loss", "contrastive_loss", "accuracy", "code_perplexity", "prob_perplexity"):
        total = sum(line[key] * line["masked_frames"] for line in each)
        assert whole[key] == pytest.approx(total / whole["masked_frames"])
    assert whole.keys() >= {"grad_norm", "lr", "temperature", "audio_seconds_per_second", "padding_fraction"}
    assert whole.keys() >= {"skipped_updates", "compilations", "fallbacks", "data_wait_seconds"}
    assert "parameters" in (tmp_path / "6/train.log").read_text()


@pytest.mark.slow
def test_sigkill_at_random_moments_and_during_saves(corpus, tmp_path):
    run_dir, rng = tmp_path / "killed", random.Random(0)
    settings, cut_short = (*ENDLESS, "checkpoint.every_updates=1", "train.log_every=2"), 0
    for kill in range(4):
        done = max(saved_updates(str(run_dir)), default=0)
        process = start_training(corpus, run_dir, *settings)
        wait_until(lambda done=done: max(saved_updates(str(run_dir)), default=0) > done, process)
        time.sleep(rng.uniform(0, 0.2))
        while kill % 2:  # Freezes it at many moments, until one is in mid-save.
            os.killpg(process.pid, signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if list(run_dir.glob("checkpoints/*.partial")):
                break
            os.killpg(process.pid, signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.005))
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, -signal.SIGKILL)
        cut_short += bool(list(run_dir.glob("checkpoints/*.partial")))
    assert cut_short >= 2
    end = f"train.max_updates={max(saved_updates(str(run_dir))) + 5}"
    for folder in (run_dir, tmp_path / "unbroken"):
        train(run_config(corpus, folder, *settings, end))
    assert_same_run(run_dir, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_signal_saves_and_exits_as_interrupted(corpus, tmp_path, send, number):
    process = start_training(corpus, tmp_path, *ENDLESS)
    wait_until(lambda: read_metrics(str(tmp_path)), process)
    before = (tmp_path / "run.json").read_bytes()
    with pytest.raises(W2vError, match=f"Another run .process {process.pid} "):
        train(run_config(corpus, tmp_path, "train.seed=5"))
    send(process.pid, number)
    output = finish(process, 75)
    (update,) = saved_updates(str(tmp_path))
    assert f"saved at update {update:,}" in output and "Traceback" not in output
    assert (tmp_path / "run.json").read_bytes() == before


@pytest.mark.parametrize("damage", ["cut", "flip", "remove", "index"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(corpus, tmp_path, damage, caplog):
    train(run_config(corpus, tmp_path / "unbroken"))
    config = run_config(corpus, tmp_path / "run", "checkpoint.every_updates=2")
    train_until(5, config)
    newest = tmp_path / "run/checkpoints/000000005"
    content = (newest / "optimizer.safetensors").read_bytes()
    if damage == "remove":
        (newest / "model.safetensors").unlink()
    elif damage == "index":
        (newest / "checkpoint.json").write_text('{"format": 1, "fi')
    else:
        (newest / "optimizer.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1] * (damage == "flip")))
    train(config)
    assert f"{newest} is damaged" in caplog.text and "Resuming after update 4" in caplog.text
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("step", ["write", "send"])
def test_a_full_disk_is_a_clear_error_that_leaves_older_checkpoints_whole(step, corpus, tmp_path, monkeypatch):
    config = run_config(corpus, tmp_path, "checkpoint.every_updates=2", "checkpoint.keep_last=1")
    do_step, threads = getattr(Draft, step), set()

    def filling_up(draft, *arguments):
        threads.add(threading.current_thread())
        result = do_step(draft, *arguments)
        if "000000004" in draft.path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return result

    monkeypatch.setattr(Draft, step, filling_up)
    with pytest.raises(RunFailed, match=r"No space left on device.*Free some space"):
        train(config)
    assert os.listdir(tmp_path / "checkpoints") == ["000000002"]
    assert (threading.main_thread() in threads) == (step == "write")  # Training does not wait for the storage.
    monkeypatch.undo()
    assert train(config).finished


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.encoder_layers=2", "model.encoder_layers was 1 and is now 2"),
        ("train.seed=9", "train.seed was 1 and is now 9"),
        ("data.train={other}", "the clips of data.train .* differ"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_before_anything_changes(
    corpus, valid_corpus, tmp_path, change, message
):
    train_until(3, run_config(corpus, tmp_path))
    before = contents(tmp_path)
    with pytest.raises(W2vError, match=message):
        train(run_config(corpus, tmp_path, change.format(other=valid_corpus)))
    assert contents(tmp_path) == before


def test_a_corpus_may_move_and_a_finished_run_may_be_extended(corpus, tmp_path):
    train(run_config(corpus, tmp_path / "run"))
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert train(run_config(moved, tmp_path / "run")).update == 6
    assert train(run_config(moved, tmp_path / "run", "train.max_updates=8")).update == 8


def test_the_last_few_the_milestones_and_the_best_are_kept(corpus, valid_corpus, tmp_path, monkeypatch):
    def validate(self, scorer, watch, update):
        collapsed = update == 9  # The lowest loss of all, as negatives equal to the positive drop out.
        return {"loss": 0.0 if collapsed else 1.0 + abs(update - 3), "code_perplexity": 2.0 if collapsed else 9.0}

    monkeypatch.setattr(Validation, "run", validate)
    keep = ("checkpoint.keep_last=2", "checkpoint.keep_every_updates=5", "checkpoint.keep_updates=[7]")
    every = ("checkpoint.every_updates=1", "train.validate_every=1", "train.max_updates=13")
    train(run_config(corpus, tmp_path, f"data.valid={valid_corpus}", *keep, *every))
    assert saved_updates(str(tmp_path)) == [3, 5, 7, 10, 12, 13]


def test_saving_by_wall_time():
    now = [0.0]
    timer = SaveTimer(CheckpointConfig(every_updates=0, every_minutes=10), lambda: now[0])
    now[0] = 599
    assert not timer.is_due(1)
    now[0] = 600
    assert timer.is_due(2)
    timer.restart()
    assert not timer.is_due(3)


def test_a_run_of_format_1_opens_whole_and_continues(tmp_path):
    """tests/format_1 is a run of tests/micro.yaml, saved at updates 3 and 6. It must never be written again."""
    run_dir = shutil.copytree(ROOT / "tests/format_1", tmp_path / "run")
    expected = final_state(run_dir)
    assert {name.partition(".")[0] for name in expected} == {"model", "optimizer", "ema"}
    assert load_model(run_dir, ema=True).config.model.encoder_embed_dim == 16
    shutil.rmtree(run_dir / "checkpoints/000000006")
    train(run_config(write_corpus(tmp_path / "audio", 24), run_dir, "optimizer.ema_decay=0.5"))
    weights = {name: tensor for name, tensor in final_state(run_dir).items() if not name.startswith("optimizer")}
    assert_tensors_agree(weights, {name: expected[name] for name in weights}, 1e-3)
    assert [line["update"] for line in read_metrics(str(run_dir))] == [2, 4, 6]


def test_a_checkpoint_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    checkpoint = shutil.copytree(ROOT / "tests/format_1/checkpoints/000000003", tmp_path / "newer")
    (checkpoint / "checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(W2vError, match="Upgrade w2v_xla"):
        read_checkpoint(str(checkpoint))
