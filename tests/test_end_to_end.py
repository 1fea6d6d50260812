"""The tool as a user gets it."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import soundfile
import torch

from tests.helpers import ROOT, assert_same_run, finish, needs_xla, relative_error, start_python, wait_until
from w2v_xla import convert_model, load_config, load_model, train
from w2v_xla.data.transforms import normalize
from w2v_xla.training.run_folder import read_metrics


def test_the_built_in_corpus_trains_and_calls_itself_synthetic(tmp_path, caplog):
    train(load_config("tiny", ["device=cpu", f"run_dir={tmp_path}", "train.max_updates=20", "train.log_every=10"]))
    first, last, valid = read_metrics(str(tmp_path))
    assert last["loss"] < first["loss"] and valid["clips"] == 24 and "synthetic" in caplog.text


def tiny_on_xla(speech, run_dir, *settings):
    data = (f"data.train={speech / 'train'}", f"data.valid={speech / 'valid'}", f"run_dir={run_dir}")
    command = ("-m", "w2v_xla.cli.train", "--config", "tiny", "--device", "xla", *data, *settings)
    return start_python(*command, environment={"XLA_FLAGS": ""})


@pytest.mark.release
@needs_xla
def test_tiny_on_xla_comes_through_an_outage_and_a_kill_with_an_unbroken_runs_numbers(speech, tmp_path):
    settings = ("train.max_updates=90", "train.log_every=10", "train.validate_every=45", "checkpoint.every_updates=20")
    disk, run_dir = tmp_path / "disk", tmp_path / "broken"
    disk.symlink_to(speech)

    def start_and_reach(update):
        process = tiny_on_xla(disk, run_dir, *settings, "train.storage_timeout_seconds=3")
        wait_until(lambda: any(line["update"] >= update for line in read_metrics(str(run_dir))), process, timeout=600)
        return process

    process = start_and_reach(10)
    disk.unlink()
    assert "The run has stopped, and saved at update" in finish(process, 1)
    disk.symlink_to(speech)
    process = start_and_reach(70)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    for folder in (run_dir, tmp_path / "unbroken"):
        finish(tiny_on_xla(disk, folder, *settings))
    assert_same_run(run_dir, tmp_path / "unbroken")


@pytest.mark.release
@needs_xla
def test_tiny_learns_real_speech_on_xla_and_more_when_continued_on_other_speakers(speech, tmp_path):
    finish(tiny_on_xla(speech, tmp_path / "first"), timeout=1200)
    lines, model = read_metrics(str(tmp_path / "first")), load_config("tiny").model
    assert (lines[-1]["update"], model.num_negatives) == (1000, 20) and lines[-1]["accuracy"] >= 3 / 21
    assert lines[-1]["code_perplexity"] > model.latent_groups * model.latent_vars / 2
    assert not any(line.get("warnings") for line in lines)

    # Four clips of each new speaker are trained on, and the other two are held out.
    for speaker in (speech / "valid").iterdir():
        for place, clip in enumerate(sorted(speaker.iterdir())):
            (folder := tmp_path / ("new" if place < 4 else "held out")).mkdir(exist_ok=True)
            shutil.copy(clip, folder)
    convert_model(tmp_path / "first", tmp_path / "released", "hf")
    settings = [f"init_from={tmp_path}/released", f"data.train={tmp_path}/new", f"data.valid={tmp_path}/held out"]
    settings += ["optimizer.lr=1e-3", "optimizer.warmup_updates=10", "train.max_updates=300", "train.validate_every=0"]
    train(load_config("tiny", [*settings, "device=cpu", f"run_dir={tmp_path}/continued"]))
    before, *_, after = read_metrics(str(tmp_path / "continued"))
    assert (before["update"], after["update"], before["split"], after["split"]) == (0, 300, "valid", "valid")
    assert after["loss"] < before["loss"] and after["contrastive_loss"] < before["contrastive_loss"]

    import transformers

    convert_model(tmp_path / "continued", tmp_path / "hf", "hf")
    samples = soundfile.read(clip, dtype="float32")[0]
    theirs = transformers.Wav2Vec2Model.from_pretrained(tmp_path / "hf")(torch.from_numpy(normalize(samples))[None])
    assert relative_error(load_model(tmp_path / "continued").features(samples), theirs[0][0].detach()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_finds_its_presets(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment, text=True)

    assert run("-c", "import w2v_xla; print(w2v_xla.__file__)").startswith(str(tmp_path))
    run("site/bin/w2v-train", "--config", "tiny", "--device", "cpu", "train.max_updates=2")
    run("site/bin/w2v-report", "runs/tiny-synthetic")
    assert (tmp_path / "runs/tiny-synthetic/report.html").exists()
    if source == "wheel":
        assert "Ready to train on 1 x CPU" in run("site/bin/w2v-check", "--device", "cpu")
