"""Runs that the first release really began, by its own code from git, go on with the same clips and masks."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import MICRO, ROOT, run_config, write_corpus
from tests.odd_audio import write_odd_file
from w2v_xla import W2vError, train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.data.decoders import select
from w2v_xla.data.reader import StepReader

COMMIT = "7d58885"
SETTINGS = ("train.max_updates=30", "checkpoint.every_updates=10", "train.batch_seconds=2", "train.validate_every=10")
ODD = ("loud_start.mp3", "quiet_start.mp3", "ordinary.mp3", "inverted.wav", "call.wav", "unfinished.wav")
ODD += ("from_video.opus", "memo.m4a", "lecture.mkv")
# Notes each row's clip, samples and masks. It runs in the first release.
OLD_RUN = """
import pickle, sys
from w2v_xla.cli import manifest, train
from w2v_xla.data.loader import StepReader
out, audio, lists, *arguments = sys.argv[1:]
rows, read = [], StepReader.__getitem__
def noting(reader, step):
    loaded = read(reader, step)
    (clips, seeds), batch = step.device_batches[0], loaded.batch
    if seeds[0][0] == 0:
        columns = (batch.waveforms, batch.lengths, batch.masked_frames, batch.negative_counts)
        rows.extend(zip(map(reader.corpus.name, clips), seeds, *(column.numpy() for column in columns)))
    return loaded
StepReader.__getitem__ = noting
assert manifest.main([audio, "--out", lists, "--valid-fraction", "0"]) == 0
for data in (audio, lists):
    rows.clear()
    assert train.main([*arguments, f"data.train={data}", f"run_dir={data}-run"]) == 0
    pickle.dump(rows, open(f"{data}-{out}", "wb"))
"""


@pytest.fixture(scope="module", params=["made here", pytest.param("W2V_ODD_AUDIO_DIR", marks=pytest.mark.slow)])
def begun(request, tmp_path_factory):
    """A run on a folder and one on its manifest, each saved at update 10, and the rows of their whole 30 updates."""
    archive = subprocess.run(["git", "archive", COMMIT, "w2v_xla"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, with {COMMIT}")
    if request.param != "made here" and not os.environ.get(request.param):
        pytest.skip("needs more audio: set W2V_ODD_AUDIO_DIR (see docs/development.md)")
    code, folder = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("begun")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    write_corpus(folder / "audio", 12)
    if request.param == "made here":
        for name in ODD:
            write_odd_file(folder / "audio", name)
    else:
        shutil.copytree(os.environ[request.param], folder / "audio", copy_function=shutil.copyfile, dirs_exist_ok=True)
        (folder / "audio").chmod(0o755)
    arguments = ["rows", folder / "audio", folder / "lists", "--config", MICRO, *SETTINGS]
    subprocess.run([sys.executable, "-c", OLD_RUN, *arguments], cwd=code, check=True)
    for checkpoint in folder.glob("*-run/checkpoints/0000000[23]0"):
        shutil.rmtree(checkpoint)
    assert "crc32" not in (folder / "audio-run/checkpoints/000000010/checkpoint.json").read_text().splitlines()[-2]
    return folder


def resume(data, run_dir, monkeypatch, *settings):
    rows, read = [], StepReader.read

    def noting(reader, step):
        loaded = read(reader, step)
        (clips, seeds, _), batch = step.micro_batches[0], loaded.batch
        columns = (batch.waveforms, batch.lengths, batch.masked_frames, batch.negative_counts)
        rows.extend(zip(map(reader.mixture.tables[0].name, clips), seeds, *(column.numpy() for column in columns)))
        return loaded

    with monkeypatch.context() as patch:
        patch.setattr(StepReader, "read", noting)
        assert train(run_config(data, run_dir, *SETTINGS, *settings)).finished
    return rows


def rows_after_update_10(begun, data):
    return [row for row in pickle.loads((begun / f"{data}-rows").read_bytes()) if row[1][2] >= 10]


@pytest.mark.parametrize("pyav", [True, False], ids=["with PyAV", "without"])
@pytest.mark.parametrize("data", ["audio", "lists"])
def test_it_resumes_with_the_same_clips_and_masks_and_says_what_was_corrected(
    data, pyav, begun, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(select, "has_pyav", lambda: pyav)
    run_dir, expected = shutil.copytree(begun / f"{data}-run", tmp_path / "run"), rows_after_update_10(begun, data)
    rows = resume(begun / data, run_dir, monkeypatch, "train.max_updates=20")
    rows += resume(begun / data, run_dir, monkeypatch)  # Now from a checkpoint of this release.
    assert [row[:2] for row in rows] == [row[:2] for row in expected]
    corrected = set()
    for (name, _, samples, length, *drawn), (_, _, old_samples, old_length, *old_drawn) in zip(rows, expected):
        if length != old_length:
            assert (name, length) == ("quiet_start.mp3", 4000)
            corrected.add(name)
            continue
        assert all(map(np.array_equal, drawn, old_drawn))
        if name == "inverted.wav":
            assert samples.std() > 100 * old_samples.std()
        elif name.endswith("mp3"):  # Decoding now begins earlier, which mends a crop's start and rounds otherwise.
            np.testing.assert_allclose(samples[2000:], old_samples[2000:], rtol=0, atol=1e-6)
        else:
            np.testing.assert_array_equal(samples, old_samples)
    assert corrected
    said = {"quiet_start.mp3": "Corrected", "inverted.wav": "opposite phase"}
    said |= {"loud_start.mp3": "Corrected" if pyav else "goes on with the part"}
    said |= {"call.wav": "stays out"} if data == "audio" else {}
    for name, words in said.items():
        assert any(name in line and words in line for line in caplog.text.splitlines()), name


@pytest.mark.parametrize("damage", [b"", "cut"])
def test_it_resumes_past_one_damaged_file_but_not_on_another_corpus(damage, begun, tmp_path, monkeypatch, caplog):
    folder, run_dir = (shutil.copytree(begun / name, tmp_path / name) for name in ("audio", "audio-run"))
    (folder / "05.wav").write_bytes(damage and (folder / "05.wav").read_bytes()[:2100])
    shutil.copy(folder / "06.wav", folder / "new.wav")
    with pytest.raises(W2vError, match=r"the clips of data\.train .* differ"):
        train(run_config(folder, run_dir, *SETTINGS))
    (folder / "new.wav").unlink()
    rows = resume(folder, run_dir, monkeypatch)
    assert [row[:2] for row in rows] == [row[:2] for row in rows_after_update_10(begun, "audio")]
    assert "05.wav" in caplog.text and newest_checkpoint(str(run_dir)).progress.update == 30
