"""A row's further columns: read from each format, kept by w2v-manifest, and given to the collater."""

import json
import math

import lhotse
import numpy as np
import pytest

from tests.corpora import RATE, json_lines, sound, write, write_tar
from tests.helpers import micro
from tests.test_archives import write_parquet
from tests.test_manifest_formats import write_manifests
from tests.test_vad import spliced
from w2v_xla.data import audio
from w2v_xla.data.collater import Collater
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.reader import StepReader
from w2v_xla.data.schedule import MicroBatch, Step
from w2v_xla.data.sources import open_training
from w2v_xla.prepare import pack

pytestmark = pytest.mark.filterwarnings("ignore:::lhotse")
ALL = ("--valid-fraction", 0)
ANN = {"speaker": "19", "age": 31}


def table_of(source):
    return list_clips(str(source), "train", Reading(RATE, columns=True))


def columns_of(source):
    table = table_of(source)
    return [table[clip].columns for clip in range(len(table))]


def nemo(folder):
    row = {"audio_filepath": "a.wav", "speaker_id": 19, "age": 31, "raw_text": "hej", "split": "train"}
    return write(folder / "all.jsonl", row | {"snr": math.nan, "words": [1], "topic": "", "city": None}), ANN


def common_voice(folder):
    rows = ["client_id\tpath\tsentence\tage\taccent", '"19"\ta.wav\tHej\tthirties\t']
    return write(folder / "train.tsv", *rows), ANN | {"age": "thirties"}


def kaldi(folder):
    write(folder / "utt2spk", "u 19")
    return write(folder / "wav.scp", "u a.wav"), {"speaker": "19"}


def cuts(folder):
    cut = lhotse.Recording.from_file(folder / "a.wav").to_cut()
    cut.supervisions, cut.custom = (
        [lhotse.SupervisionSegment("s", "a", 0, 1, speaker="19", custom={"age": 31})],
        {"x": 0},
    )
    lhotse.CutSet.from_cuts([cut]).to_file(folder / "cuts.jsonl")
    return folder / "cuts.jsonl", ANN | {"id": "s", "recording_id": "a", "x": 0}


def librispeech(folder):
    (folder / "a.wav").rename(folder / "19-198-0001.wav")
    return write(folder / "19-198.trans.txt", "19-198-0001 HEJ").parent, {"speaker": "19"}


def audio_folder(folder):
    return write(folder / "metadata.csv", "file_name,Speaker", "a.wav,19").parent, {"speaker": "19"}


def tar(folder):
    members = {"u.wav": (folder / "a.wav").read_bytes(), "u.json": json.dumps(ANN | {"votes": 0}).encode()}
    return write_tar(folder / "a.tar", members), ANN | {"votes": 0}


def parquet(folder):
    write_parquet(
        folder / "a.parquet", [{"bytes": (folder / "a.wav").read_bytes()}], speaker_id=[19], age=[31], x=[[1]]
    )
    return folder / "a.parquet", ANN


@pytest.mark.parametrize("make", [nemo, common_voice, kaldi, cuts, librispeech, audio_folder, tar, parquet])
def test_each_formats_columns_are_read_and_written_again(make, tmp_path, capsys):
    sound(tmp_path / "corpus/a.wav")
    source, expected = make(tmp_path / "corpus")
    if make is not parquet:
        write_manifests(capsys, tmp_path / "listed", source)
        assert columns_of(source) == columns_of(tmp_path / "listed") == [expected]
    write_manifests(capsys, tmp_path / "packed", source, "--pack")
    (packed,) = columns_of(tmp_path / "packed")
    assert columns_of(tmp_path / "packed/train-000000.tar") == [packed]
    assert packed.pop("source_filepath").startswith(f"{tmp_path}/corpus/") and packed == expected | {"source_offset": 0}


def clips_found_in_their_source(manifest, path, whole):
    table = table_of(manifest)
    for clip in range(len(table)):
        columns = table.sourced_columns(clip, RATE)
        assert (columns["source_filepath"], columns["speaker"]) == (str(path), "Ann")
        with audio.open_clip(table, clip, RATE) as recording:
            expected = whole[round(columns["source_offset"] * RATE) :][: table.lengths[clip]]
            np.testing.assert_array_equal(recording.read(0, recording.samples), expected)
    return len(table)


