"""Runs, manifests and audio behind stand-ins for S3 and Google Cloud Storage on loopback."""

import importlib.metadata
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.helpers import (
    assert_same_run,
    finish,
    run_config,
    start_python,
    start_training,
    train_arguments,
    train_until,
)
from tests.loopback_gcs import loopback_gcs
from tests.odd_audio import write_odd_file
from w2v_xla import load_model, storage, train
from w2v_xla.checkpoint.series import saved_updates
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.cli import report as report_command
from w2v_xla.cli import train as train_command
from w2v_xla.training.run_folder import read_metrics


@pytest.fixture
def bucket(s3):
    return "s3://speech"


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_exactly_past_an_unfinished_save(bucket, corpus, tmp_path):
    assert manifest_command.main([str(corpus), "--out", f"{bucket}/lists", "--valid-fraction", "0.2"]) == 0
    settings = ("checkpoint.every_updates=1", "checkpoint.keep_last=2", "data.num_workers=1")
    config = run_config(f"{bucket}/lists", f"{bucket}/run", *settings)
    train_until(3, config)
    storage.write_bytes(f"{bucket}/run/checkpoints/000000004/model.safetensors", b"half a save")
    assert saved_updates(f"{bucket}/run") == [2, 3]
    train(config)
    train(run_config(f"{bucket}/lists", tmp_path, *settings))
    assert_same_run(f"{bucket}/run", tmp_path)
    assert storage.list_names(f"{bucket}/run/checkpoints") == ["000000005", "000000006"]
    assert storage.read_bytes(f"{bucket}/run/train.log").count(b"parameters") == 2
    assert load_model(f"{bucket}/run").config.run_dir == f"{bucket}/run"
    assert report_command.main([f"{bucket}/run"]) == 0 and storage.is_file(f"{bucket}/run/report.html")


@pytest.mark.parametrize("newer", [b"other", b"longer than before", b""])
def test_an_object_that_is_replaced_as_it_is_read_comes_whole(newer, s3, monkeypatch):
    """A live run keeps replacing its lease and its metrics."""
    url, serve = "s3://speech/replaced", s3.moto
    storage.write_bytes(url, b"older")

    def replacing_before_each_download(request, respond):
        if request["REQUEST_METHOD"] == "GET":
            storage.write_bytes(url, newer)
        return serve(request, respond)

    monkeypatch.setattr(s3, "moto", replacing_before_each_download)
    assert storage.read_bytes(url) == newer


def test_audio_in_a_bucket(bucket, corpus, tmp_path):
    for path in corpus.iterdir():
        storage.write_bytes(f"{bucket}/audio/{path.name}", path.read_bytes())
    train(run_config(f"{bucket}/audio", tmp_path / "remote", "data.num_workers=1"))
    train(run_config(corpus, tmp_path / "local"))
    assert_same_run(tmp_path / "remote", tmp_path / "local")


def test_a_bucket_that_does_not_exist_fails_before_any_training(bucket, corpus, capsys):
    assert train_command.main(train_arguments(corpus, "s3://no-such-bucket/run")) == 2
    error = capsys.readouterr().err
    assert "s3://no-such-bucket/run" in error and "loss" not in error


WITH_NO_GRPC = """
import sys, grpc, gcsfs
grpc.aio.insecure_channel = grpc.aio.secure_channel = grpc.insecure_channel = grpc.secure_channel = sys.exit
from w2v_xla.cli.train import main
sys.exit(main())
"""


def train_from_gs(corpus, run_dir, environment=None):
    with loopback_gcs("speech", {f"audio/{path.name}": path.read_bytes() for path in corpus.iterdir()}) as gcs:
        arguments = train_arguments("gs://speech/audio", run_dir, "data.num_workers=2")
        finish(start_python("-c", WITH_NO_GRPC, *arguments, environment=gcs | (environment or {})), timeout=120)


@pytest.mark.release
def test_forked_workers_read_gs_over_http_even_if_gcsfs_was_imported_first(corpus, tmp_path):
    train_from_gs(corpus, tmp_path / "remote")
    train(run_config(corpus, tmp_path / "local"))
    assert_same_run(tmp_path / "remote", tmp_path / "local")


@pytest.mark.release
@pytest.mark.xla
def test_the_oldest_versions_that_we_allow_work(bucket, corpus, tmp_path):
    """Runs in the environment of torch_xla, which already has the oldest supported Python and torch."""
    requirements = map(Requirement, importlib.metadata.requires("w2v_xla"))
    for_users = [each for each in requirements if not each.marker or "test" not in str(each.marker)]
    oldest = {
        f"{r.name}=={s.version}" for r in for_users for s in r.specifier if s.operator == ">=" and r.name != "torch"
    }
    assert {"fsspec==2025.3.2", "s3fs==2025.3.2"} < oldest
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path / "site", *oldest],
        check=True,
    )
    environment, folder = {"PYTHONPATH": str(tmp_path / "site")}, shutil.copytree(corpus, tmp_path / "audio")
    for name in ("loud_start.mp3", "unfinished.wav", "memo.m4a", "call.wav"):
        write_odd_file(folder, name)
    for path in folder.iterdir():
        storage.write_bytes(f"{bucket}/oldest/audio/{path.name}", path.read_bytes())
    settings = ("data.num_workers=2", "checkpoint.every_updates=2", "checkpoint.keep_last=1")
    for end in (4, 6):
        arguments = (f"{bucket}/oldest/audio", f"{bucket}/oldest/run[1]", *settings, f"train.max_updates={end}")
        assert "Left out" not in finish(start_training(*arguments, environment=environment), timeout=120)
    assert saved_updates(f"{bucket}/oldest/run[1]") == [6]
    train_from_gs(folder, tmp_path / "from-gs", environment)
    runs = [read_metrics(run_dir) for run_dir in (f"{bucket}/oldest/run[1]", str(tmp_path / "from-gs"))]
    assert [line["masked_frames"] for line in runs[0]] == [line["masked_frames"] for line in runs[1]]
    export = ("-m", "w2v_xla.cli.evaluate", tmp_path / "from-gs", "--data", folder)
    assert "accuracy" in finish(start_python(*export, environment=environment))
