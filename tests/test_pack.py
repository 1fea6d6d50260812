"""--pack, and reading shards by byte range."""

import glob
import io

import numpy as np
import pytest
import soundfile
import webdataset

from tests.corpora import RATE, assert_clips, clips_of, json_lines, sound, write
from tests.helpers import assert_same_run, command, contents, micro, run_config, waveform
from tests.test_manifest_formats import write_manifests
from w2v_xla import W2vError, retry, storage, train
from w2v_xla.cli import features, manifest
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.decoders import ranges
from w2v_xla.data.layout import Layout
from w2v_xla.data.loader import _looking_ahead, load_steps
from w2v_xla.data.reader import StepReader
from w2v_xla.data.schedule import MicroBatch, Step, TrainingSchedule
from w2v_xla.data.sources import open_training
from w2v_xla.objectives.base import objective_of
from w2v_xla.prepare import manifests, pack

PACK = ("--pack", "--valid-fraction", 0)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(pack, "_SHARD_SECONDS", (2, 2))


@pytest.fixture
def listed(tmp_path):
    long = sound(tmp_path / "audio/long.v1.wav", 6)
    rows = [{"audio_filepath": "long.v1.wav", "offset": n, "duration": 1, "text": f"número {n}"} for n in range(6)]
    return write(tmp_path / "audio/all.json", *rows), [(long[n * RATE :][:RATE], f"número {n}") for n in range(6)]


def test_shards_hold_the_same_samples_and_webdataset_reads_them(listed, tmp_path, capsys, small_shards):
    write_manifests(capsys, tmp_path / "out", listed[0], *PACK)
    out = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(glob.glob("*", root_dir=out)) == [
        *(f"train-00000{n}.tar" for n in range(3)),
        "train.columns",
        "train.tsv",
        "train.wrd",
    ]
    assert_clips(out, listed[1])
    samples = list(webdataset.WebDataset(f"{out}/train-{{000000..000002}}.tar", shardshuffle=False))
    rows = (out / "train.tsv").read_text().splitlines()[1:]
    for sample, row, (expected, text) in zip(samples, rows, listed[1], strict=True):
        shard, start, size = row.removesuffix("\t16000").split(":")
        assert (out / shard).read_bytes()[int(start) :][: int(size)] == sample["flac"]
        found, rate = soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")
        assert sample["flac"][:4] == b"fLaC" and rate == RATE and np.array_equal(found, expected)
        assert sample["txt"].decode() == text
    assert_clips(out / "train-000001.tar", listed[1][2:4])


def test_rates_channels_loud_floats_and_long_recordings(tmp_path, capsys):
    (folder := tmp_path / "audio").mkdir()
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)
    soundfile.write(folder / "a.mp3", np.stack([tone / 2] * 2, axis=1), 44_100)
    soundfile.write(folder / "b\tfloat.wav", 30_000 * waveform(RATE), RATE, "FLOAT")
    soundfile.write(folder / "c.flac", long := np.tile(sound(tmp_path / "one.wav"), 130), RATE)
    write_manifests(capsys, tmp_path / "out", folder, *PACK)
    mp3, loud, *pieces = (samples for samples, _, _ in clips_of(tmp_path / "out"))
    np.testing.assert_allclose(
        mp3[2000:-2000], np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)[2000:-2000] / 2, atol=0.02
    )
    np.testing.assert_allclose(loud, waveform(RATE) / np.abs(waveform(RATE)).max(), atol=2**-14)
    assert len(pieces) == 3 and np.array_equal(np.concatenate(pieces), long)


def test_several_languages_are_packed_with_a_jsonl_and_a_damaged_file_is_named(tmp_path, capsys):
    clips = [(sound(tmp_path / f"{n}.flac", 2, seed=n), None, f"l{n}") for n in range(3)]
    content = (tmp_path / "2.flac").read_bytes()
    (tmp_path / "2.flac").write_bytes(content[:9000] + bytes(4000) + content[13_000:])
    listed = write(tmp_path / "all.json", *({"audio_filepath": f"{n}.flac", "lang": f"l{n}"} for n in range(3)))
    assert "2.flac (" in write_manifests(capsys, tmp_path / "out", listed, *PACK)
    assert json_lines(tmp_path / "out/train.jsonl")[0]["audio_filepath"].startswith("train-000000.tar:512:")
    assert_clips((tmp_path / "out").rename(tmp_path / "moved"), clips[:2])


