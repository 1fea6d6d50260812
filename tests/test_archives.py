"""Lhotse's manifests, tar files and parquet. Lhotse and WebDataset themselves write what is read here."""

import gzip
import json
import sys
import tarfile

import lhotse
import pyarrow.parquet
import pytest
import webdataset
from lhotse.audio import AudioSource

from tests.corpora import RATE, assert_clips, sound, write, write_tar
from tests.helpers import command
from tests.test_manifest_formats import refusal, write_manifests
from w2v_xla.cli import manifest
from w2v_xla.data.decoders import ranges

pytestmark = pytest.mark.filterwarnings("ignore:::lhotse")


@pytest.fixture
def supervised(tmp_path):
    talk, call = sound(tmp_path / "audio/talk.flac", 3), sound(tmp_path / "audio/call.wav", 2, seed=1, channels=2)
    recordings = lhotse.RecordingSet.from_recordings(map(lhotse.Recording.from_file, sorted(tmp_path.glob("audio/*"))))
    rows = [("call", 0.5, 1, 1, "yks", "fi"), ("talk", 0.25, 1, 0, "üks", "et"), ("talk", 2, 0.5, 0, "kaks", "et")]
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"s{n}", *row[:4], text=row[4], language=row[5]) for n, row in enumerate(rows)
    )
    parts = [call[8_000:24_000, 1], talk[4_000:20_000], talk[32_000:40_000]]
    return recordings, supervisions, [(part, *row[4:]) for part, row in zip(parts, rows)]


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".json.gz", ".jsonl.gz"])
def test_lhotses_cuts_and_its_two_files(supervised, tmp_path, capsys, suffix):
    recordings, supervisions, clips = supervised
    cuts, folder = lhotse.CutSet.from_manifests(recordings, supervisions), tmp_path / "manifests"
    folder.mkdir()
    cuts.to_file(tmp_path / f"long{suffix}")
    cuts.trim_to_supervisions().to_file(tmp_path / f"trimmed{suffix}")
    recordings.to_file(folder / f"x_recordings_train{suffix}")
    supervisions.to_file(folder / f"x_supervisions_train{suffix}")
    for source in (tmp_path / f"long{suffix}", tmp_path / f"trimmed{suffix}", folder, *folder.iterdir()):
        assert_clips(source, clips)
    write_manifests(capsys, tmp_path / "out", *folder.iterdir(), "--valid-fraction", 0)
    assert_clips(tmp_path / "out", clips)


def test_lhotse_without_supervisions_or_without_recordings(supervised, tmp_path, capsys):
    recordings, supervisions, _ = supervised
    recordings.to_file(tmp_path / "recordings.jsonl")
    assert_clips(tmp_path / "recordings.jsonl", [(each.load_audio().mean(0), None) for each in recordings])
    windows = recordings["talk"].to_cut().cut_into_windows(2).to_eager()
    windows.to_file(tmp_path / "cuts.jsonl")
    assert_clips(tmp_path / "cuts.jsonl", [(cut.load_audio()[0], None) for cut in windows])
    supervisions.to_file(tmp_path / "other_supervisions.jsonl")
    assert "which name no audio" in refusal(capsys, tmp_path, tmp_path / "other_supervisions.jsonl")


def test_a_supervision_that_sticks_out_of_its_cut_loses_its_words(supervised, tmp_path):
    recordings, supervisions, clips = supervised
    cut = lhotse.CutSet.from_manifests(recordings, supervisions)[1].truncate(offset=1)
    lhotse.CutSet.from_cuts([cut]).to_file(tmp_path / "cuts.jsonl")
    assert_clips(tmp_path / "cuts.jsonl", [clips[2], (clips[1][0][12_000:], None, "et")])


