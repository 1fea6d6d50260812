"""--vad, and the split of recordings into training and validation."""

import importlib.util
import os
import signal

import numpy as np
import pytest
import soundfile
import soxr
import torch

from benchmarks.vad import kept_shares, splice
from tests.corpora import RATE, json_lines, sound, write
from tests.helpers import command, contents, finish, start_python, wait_until, waveform
from tests.test_manifest_formats import write_manifests
from w2v_xla.cli import manifest
from w2v_xla.data.table import TableBuilder
from w2v_xla.prepare import vad
from w2v_xla.prepare.detector import FRAME, Detector, find_segments
from w2v_xla.prepare.rows import split_off_validation


def spliced(speech, folder, recordings, clips_each):
    clips = sorted(map(str, (speech / "valid").rglob("*.flac")))
    paths = [folder / f"{n}.flac" for n in range(recordings)]
    return {str(path): splice(clips[n :: 60 // clips_each][:clips_each], path, n) for n, path in enumerate(paths)}


def test_model_matches_recorded_torchscript_probabilities():
    # Every 8th frame of load_silero_vad().audio_forward, from silero-vad 6.3 on torch 2.9.
    expected = [0.47952, 0.61467, 0.9094, 0.21861, 0.27791, 0.69883, 0.94514, 0.55079]
    actual = Detector().model.compute_probabilities(torch.from_numpy(waveform(64 * FRAME))[None])
    assert actual[0, ::8].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.xla  # For that environment's torch 2.9, which still has torch.jit.
def test_model_matches_torchscript_on_real_speech(speech):
    from silero_vad import load_silero_vad

    paths = sorted((speech / "valid").rglob("*.flac"))[::15]
    clips = [np.resize(soundfile.read(path, dtype="float32")[0], 200 * FRAME) for path in paths]
    waveforms = torch.from_numpy(np.stack(clips))
    expected = load_silero_vad().audio_forward(waveforms, RATE)
    assert expected.min() < 0.1 and expected.max() > 0.9
    torch.testing.assert_close(Detector().model.compute_probabilities(waveforms), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_it_keeps_the_speech_and_little_else(speech, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(vad, "_WINDOW_SECONDS", 200)
    is_speech = spliced(speech, tmp_path / "audio", 3, 10)
    before = contents(tmp_path / "audio")
    soundfile.write(tmp_path / "audio/quiet.wav", np.zeros(5 * RATE), RATE)
    printed = write_manifests(capsys, out := tmp_path / "out", tmp_path / "audio", "--vad")
    assert "No speech was found in quiet.wav" in printed and "Finding speech: 0.2" in printed
    assert sorted(os.listdir(out)) == [".w2v-outputs", "train.jsonl", "valid.jsonl"]
    assert contents(tmp_path / "audio").items() > before.items()
    shares = kept_shares([line for path in out.glob("*.jsonl") for line in path.read_text().splitlines()], is_speech)
    assert shares["speech_kept"] >= 0.95 and shares["rest_kept"] <= 0.10
    train, valid = (json_lines(out / f"{split}.jsonl") for split in ("train", "valid"))
    assert all(32_000 <= row["duration"] * RATE <= 250_000 for row in train + valid)
    assert [len({row["audio_filepath"] for row in rows}) for rows in (train, valid, train + valid)] == [2, 1, 3]


def test_a_faint_channel_at_another_rate_inside_a_manifest(speech, tmp_path, capsys):
    ((path, flags),) = spliced(speech, tmp_path, 1, 3).items()
    faint = soxr.resample(0.02 * soundfile.read(path)[0], RATE, 44_100)
    soundfile.write(tmp_path / "two.wav", np.stack([np.zeros_like(faint), faint], axis=1), 44_100)
    rows = [{"audio_filepath": "two.wav", "offset": 2, "channel_selector": channel} for channel in (0, 1)]
    transcribed = {"audio_filepath": str(tmp_path / "two.wav"), "offset": 0, "duration": 1.5, "text": "stays"}
    write_manifests(
        capsys, tmp_path / "out", write(tmp_path / "a.json", transcribed, *rows), "--vad", "--sample-rate", 8000
    )
    first, *found = (tmp_path / "out/train.jsonl").read_text().splitlines()
    assert json_lines(tmp_path / "out/train.jsonl")[0] == transcribed and "channel_selector" not in first
    shares = kept_shares(found, {str(tmp_path / "two.wav"): flags})
    assert all('"channel_selector": 1' in line for line in found)
    assert shares["speech_kept"] >= 0.95 and shares["rest_kept"] <= 0.10


def test_no_speech_and_no_detector_are_errors(tmp_path, capsys, monkeypatch):
    soundfile.write(tmp_path / "a.wav", np.zeros(3 * RATE), RATE)
    status, printed = command(capsys, manifest, tmp_path / "a.wav", "--out", tmp_path / "out", "--vad")
    assert status == 2 and "no speech was found" in printed
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, printed = command(capsys, manifest, tmp_path / "a.wav", "--out", tmp_path / "out", "--vad")
    assert status == 2 and "pip install '.[vad]'" in printed


SMALL_JOBS = """
import signal, sys
from w2v_xla.cli import manifest
from w2v_xla.prepare import pack, vad
signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a terminal: a background job begins with it ignored.
vad._WINDOW_SECONDS = vad._JOB_SECONDS = 60
pack._SHARD_SECONDS = (10, 10)
sys.exit(manifest.main(sys.argv[1:]))
"""


@pytest.mark.release
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_command_goes_on_and_leaves_no_worker(speech, tmp_path, stop, status):
    def start(out):
        return start_python("-c", SMALL_JOBS, tmp_path / "audio", "--out", out, "--vad", "--pack")

    spliced(speech, tmp_path / "audio", 2, 15)
    finish(start(unbroken := tmp_path / "unbroken"))
    for step in ("speech-0-train", "shards-train"):
        process = start(out := tmp_path / "out")
        wait_until(lambda: any((out / ".unfinished" / step).glob("*.json")), process)  # noqa: B023
        process.send_signal(stop)
        assert "Traceback" not in finish(process, status, timeout=20)  # The workers hold its output open.
        assert not (out / "train.tsv").exists()
    assert finish(start(out)).count("were done before") == 2
    assert [(path.name, data) for path, data in sorted(contents(out).items())] == [
        (path.name, data) for path, data in sorted(contents(unbroken).items())
    ]


@pytest.mark.parametrize("seed", range(30))
def test_segments_are_in_order_apart_of_trainable_length_and_hold_the_speech(seed):
    rng = np.random.default_rng(seed)
    lengths = np.ceil(rng.lognormal(3.5, 1.5, 40)).astype(int)
    is_speech = np.arange(40) % 2 == seed % 2
    segments = np.array(find_segments(np.repeat(np.where(is_speech, 0.9, 0.05), lengths)))
    assert (np.diff(segments.ravel(), prepend=0, append=lengths.sum()) >= 0).all()
    assert all(32_000 <= (stop - first) * FRAME <= 250_000 for first, stop in segments)
    kept = np.zeros(lengths.sum(), bool)
    for first, stop in segments:
        kept[first:stop] = True
    assert kept[np.repeat(is_speech & (lengths > 15), lengths)].all()


def test_long_speech_is_cut_at_its_pause_and_a_click_is_dropped():
    probabilities = np.concatenate(
        [np.full(400, 0.9), np.zeros(7), np.full(300, 0.9), np.zeros(200), [0.9] * 3, [0] * 99]
    )
    (first, cut), (again, stop) = find_segments(probabilities)
    assert (first, cut, again) == (0, 403, 403) and 707 <= stop < 730


def test_recordings_stay_on_one_side_and_each_language_is_validated():
    rng, builder = np.random.default_rng(0), TableBuilder("list", "/")
    for recording in range(300):
        for segment in range(2_000 if recording == 7 else rng.integers(1, 20)):
            language = "rare" if recording < 2 else "usual"
            builder.add(f"{recording}.wav#channel={segment % 2}", 1, offset=segment, language=language)
    table = builder.build()
    train, valid = split_off_validation(table, 0.1)
    assert not {table.file(clip) for clip in train} & {table.file(clip) for clip in valid}
    assert {*map(table.language, train)} == {*map(table.language, valid)} == {"rare", "usual"}
    assert len(train) + len(valid) == len(table) and 0.1 <= len(valid) / len(table) < 0.11


def test_whole_files_are_split_as_the_first_release_split_them(tmp_path, capsys):
    for number in range(20):
        sound(tmp_path / f"audio/{number}.wav", 0.1, number)
    write_manifests(capsys, tmp_path, tmp_path / "audio", "--valid-fraction", 0.15)
    assert (tmp_path / "valid.tsv").read_text().split()[1::2] == ["0.wav", "11.wav", "17.wav"]