def interrupted(capsys, *arguments):
    """Once every shard is written."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifests.output, "suffix_for", interrupt)
        assert command(capsys, manifest, *arguments)[0] == 75


def test_only_the_shards_that_are_lost_or_out_of_date_are_written_again(tmp_path, capsys, small_shards):
    clips = [(sound(tmp_path / f"audio/{n}.wav", 2, seed=n), None) for n in range(4)]
    interrupted(capsys, tmp_path / "audio", "--out", out := tmp_path / "out", *PACK)
    with pytest.raises(W2vError, match="has not finished writing"):
        clips_of(out)
    first = (out / "train-000000.tar").stat().st_ino
    (out / "train-000001.tar").write_bytes(b"cut")
    clips[2] = (sound(tmp_path / "audio/2.wav", 2, seed=9), None)
    (tmp_path / "audio/3.wav").unlink()
    write_manifests(capsys, out, tmp_path / "audio", *PACK)
    assert_clips(out, clips[:3])
    assert (out / "train-000000.tar").stat().st_ino == first and len(glob.glob("*.tar", root_dir=out)) == 3


def test_shards_are_not_written_over_unasked_or_while_they_are_the_source(listed, tmp_path, capsys):
    write_manifests(capsys, out := tmp_path / "out", listed[0], *PACK)
    copy = write(tmp_path / "copy.tsv", str(out), *(out / "train.tsv").read_text().splitlines()[1:])
    for name in ("train.tsv", "train.wrd"):
        before = contents(out)
        for source, flags, message in [
            (listed[0], [], "exists, and a run may depend on it"),
            *((each, ["--force"], "would be written over") for each in (copy, out / "train-000000.tar")),
            (out, ["--force"], "Choose another --out"),
        ]:
            status, printed = command(capsys, manifest, source, "--out", out, *PACK, *flags)
            assert status == 2 and message in printed and contents(out) == before
        (out / name).unlink()


def test_packing_into_the_audios_own_folder_does_not_pack_the_shards(tmp_path, capsys):
    clips = [(sound(tmp_path / "a.wav"), None)]
    for _ in range(2):
        assert "0 left out" in write_manifests(capsys, tmp_path / "packed", tmp_path, *PACK, "--force")
        assert_clips(tmp_path / "packed", clips)


def test_features_of_segments_are_those_of_their_samples(listed, tmp_path, trained_run, capsys):
    from w2v_xla import load_model

    assert command(capsys, features, trained_run, listed[0], "--out", tmp_path / "npy", "--precision=fp32")[0] == 0
    model = load_model(trained_run)
    for n, (samples, _) in enumerate(listed[1]):
        assert np.array_equal(np.load(tmp_path / f"npy/long.v1.wav.{n * RATE}+16000.npy"), model.features(samples))


@pytest.fixture
def in_a_bucket(s3, corpus, tmp_path, capsys):
    write_manifests(capsys, url := f"s3://speech/{tmp_path.name}", corpus, *PACK)
    return url


@pytest.mark.parametrize("workers", [0, 2])
def test_a_clip_on_a_bucket_costs_one_request_and_gives_the_same_batch(s3, in_a_bucket, corpus, workers):
    def batches(source):
        config = micro(f"data.train={source}", f"data.num_workers={workers}")
        mixture = open_training(config)
        steps = list(TrainingSchedule(make_buckets(mixture, config, 2), 1, 2).steps(0, 3, Layout()))
        before = s3.requests
        with load_steps(StepReader(mixture, config, objective_of(config).collater()), steps) as loaded:
            waveforms = [step.batch.waveforms.tolist() for step in loaded]
        return waveforms, s3.requests - before, sum(map(len, waveforms))

    waveforms, requests, rows = batches(in_a_bucket)
    assert waveforms == batches(corpus)[0] and 0 < requests <= rows and not ranges._expected


def test_a_worker_is_told_of_its_own_next_steps():
    steps = [Step(1, [MicroBatch([n] * 16, [])]) for n in range(8)]
    told = [(step, sorted(set(clips))) for step, clips in _looking_ahead(steps, workers=2)]
    assert told == [(steps[n], list(range(n, 8, 2))[:3]) for n in range(8)]


@pytest.mark.parametrize("fault", ["403", "503", "cut"])
@pytest.mark.slow
def test_a_bucket_that_fails_for_a_while_changes_nothing(s3, in_a_bucket, corpus, tmp_path, monkeypatch, fault):
    expect, served = StepReader.expect, s3.faults_served

    def failing_at_first(reader, clips):
        if s3.faults_served == served:
            s3.fault = fault
        expect(reader, clips)

    train(run_config(corpus, tmp_path / "local"))
    monkeypatch.setattr(StepReader, "expect", failing_at_first)
    monkeypatch.setattr(retry.log, "warning", lambda _: setattr(s3, "fault", None))
    monkeypatch.setattr(storage.filesystem(in_a_bucket), "retries", 1)
    train(run_config(in_a_bucket, tmp_path / "remote"))
    assert s3.faults_served > served
    assert_same_run(tmp_path / "remote", tmp_path / "local")


def test_a_shard_that_was_cut_short_is_named(s3, in_a_bucket, caplog):
    shard = f"{in_a_bucket}/train-000000.tar"
    storage.write_bytes(shard, storage.read_bytes(shard)[:-25_000])
    assert 15 < len(open_training(micro(f"data.train={in_a_bucket}")).tables[0].seen) < 24
    assert "run past the end of the archive" in caplog.text
