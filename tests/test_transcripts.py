"""A transcript is read wherever its format keeps it, as the format's own tools would read it."""

import json
import math

import lhotse
import pyarrow.parquet
import pytest

from tests.corpora import RATE, assert_clips, clips_of, json_lines, sound, write, write_tar
from tests.test_manifest_formats import refusal, save_again, saved_as, write_manifests
from w2v_xla import W2vError

pytestmark = pytest.mark.filterwarnings("ignore:::lhotse")


def texts_of(source):
    return [text for _, text, _ in clips_of(source)]


@saved_as
def test_files_beside_the_audio(tmp_path, saving):
    folder = tmp_path / "audio"
    beside = {"a.wav": "a.txt", "b.1.flac": "b.1.lab", "c.wav": "c.wav.txt", "D.WAV": "d.TXT", "é.wav": "e\u0301.txt"}
    for audio, text in beside.items():
        sound(folder / audio)
        save_again(saving, write(folder / text, f"Två ord {audio[0].lower()}", "och fler"))
    sound(folder / "f.wav")
    expected = [f"Två ord {name} och fler" if name != "f" else None for name in "dabcfé"]
    assert texts_of(folder) == expected and texts_of(folder / "a.wav") == expected[1:2]
    assert texts_of(write(tmp_path / "list.tsv", "audio", "a.wav\t16000", "f.wav\t16000")) == [expected[1], None]


def test_a_suffix_is_chosen_where_two_files_differ(tmp_path, capsys):
    sound(tmp_path / "audio/a.wav")
    for suffix in ("txt", "lab", "mb"):
        write(tmp_path / f"audio/a.{suffix}", suffix)
    assert "--text-suffix" in refusal(capsys, tmp_path, tmp_path / "audio")
    assert "Left out" not in write_manifests(capsys, tmp_path / "out", tmp_path / "audio", "--text-suffix", "mb")
    assert (tmp_path / "out/train.wrd").read_text() == "mb\n"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["0 16000 She had."], "She had."),
        (["0 5000000 sh", "5000000 10000000 iy"], "sh iy"),
        (["0.25\t0.5\tfirst", "0.75\t1.0\tsecond"], None),
        (["0 1 2 go"], "0 1 2 go"),
    ],
)
def test_times_are_never_taken_for_words(lines, expected, tmp_path):
    sound(tmp_path / "a.wav")
    write(tmp_path / "a.txt", *lines)
    assert texts_of(tmp_path) == [expected]


@saved_as
@pytest.mark.parametrize("separator", ",;\t")
def test_a_hugging_face_audio_folder(tmp_path, separator, saving):
    clips = [
        (sound(tmp_path / f"data/{name}.wav", seed=n), text)
        for n, (name, text) in enumerate({"a": 'Hej, "du"; då', "b": None}.items())
    ]
    lines = ["Exported today", "file_name|Transcription|", 'data\\a.wav|"Hej, ""du""; då"|', "||", "data/b.wav"]
    save_again(saving, write(tmp_path / "metadata.csv", *(line.replace("|", separator) for line in lines)))
    assert_clips(tmp_path, clips)
    assert_clips(tmp_path / "metadata.csv", clips)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.wav,one, two", "line 2: it has 3 cells"),
        ('a.wav,"never closed\nb.wav,so" it goes', "line 2: "),
        ('a.wav,"never closed\nb.wav,until here"', "line 2: a quote that is not closed"),
        ("a.wav,one\na.wav,two", "line 3: "),
    ],
)
def test_a_table_that_was_saved_out_of_shape(line, message, tmp_path, capsys):
    sound(tmp_path / "audio/a.wav")
    write(tmp_path / "audio/metadata.csv", "file_name,text", line)
    assert f"metadata.csv, {message}" in refusal(capsys, tmp_path, tmp_path / "audio")


def test_nemos_other_keys_and_its_rows_to_skip(tmp_path, caplog):
    for name in "abcd":
        sound(tmp_path / f"{name}.wav")
    write(tmp_path / "texts/b.said", "in a file")
    rows = [{"normalized_text": "normal"}, {"text_filepath": "texts/b.said"}, {"text": math.nan}, {"_skipme": "noise"}]
    manifest = write(
        tmp_path / "all.jsonl", *({"audio_filepath": f"{name}.wav"} | row for name, row in zip("abcd", rows))
    )
    assert texts_of(manifest) == ["normal", "in a file", None]
    assert texts_of(write(manifest, {"audio_filepath": "a.wav", "utterance": "here"})) == [None]
    assert "It has: audio_filepath, utterance" in caplog.text


def test_members_of_tar_files(tmp_path):
    samples = sound(tmp_path / "a.flac")
    audio = (tmp_path / "a.flac").read_bytes()
    write_tar(tmp_path / "web.tar", {"u.audio.flac": audio, "u.transcript.txt": b"said", "u.json": b'{"lang": "fi"}'})
    assert_clips(tmp_path / "web.tar", [(samples, "said", "fi")])
    write_tar(tmp_path / "nemo/audio_0.tar", {"_data_a.flac": audio})  # As --force_codec leaves it.
    assert_clips(write(tmp_path / "nemo/tarred.json", {"audio_filepath": "_data_a.wav", "text": "x"}), [(samples, "x")])


def test_fairseqs_labels_in_capitals_and_phones_in_a_ltr(tmp_path):
    sound(tmp_path / "a.wav")
    manifest, labels = write(tmp_path / "train.tsv", ".", "a.wav\t16000"), write(tmp_path / "train.WRD", "said")
    assert texts_of(manifest) == ["said"]
    write(labels.rename(tmp_path / "train.ltr"), "sh iy |")
    with pytest.raises(W2vError, match="line 1: 'sh' is more than a letter"):
        texts_of(manifest)


def test_parquets_raw_text_and_class_labels(tmp_path, capsys):
    sound(tmp_path / "a.flac")
    rows = [{"audio": {"bytes": (tmp_path / "a.flac").read_bytes()}, "raw_text": "Ciao", "language": n} for n in (2, 0)]
    info = {"info": {"features": {"language": {"names": ["lij", "sc", "vec"], "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(info)})
    pyarrow.parquet.write_table(table, tmp_path / "all.parquet")
    write_manifests(capsys, tmp_path / "out", tmp_path / "all.parquet", "--pack", "--valid-fraction", 0)
    assert [(row["text"], row["lang"]) for row in json_lines(tmp_path / "out/train.jsonl")] == [
        ("Ciao", "vec"),
        ("Ciao", "lij"),
    ]


def test_lhotses_trimmed_cuts_give_each_supervision_once(tmp_path):
    talk, spans = sound(tmp_path / "talk.wav", 4), [(0, 2), (0.5, 0.5), (1.5, 2)]
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording.from_file(tmp_path / "talk.wav")])
    segments = (lhotse.SupervisionSegment(f"s{n}", "talk", *span, text=f"t{n}") for n, span in enumerate(spans))
    cuts = lhotse.CutSet.from_manifests(recordings, lhotse.SupervisionSet.from_segments(segments))
    cuts.trim_to_supervisions().to_file(tmp_path / "cuts.jsonl")
    expected = [
        (talk[int(start * RATE) : int((start + seconds) * RATE)], f"t{n}") for n, (start, seconds) in enumerate(spans)
    ]
    assert_clips(tmp_path / "cuts.jsonl", expected)