def test_what_lhotse_would_compute_or_run_is_left_out_by_name(supervised, tmp_path, caplog):
    talk, mark = supervised[0]["talk"], tmp_path / "ran"

    def from_command(name, call):
        return lhotse.Recording(name, [AudioSource("command", [0], call)], RATE, 3 * RATE, 3).to_cut()

    plain, cut = from_command("plain", f"flac -cds {tmp_path}/audio/talk.flac"), talk.to_cut()
    others = [from_command("shell", f"touch {mark}"), cut.perturb_speed(1.1), cut.pad(5).with_id("padded")]
    lhotse.CutSet.from_cuts([plain, *others, cut.with_id("a"), cut.with_id("b")]).to_file(tmp_path / "cuts.jsonl")
    assert_clips(tmp_path / "cuts.jsonl", [(talk.load_audio()[0], None)] * 3)
    for name, line, cause in [("shell", 2, "the command"), ("talk_sp1.1", 3, "Speed"), ("padded", 4, "MixedCut")]:
        message = next(each for each in caplog.messages if each.startswith(f"Left out {name} ("))
        assert f"cuts.jsonl, line {line})" in message and cause in message
    assert not mark.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cut: cut.pop("duration"), "it lacks the key 'duration'"),
        (lambda cut: cut.update(recording="talk.flac"), "a value is not of the kind"),
        (lambda cut: cut.update(start=-1), "start must be a number of seconds"),
    ],
)
def test_a_bad_line_of_lhotses_is_named(supervised, tmp_path, capsys, change, message):
    good, bad = (supervised[0]["talk"].to_cut().to_dict() for _ in range(2))
    change(bad)
    assert f"cuts.jsonl, line 2: {message}" in refusal(capsys, tmp_path, write(tmp_path / "cuts.jsonl", good, bad))


def test_lhotses_shar_and_its_pointers(supervised, tmp_path):
    recordings, supervisions, clips = supervised
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions).trim_to_supervisions()
    (shar := tmp_path / "shar").mkdir()
    cuts.to_shar(shar, fields={"recording": "wav"}, shard_size=2)
    assert_clips(shar, clips)
    cut = json.loads(gzip.decompress((shar / "cuts.000000.jsonl.gz").read_bytes()).splitlines()[1])
    with tarfile.open(shar / "recording.000000.tar") as archive:
        start = archive.getmember(f"{cut['id']}.wav").offset
    cut["recording"]["sources"][0] |= {"type": "shar_ptr", "source": f"{shar}/recording.000000.tar?o={start}&e=99999"}
    assert_clips(write(tmp_path / "pointers.jsonl", cut), clips[1:2])


@pytest.fixture
def members(tmp_path):
    """The samples and the bytes of three files."""
    paths = [tmp_path / "loose" / name for name in ("0.flac", "1.wav", "2.flac")]
    return [(sound(path, seed=seed), path.read_bytes()) for seed, path in enumerate(paths)]


def test_webdatasets_shards_and_their_splits(members, tmp_path, capsys):
    samples = {
        "train-0000": {"__key__": "a/0", "flac": members[0][1], "txt": "zéro\n", "json": {"language": "fr"}},
        "train-0001": {"__key__": "1", "audio.wav": members[1][1], "json": {"text": "one", "lang": "en"}},
        "dev-0000": {"__key__": "2", "flac": members[2][1], "cls": 3},
    }
    (folder := tmp_path / "shards").mkdir()
    for name, sample in samples.items():
        with webdataset.TarWriter(str(folder / f"{name}.tar")) as writer:
            writer.write(sample)
    clips = [(members[0][0], "zéro", "fr"), (members[1][0], "one", "en")]
    write_manifests(capsys, tmp_path / "out", *sorted(folder.iterdir()))
    for source in (folder, tmp_path / "out"):
        assert_clips(source, clips)
        assert_clips(source, [(members[2][0], None, None)], "valid")


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("largest_read", [ranges.MAX_BYTES, 100])
def test_a_folder_that_was_put_in_a_tar_file(members, tmp_path, monkeypatch, form, largest_read):
    monkeypatch.setattr(ranges, "MAX_BYTES", largest_read)
    deep = "./" + "a long name/" * 20
    files = {f"{deep}._1.flac": b"\0\5", f"{deep}1.flac": members[0][1], f"{deep}1.trans.txt": b"1 ONE\r\n"}
    files |= {"é.v2.txt": "deux".encode("utf-16"), "é.v2.wav": members[1][1]}
    assert_clips(write_tar(tmp_path / "all.tar", files, format=form), [(members[0][0], "ONE"), (members[1][0], "deux")])


