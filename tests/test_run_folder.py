"""A run never destroys what it should keep."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import threading
import time

import pytest
import torch

from tests.helpers import (
    ROOT,
    after_update,
    assert_same_run,
    command,
    contents,
    finish,
    run_config,
    start_training,
    train_arguments,
    train_until,
    wait_until,
)
from tests.test_resume import ENDLESS
from w2v_xla import W2vError, storage, train
from w2v_xla.checkpoint.format import DamagedCheckpoint, read_checkpoint
from w2v_xla.checkpoint.series import newest_checkpoint, saved_updates
from w2v_xla.cli import train as train_command
from w2v_xla.errors import RunFailed
from w2v_xla.training import lease, log_files, run_folder
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.step import Scorer
from w2v_xla.training.validation import Validation

EVERY_TWO = ("checkpoint.every_updates=2", "checkpoint.keep_last=1")


@pytest.mark.parametrize("name", ["exp[1]", "exp*", "exp?", "exp1 ", "exp#1", "exp%31"])
@pytest.mark.parametrize("kind", ["local", "s3"])
def test_removing_a_path_removes_that_path_alone(kind, name, tmp_path, request):
    root = str(tmp_path) if kind == "local" else request.getfixturevalue("s3") and f"s3://speech/{tmp_path.name}"
    for folder in (name, "exp1", f"{name}0"):
        storage.write_bytes(f"{root}/{folder}/deep/file", folder.encode())
    assert storage.read_bytes(f"{root}/{name}/deep/file") == name.encode()
    storage.remove(f"{root}/{name}")
    assert storage.list_names(root) == sorted(["exp1", f"{name}0"])


def test_pruning_leaves_the_run_that_its_name_would_match(s3, corpus):
    for name in ("exp1", "exp[1]"):
        train(run_config(corpus, f"s3://speech/{name}", "checkpoint.every_updates=3", "checkpoint.keep_last=1"))
    assert saved_updates("s3://speech/exp1") == saved_updates("s3://speech/exp[1]") == [6]
    with pytest.raises(W2vError, match="would cut this name short"):
        train(run_config(corpus, "s3://speech/exp1?versionId=2"))


def lose_indexes(folder):
    for index in folder.glob("*/checkpoint.json"):
        index.unlink()


LOSSES = {
    "a link to a disk that is not there": lambda folder: (shutil.rmtree(folder), folder.symlink_to("/not/mounted")),
    "an empty mount point": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
    "lost indexes": lose_indexes,
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("marked", [True, False], ids=["this release", "the first release"])
def test_a_run_whose_checkpoints_are_out_of_sight_is_refused_before_any_write(loss, marked, corpus, tmp_path):
    train_until(3, run_config(corpus, tmp_path))
    (tmp_path / ("train.log" if marked else "last_saved")).unlink()
    LOSSES[loss](tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(W2vError, match=r"has no checkpoint to continue from.*Nothing was changed"):
        train(run_config(corpus, tmp_path))
    assert contents(tmp_path) == before


def test_in_a_bucket_a_lost_index_is_told_from_an_unfinished_first_save(s3, corpus, monkeypatch):
    config, write = run_config(corpus, "s3://speech/first-save"), storage.write_bytes
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            storage, "write_bytes", lambda path, data: 1 / 0 if "checkpoint.json" in path else write(path, data)
        )
        train(config)
    assert storage.list_names("s3://speech/first-save/checkpoints") and read_metrics("s3://speech/first-save")
    assert train(config).finished
    storage.remove("s3://speech/first-save/checkpoints/000000006/checkpoint.json")
    with pytest.raises(W2vError, match="its run has saved before"):
        train(config)


def test_a_milestone_stays_whatever_later_settings_say(corpus, tmp_path):
    train(run_config(corpus, tmp_path, *EVERY_TWO, "checkpoint.keep_every_updates=2", "checkpoint.keep_updates=[3]"))
    train(run_config(corpus, tmp_path, *EVERY_TWO, "checkpoint.keep_every_updates=10", "train.max_updates=12"))
    train(run_config(corpus, tmp_path, *EVERY_TWO, "train.max_updates=16"))
    assert saved_updates(str(tmp_path)) == [2, 3, 4, 6, 10, 16]


@pytest.mark.parametrize(
    ("change", "best", "kept"),
    [
        ("data.valid={other}", 8, [2, 8, 10]),
        ("model.num_negatives=9", 8, [2, 8, 10]),
        ("optimizer.lr=1e-4", 2, [2, 10]),
    ],
)
def test_only_losses_of_the_same_validation_are_compared(
    change, best, kept, corpus, valid_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(Validation, "run", lambda *args: {"loss": float(args[-1]), "code_perplexity": 9.0})
    settings = (*EVERY_TWO, f"data.valid={valid_corpus}", "train.validate_every=2")
    train(run_config(corpus, tmp_path, *settings))
    train(run_config(corpus, tmp_path, *settings, change.format(other=valid_corpus / "00.wav"), "train.max_updates=10"))
    assert (newest_checkpoint(str(tmp_path)).progress.best_update, saved_updates(str(tmp_path))) == (best, kept)


def with_one_character_changed(text, count):
    rng = random.Random(0)
    for place in rng.sample([place for place, character in enumerate(text) if not character.isspace()], count):
        yield (
            text[:place] + rng.choice([other for other in '0123456789ax-"' if other != text[place]]) + text[place + 1 :]
        )


def test_no_changed_character_of_an_index_goes_unnoticed(trained_run, tmp_path):
    path = shutil.copytree(trained_run / "checkpoints/000000006", tmp_path / "copy")
    text = (path / "checkpoint.json").read_text()
    named = [text.replace(*pair) for pair in (('"format": 1', '"format": 2'), ('\n "crc32"', '\n "crc33"'))]
    for changed in (*named, *with_one_character_changed(text, 300)):
        (path / "checkpoint.json").write_text(changed)
        try:
            read_checkpoint(str(path))
        except DamagedCheckpoint:
            continue
        assert json.loads(changed) == json.loads(text)  # Such as a float's seventeenth digit.


@pytest.mark.parametrize(
    "change",
    [('"update": 6', '"update": 7'), ('"optimizer": {', '"optimiser": {'), ('"ema"', '"emu"'), ("skipped", "skipper")],
)
def test_an_index_of_the_first_release_is_checked_by_its_form(change, tmp_path, caplog):
    run_dir = shutil.copytree(ROOT / "tests/format_1", tmp_path / "run")
    index = run_dir / "checkpoints/000000006/checkpoint.json"
    index.write_text(index.read_text().replace(*change, 1))
    assert newest_checkpoint(str(run_dir)).progress.update == 3 and "000000006 is damaged" in caplog.text


@pytest.mark.slow
def test_a_second_run_on_a_url_is_refused_and_a_killed_one_blocks_nothing(s3, corpus):
    url, settings = "s3://speech/contested", (*ENDLESS, "train.peer_timeout_seconds=8", "checkpoint.every_updates=20")
    first = start_training(corpus, url, *settings)
    wait_until(lambda: saved_updates(url), first)
    with pytest.raises(W2vError, match=f"Another run .process {first.pid} "):
        train(run_config(corpus, url, *settings))
    os.killpg(first.pid, signal.SIGKILL)
    finish(first, -signal.SIGKILL)
    assert train(run_config(corpus, url, *settings, f"train.max_updates={max(saved_updates(url)) + 1}")).finished
    assert storage.list_names(f"{url}/.lock.d") == []


def test_the_claim_of_a_silent_machine_runs_out_and_its_run_then_writes_nothing(s3, corpus, monkeypatch):
    url, successor = "s3://speech/taken-over", lease.Lease("s3://speech/taken-over", 0.4)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda self: None)
    after_update(monkeypatch, 1, successor.acquire)
    with pytest.raises(RunFailed, match="Another run has taken over"):
        train(run_config(corpus, url, "train.peer_timeout_seconds=1"))
    assert storage.list_names(url) == [".lock.d", "run.json"] and storage.list_names(f"{url}/.lock.d") == [
        successor.name
    ]


@pytest.mark.parametrize("attempt", range(3))
def test_of_runs_that_start_together_one_gets_the_folder(attempt, tmp_path):
    leases, holders = [lease.Lease(str(tmp_path), 2) for _ in range(3)], []

    def contend(each):
        try:
            each.acquire()
            holders.append(each)
        except W2vError:
            each.release()

    threads = [threading.Thread(target=contend, args=(each,)) for each in leases]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    (holder,) = holders
    holder.check(True)
    holder.release()


def test_a_file_system_without_locks_gets_a_claim(corpus, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    with lease.exclusive(str(tmp_path), 2), pytest.raises(W2vError, match="Another run"):
        train(run_config(corpus, tmp_path))


@pytest.mark.parametrize("event", ["signal", "crash"])
@pytest.mark.parametrize("update", [4, 6])
def test_weights_are_saved_before_validation_and_a_resume_completes_it(
    event, update, corpus, valid_corpus, tmp_path, monkeypatch
):
    settings = (f"data.valid={valid_corpus}", "train.validate_every=4")
    config, score, scored = run_config(corpus, tmp_path / "run", *settings), Scorer._score, []

    def scoring(scorer, batch):
        if (saved := saved_updates(str(tmp_path / "run"))[-1]) == update:
            scored.append(saved)
            signal.raise_signal(signal.SIGTERM) if event == "signal" else 1 / 0
        return score(scorer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "_score", scoring)
        if event == "signal":
            assert not train(config).finished
        else:
            with pytest.raises(ZeroDivisionError):
                train(config)
    assert scored == [update] and train(config).finished
    train(run_config(corpus, tmp_path / "unbroken", *settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert len({newest_checkpoint(str(tmp_path / run)).progress.best_loss for run in ("run", "unbroken")}) == 1


def advised(message):
    """The arguments that a message ends with."""
    return shlex.split(re.split("(?:with|adding): ", message.strip())[-1])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("RESOURCE_EXHAUSTED: hbm")]
)
@pytest.mark.parametrize("update", [1, 3])
def test_the_advice_on_running_out_of_memory_works(error, update, corpus, tmp_path, monkeypatch, capsys):
    def exhausted():
        raise error

    arguments = train_arguments(corpus, tmp_path / "my run", *EVERY_TWO, "train.device_batch_seconds=0.25")
    with monkeypatch.context() as patch:
        after_update(patch, update, exhausted)
        status, printed = command(capsys, train_command, *arguments)
    message = printed.splitlines()[-1]
    assert status == 1 and "Set model.checkpoint_activations=true" in message and ("new run" in message) == (update > 2)
    assert command(capsys, train_command, *arguments, *advised(message))[0] == 0
    if update > 2:
        assert command(capsys, train_command, *arguments, "model.checkpoint_activations=true")[0] == 0


def test_the_advice_on_a_changed_setting_works(corpus, tmp_path, capsys):
    arguments = train_arguments(corpus, tmp_path / "my run; echo hi")
    status, printed = command(capsys, train_command, *arguments)
    assert shlex.split(printed.rpartition("curves: ")[2]) == ["w2v-report", str(tmp_path / "my run; echo hi")]
    status, printed = command(capsys, train_command, *arguments, "train.seed=2")
    assert status == 2 and command(capsys, train_command, *arguments, "train.seed=2", *advised(printed))[0] == 0
    assert "--init-from" not in command(capsys, train_command, *arguments, "model.encoder_layers=2")[1]


@pytest.mark.parametrize("file", ["train.log", "metrics.jsonl", "events", "run.json"])
def test_a_full_disk_under_any_log_fails_with_the_cause(file, corpus, tmp_path, monkeypatch, capfd):
    def fill(path):
        path.unlink(missing_ok=True)
        path.symlink_to("/dev/full")

    if file == "metrics.jsonl":
        after_update(monkeypatch, 1, lambda: fill(tmp_path / file))
    elif file == "events":
        monkeypatch.setattr(log_files.time, "time", lambda: 1e9)
        (tmp_path / "tensorboard").mkdir()
        fill(tmp_path / f"tensorboard/events.out.tfevents.1000000000.{os.uname().nodename}.{os.getpid()}")
    elif file == "run.json":
        fill(tmp_path / ".run.json.partial")
    else:
        monkeypatch.setattr(run_folder, "LogFile", lambda _: log_files.LogFile("/dev/full"))
    status, printed = command(capfd, train_command, *train_arguments(corpus, tmp_path))
    assert status == 1 and "No space left on device" in printed and "Free some space" in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize("during", ["an update", "a wait for data"])
def test_a_killed_worker_fails_the_run_with_the_cause(during, corpus, tmp_path, monkeypatch, capfd):
    others = set(multiprocessing.active_children())

    def kill():
        (worker,) = set(multiprocessing.active_children()) - others
        if during == "an update":
            worker.kill()
            time.sleep(5)  # The signal that tells of its death ends this.
        else:
            os.kill(worker.pid, signal.SIGSTOP)
            threading.Timer(1, worker.kill).start()

    after_update(monkeypatch, 2, kill)
    status, printed = command(capfd, train_command, *train_arguments(corpus, tmp_path, *ENDLESS))
    assert status == 1 and "A data loader process was killed by SIGKILL" in printed and "Traceback" not in printed
