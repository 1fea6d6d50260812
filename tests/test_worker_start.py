"""A worker that hangs as it is forked costs a run neither its time nor its order."""

import multiprocessing
import os
import signal
import time

import pytest

from tests.helpers import run_config, training_numbers
from w2v_xla import train
from w2v_xla.data import loader
from w2v_xla.data.cores import in_order
from w2v_xla.errors import RunFailed

SETTINGS = ("data.num_workers=1", "train.max_updates=3")


def hang_in_fork(monkeypatch, times):
    fork, children = os.fork, []

    def hanging():
        children.append(pid := fork())
        if pid == 0 and len(children) <= times:
            time.sleep(120)
            os._exit(1)
        return pid

    monkeypatch.setattr(os, "fork", hanging)
    monkeypatch.setattr(loader, "_FORK_SECONDS", 2)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    return children


def test_it_is_forked_again_and_no_step_is_lost(corpus, tmp_path, monkeypatch):
    train(run_config(corpus, tmp_path / "sound", *SETTINGS))
    children = hang_in_fork(monkeypatch, 1)
    train(run_config(corpus, tmp_path / "hung", *SETTINGS))
    assert len(children) > 1
    assert training_numbers(tmp_path / "hung") == training_numbers(tmp_path / "sound")


def test_if_none_ever_starts_the_message_has_the_fix(corpus, tmp_path, monkeypatch):
    hang_in_fork(monkeypatch, 100)
    with pytest.raises(RunFailed, match=r"data\.num_workers"):
        train(run_config(corpus, tmp_path, *SETTINGS))


def test_a_pool_does_its_jobs_without_it_and_does_not_wait_for_it(monkeypatch):
    hang_in_fork(monkeypatch, 1)
    others, results = set(multiprocessing.active_children()), in_order(abs, range(-9, 0), workers=2)
    first, workers = next(results), set(multiprocessing.active_children()) - others
    assert [first, *results] == list(range(9, 0, -1))
    assert min(workers, key=lambda worker: worker.pid).exitcode == -signal.SIGKILL