def test_a_clip_that_is_packed_twice_knows_its_place_in_the_recording(tmp_path, capsys, monkeypatch):
    whole = sound(path := tmp_path / "a.wav", 9)
    source = write(tmp_path / "all.jsonl", {"audio_filepath": "a.wav", "offset": 1.01, "speaker": "Ann"})
    for seconds, clips in ((5, 2), (2, 4)):
        monkeypatch.setattr(pack, "LONGEST_CLIP_SECONDS", seconds)
        write_manifests(capsys, tmp_path / f"{seconds}", source, "--pack", *ALL)
        source = tmp_path / f"{seconds}"
        assert clips_found_in_their_source(source, path, whole) == clips


def test_so_does_speech_that_is_found_before_or_after_packing(speech, tmp_path, capsys):
    (path,) = spliced(speech, tmp_path, 1, 2)
    with audio.open_recording(path, RATE) as recording:
        whole = recording.read(0, recording.samples)
    source = write(tmp_path / "all.jsonl", {"audio_filepath": path, "speaker": "Ann"})
    for name, flag in {"first": "--vad", "second": "--pack", "third": "--vad"}.items():
        write_manifests(capsys, tmp_path / name, source, flag, *ALL)
        source = tmp_path / name
        assert clips_found_in_their_source(source, path, whole) >= 2


def test_two_rows_of_one_file_keep_their_own_columns(tmp_path, capsys):
    sound(tmp_path / "a.wav")
    rows = [{"audio_filepath": "a.wav", "text": name, "typist": name} for name in "xy"]
    write_manifests(capsys, tmp_path / "out", write(tmp_path / "all.jsonl", *rows))
    assert columns_of(tmp_path / "out/train.tsv") == [{"typist": "x"}, {"typist": "y"}]


def test_a_column_that_may_be_the_transcript_is_named(tmp_path, capsys):
    sound(tmp_path / "a.wav")
    write_tar(tmp_path / "a.tar", {"0.wav": (tmp_path / "a.wav").read_bytes(), "0.json": b'{"caption": "hej"}'})
    assert "It has: caption" in write_manifests(capsys, tmp_path / "out", tmp_path / "a.tar")


def test_a_shard_without_columns_gives_its_source(tmp_path):
    sound(tmp_path / "a.wav")
    about = json.dumps({"source": "talks/a.mp3", "offset": 2.5, "duration": 1.0, "lang": None}).encode()
    write_tar(tmp_path / "old.tar", {"0.wav": (tmp_path / "a.wav").read_bytes(), "0.json": about})
    assert columns_of(tmp_path / "old.tar") == [{"source_filepath": "talks/a.mp3", "source_offset": 2.5}]


def test_rows_of_a_tsv_may_be_dropped_and_moved_and_stale_columns_are_set_aside(tmp_path, capsys):
    rows = [{"audio_filepath": f"{name}.wav", "speaker": name} for name in "abc"]
    for row in rows:
        sound(tmp_path / row["audio_filepath"], 0.1)
    write_manifests(capsys, out := tmp_path / "out", write(tmp_path / "all.jsonl", *rows), *ALL)
    assert json_lines(out / "train.columns") == rows
    root, a, _, c = (out / "train.tsv").read_text().splitlines()
    assert columns_of(write(out / "train.tsv", root, c, a)) == [{"speaker": "c"}, {"speaker": "a"}]
    write_manifests(capsys, out, tmp_path / "a.wav", "--force")
    assert columns_of(out) == [{}] and json_lines(out / "train.columns.old") == rows


@pytest.mark.parametrize("asks", [False, True])
def test_a_collater_gets_the_crops_start_and_the_columns_if_its_objective_asks(asks, tmp_path, monkeypatch):
    if asks:
        monkeypatch.setattr(type(micro().section_of("objective")), "needs_columns", True)
    whole = sound(tmp_path / "a.wav", 2)
    row = {"audio_filepath": "a.wav", "offset": 0.5, "duration": 1, "text": "a"}
    fingerprints = set()
    for more in ({}, ANN):
        config = micro(f"data.train={write(tmp_path / 'all.jsonl', row | more)}")
        fingerprints.add((mixture := open_training(config)).fingerprint())
    rows, collater = [], Collater(config)
    collater.kept_layers = rows.extend
    StepReader(mixture, config, collater).read(Step(4000, [MicroBatch([0], [(1,)])]))
    ((waveform, _, _, _, columns, start),) = rows
    assert start > 0 and np.array_equal(waveform, whole[8000 + start :][:4000]) and len(fingerprints) == 1
    if asks:
        assert columns == ANN | {"source_filepath": str(tmp_path / "a.wav"), "source_offset": 0.5}
    else:
        assert not columns and not mixture.tables[0].columns.content
