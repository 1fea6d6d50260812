"""Audio as users have it."""

import logging
import multiprocessing
import os
import zipfile

import numpy as np
import pytest
import soundfile
import soxr

from tests.helpers import micro, reader_of, run_config, write_corpus
from w2v_xla import W2vError, train
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.data import audio
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.layout import Layout
from w2v_xla.data.loader import load_steps
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.data.sources import open_corpus
from w2v_xla.errors import RunFailed
from w2v_xla.training.monitoring.compilations import CompilationWatch
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.start import first_state


def tone(seconds=1.0, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def read(path, start=0, count=10**6):
    with audio.open_recording(str(path), 16_000) as recording:
        return recording.read(start, count)


def assert_is_the_tone(samples):
    assert abs(len(samples) - 16_000) <= 1600
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert samples.std() == pytest.approx(0.354, abs=0.03)


@pytest.mark.parametrize(
    ("name", "container", "subtype"),
    [
        *[("a.wav", "WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT")],
        ("a.wav", "WAVEX", "PCM_24"),
        ("A.WAV", "WAV", "PCM_16"),
        ("a.flac", "FLAC", "PCM_16"),
        ("a.mp3", "MP3", "MPEG_LAYER_III"),
        ("a.ogg", "OGG", "VORBIS"),
        ("a.opus", "OGG", "OPUS"),
        ("a.sph", "NIST", "PCM_16"),
    ],
)
def test_formats(tmp_path, name, container, subtype):
    soundfile.write(tmp_path / name, tone(), 16_000, format=container, subtype=subtype)
    corpus = open_corpus(str(tmp_path), "train", micro().data)
    assert len(corpus) == 1 and abs(corpus.lengths[0] - 16_000) <= 1600
    assert_is_the_tone(read(corpus.path(0)))
    assert len(read(corpus.path(0), 6000, 4000)) == 4000


def test_an_mp3_shorter_than_its_header_says_is_read(tmp_path):
    soundfile.write(tmp_path / "a.mp3", tone(), 16_000)
    (tmp_path / "a.mp3").write_bytes((tmp_path / "a.mp3").read_bytes()[:-100])
    assert_is_the_tone(read(tmp_path / "a.mp3"))


def test_other_rates_and_channels_are_mixed_down_resampled_and_bucketed_by_the_new_length(tmp_path):
    for name, rate, channels in [("a", 16_000, 1), ("b", 44_100, 2), ("c", 8_000, 1), ("d", 16_000, 8)]:
        only_the_last = np.outer(tone(rate=rate), np.arange(channels) == channels - 1) * channels
        soundfile.write(tmp_path / f"{name}.wav", only_the_last, rate, subtype="FLOAT")
    config = micro("data.max_samples=50000", "train.device_batch_seconds=4")
    corpus = open_corpus(str(tmp_path), "train", config.data)
    assert [bucket.samples for bucket in make_buckets(Mixture([corpus]), config, 4)] == [16_000]
    for clip in range(4):
        assert_is_the_tone(read(corpus.path(clip)))


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100, 48_000])
def test_a_resampled_crop_equals_that_part_of_the_whole(tmp_path, rate):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * rate).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", noise, rate, subtype="FLOAT")
    whole = soxr.resample(noise, rate, 16_000)
    for start in (0, 12_345, 28_000):
        np.testing.assert_allclose(read(tmp_path / "a.wav", start, 4000), whole[start : start + 4000], atol=1e-4)


def test_an_hour_is_decoded_a_crop_at_a_time_and_drawn_by_its_length(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "hour.flac", np.zeros(3600 * 16_000, np.int16), 16_000)
    soundfile.write(tmp_path / "minutes.flac", np.zeros(400 * 16_000, np.int16), 16_000)
    config = micro()
    corpus = open_corpus(str(tmp_path), "train", config.data)
    schedule = TrainingSchedule(make_buckets(Mixture([corpus]), config, 2), 1, 50)
    clips = [clip for step in schedule.steps(0, 20, Layout()) for clip in step.micro_batches[0].clips]
    assert clips.count(0) / len(clips) == pytest.approx(0.9, abs=0.02)

    decoded, read_frames = [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda f, n, **k: [decoded.append(n), read_frames(f, n, **k)][1])
    with load_steps(reader_of(corpus, config), schedule.steps(0, 1, Layout())) as loaded:
        next(loaded)
    assert decoded == [4000, 4000]


def write_bad_files(folder):
    """Name -> words of its cause."""
    (folder / "empty.wav").touch()
    soundfile.write(folder / "header.wav", np.zeros(0), 16_000)
    soundfile.write(folder / "cut.flac", np.random.default_rng(0).uniform(-1, 1, 32_000), 16_000)
    (folder / "cut.flac").write_bytes((folder / "cut.flac").read_bytes()[:20_000])
    (folder / "text.wav").write_text("not audio at all\n" * 20)
    (folder / "song.m4a").write_bytes(b"\0\0\0\x20ftypM4A " + bytes(100))
    (folder / "missing.wav").symlink_to("nowhere.wav")
    soundfile.write(folder / "nan.wav", np.append(tone(), np.float32(np.nan)), 16_000, subtype="FLOAT")
    soundfile.write(folder / "wide.wav", np.zeros((100, 65)), 16_000)
    soundfile.write(folder / "slow.wav", np.zeros(100), 10)
    return {
        "empty.wav": "empty",
        "header.wav": "no samples",
        "cut.flac": "truncated",
        "text.wav": "not audio",
        "song.m4a": "FFmpeg",
        "missing.wav": "no such file",
        "nan.wav": "NaN",
        "wide.wav": "the limit is 64",
        "slow.wav": "10 Hz is outside",
    }