@pytest.mark.parametrize("shard_ids", [True, False])
def test_nemos_tarred_manifest(members, tmp_path, caplog, shard_ids):
    for shard in (0, 1):
        write_tar(tmp_path / f"tarred/audio_{shard}.tar", {f"_data_{shard}.flac": members[2 * shard][1]})
    rows = [
        {"audio_filepath": "_data_0.flac", "duration": 0.5, "text": "a"},
        {"audio_filepath": "_data_0-sub1.flac", "offset": 0.5, "duration": 0.5, "text": "b"},
        {"audio_filepath": "_data_1.flac", "duration": 1, "text": "c"},
        {"audio_filepath": "_data_9.flac", "duration": 1},
    ]
    write(
        tmp_path / "tarred/tarred_audio_manifest.json", *(row | {"shard_id": 0} if shard_ids else row for row in rows)
    )
    assert_clips(tmp_path / "tarred", [(members[0][0][:8000], "a"), (members[0][0][8000:], "b"), (members[2][0], "c")])
    assert "_data_9.flac (" in caplog.text and "line 4): none of the tar files holds it" in caplog.text


def test_tar_files_that_cannot_be_used_say_why(members, tmp_path, capsys):
    whole = write_tar(tmp_path / "whole.tar", {"0.flac": members[0][1], "2.flac": members[2][1]}).read_bytes()
    second = whole.index(b"2.flac")
    for name, content, message in [
        ("in a member.tar", whole[: second + 2000], "not a whole tar file"),
        ("between members.tar", whole[:second], "not a whole tar file"),
        ("a header.tar", whole[:second] + b"x" + whole[second + 1 :], "not a whole tar file"),
        ("a.tar.gz", gzip.compress(whole), "Unpack it first"),
        ("gzipped.tar", gzip.compress(whole), "Unpack it first"),
        ("text.tar", write_tar(tmp_path / "t.tar", {"a.txt": b"a"}).read_bytes(), "holds no audio files"),
    ]:
        (tmp_path / name).write_bytes(content)
        printed = refusal(capsys, tmp_path, tmp_path / name)
        assert name in printed and message in printed


def write_parquet(path, audio, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    pyarrow.parquet.write_table(pyarrow.table({"audio": pyarrow.array(audio, kind), **columns}), path, row_group_size=2)


@pytest.mark.parametrize("column", ["text", "sentence", "transcription"])
def test_parquet_is_packed_with_its_splits(members, tmp_path, capsys, column):
    cells = [{"bytes": content, "path": "../../a.flac"} for _, content in members]
    cells[1:2] = [{"bytes": None, "path": str(tmp_path / "loose/1.wav")}, {"bytes": b"not audio"}, None]
    write_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet", cells, **{column: list("abxyc")}, id=range(5))
    held_out = sound(path := tmp_path / "v.flac", seed=9)
    cells = [{"bytes": path.read_bytes(), "path": "v.flac"}]
    write_parquet(tmp_path / "hub/data/validation-00000-of-00001.parquet", cells, **{column: ["v"]})
    assert "--pack" in refusal(capsys, tmp_path, tmp_path / "hub")
    printed = write_manifests(capsys, tmp_path / "out", tmp_path / "hub", "--pack")
    assert "parquet#row=2 (" in printed and "2 left out" in printed
    assert_clips(tmp_path / "out", [(samples, text) for (samples, _), text in zip(members, "abc")])
    assert_clips(tmp_path / "out", [(held_out, "v")], "valid")


def test_parquet_that_cannot_be_used_says_why(members, tmp_path, capsys, monkeypatch):
    def error_of(name):
        status, printed = command(capsys, manifest, tmp_path / name, "--out", tmp_path / "out", "--pack")
        assert status == 2 and name in printed
        return printed

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "ids": [[1]]}), tmp_path / "text.parquet")
    assert "text (string), ids (list" in error_of("text.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "text.parquet").read_bytes()[:-30])
    assert "damaged or cut short" in error_of("cut.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install '.[parquet]'" in error_of("text.parquet")


def test_shards_can_be_listed_in_their_own_folder(members, tmp_path, capsys):
    for name, (_, content) in zip(("train-000000", "dev-0"), members[::2]):
        write_tar(tmp_path / f"shards/{name}.tar", {"a.flac": content})
    for _ in range(2):
        write_manifests(capsys, tmp_path / "shards", tmp_path / "shards", "--force")
        assert_clips(tmp_path / "shards/train.tsv", [(members[0][0], None)])