def test_bad_files_are_named_with_their_cause_and_left_out(tmp_path, capsys, caplog):
    folder = write_corpus(tmp_path / "audio", 10)
    causes = write_bad_files(folder)
    assert manifest_command.main([str(folder), "--out", str(tmp_path / "lists"), "--valid-fraction", "0.2"]) == 0
    printed = capsys.readouterr().out
    assert "Usable    10 files" in printed and "16000 Hz (10 files)" in printed
    rows = [len((tmp_path / f"lists/{split}.tsv").read_text().splitlines()) - 1 for split in ("train", "valid")]
    assert rows == [8, 2]
    with caplog.at_level(logging.WARNING):
        assert train(run_config(folder, tmp_path / "run")).finished
    for name, cause in causes.items():
        for text in (printed, caplog.text):
            assert [cause in line for line in text.splitlines() if name in line] == [True]


def test_too_many_bad_files_refuse_the_run(tmp_path):
    folder = write_corpus(tmp_path / "audio", 10)
    for index in range(11):
        (folder / f"bad{index}.wav").touch()
    with pytest.raises(W2vError, match=r"11 of its 21 files cannot be read.*data\.max_bad_fraction"):
        train(run_config(folder, tmp_path / "run"))


def break_after_the_start(paths, monkeypatch):
    def breaking(*args):
        for path in paths:
            path.write_text("gone")
        return load_steps(*args)

    monkeypatch.setattr("w2v_xla.training.run.load_steps", breaking)


def test_the_loader_is_forked_before_the_weights_are_made(corpus, tmp_path, monkeypatch):
    """A later worker would keep the first weights, gradients and moments: on a CPU, twice the memory."""
    before, workers = set(multiprocessing.active_children()), []

    def counting(*args):
        workers.extend(set(multiprocessing.active_children()) - before)
        return first_state(*args)

    monkeypatch.setattr("w2v_xla.training.run.first_state", counting)
    train(run_config(corpus, tmp_path, "data.num_workers=2", "train.max_updates=1"))
    assert len(workers) == 2


def test_a_file_that_fails_in_mid_run_is_named_once_and_changes_no_shape(tmp_path, monkeypatch, caplog):
    folder, shapes = write_corpus(tmp_path / "audio", 6), set()
    break_after_the_start([folder / "03.wav"], monkeypatch)
    graph = CompilationWatch.graph
    monkeypatch.setattr(CompilationWatch, "graph", lambda *args: [shapes.add(tuple(args[2])), graph(*args)][1])
    with caplog.at_level(logging.WARNING):
        train(run_config(folder, tmp_path / "run", "data.num_buckets=1", "data.num_workers=1"))
    assert caplog.text.count("03.wav") == 1 and read_metrics(str(tmp_path / "run"))[-1]["bad_files"] == 1
    assert len(shapes - {(2,)}) == 1


def test_a_run_whose_files_vanish_stops(tmp_path, monkeypatch):
    folder = write_corpus(tmp_path / "audio", 20)
    break_after_the_start(list(folder.iterdir()), monkeypatch)
    with pytest.raises(RunFailed, match=r"reads from .* failed|files cannot be read"):
        train(run_config(folder, tmp_path / "run", "train.max_updates=40"))


def test_an_exception_in_a_worker_reaches_the_main_process_with_the_files_name(corpus, tmp_path, monkeypatch):
    original, main_pid = audio.Recording.read, os.getpid()

    def read_or_fail(recording, *arguments):
        fails = os.getpid() != main_pid and "05.wav" in recording.decoder.source.path
        return 1 / 0 if fails else original(recording, *arguments)

    monkeypatch.setattr(audio.Recording, "read", read_or_fail)
    with pytest.raises(RunFailed, match=r"05\.wav.*ZeroDivisionError"):
        train(run_config(corpus, tmp_path, "data.num_workers=1", "train.max_updates=50"))


def test_hidden_files_and_symlink_loops_are_ignored(tmp_path, caplog):
    folder = write_corpus(tmp_path / "deep", 2)
    (folder / "._00.wav").write_bytes(b"\0\5\26\7")
    (folder / ".DS_Store").write_bytes(b"\0")
    (folder / "loop").symlink_to(tmp_path)
    (folder / "itself").symlink_to("itself")
    corpus = open_corpus(str(tmp_path), "train", micro().data)
    assert [corpus.name(clip) for clip in range(len(corpus))] == ["deep/00.wav", "deep/01.wav"] and not caplog.text


def test_rows_inside_a_zip_archive(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(), 16_000)
    content = (tmp_path / "a.flac").read_bytes()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.flac", content)
    offset = (tmp_path / "all.zip").read_bytes().index(content)
    (tmp_path / "train.tsv").write_text(f"{tmp_path}\nall.zip:{offset}:{len(content)}\t16000\n")
    assert_is_the_tone(read(open_corpus(str(tmp_path / "train.tsv"), "train", micro().data).path(0)))


def test_normalisation_sees_the_clip_and_not_its_padding(corpus):
    config = micro("data.normalize=true", "data.num_buckets=1")
    clips = open_corpus(str(corpus), "train", config.data)
    schedule = TrainingSchedule(make_buckets(Mixture([clips]), config, 1), 1, 4)
    with load_steps(reader_of(clips, config), schedule.steps(0, 1, Layout(4))) as loaded:
        batch = next(loaded).batch
    assert batch.lengths.min() < 3000
    for row, length in zip(batch.waveforms, batch.lengths):
        assert (row[:length].mean(), row[:length].std()) == pytest.approx((0, 1), abs=2e-3)
        assert not row[length:].any()
