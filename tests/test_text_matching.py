"""A clip's text is its speech, or the clip is excluded and named. Transcripts that a corpus has are read."""

import os

import pyarrow
import pyarrow.parquet
import pytest

from tests.corpora import RATE, json_lines, sound, write
from tests.helpers import command, micro
from w2v_xla.cli import manifest
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import TableBuilder
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.transcripts import unscorable_clips, untrainable_clips


def write_textgrid(path, intervals, xmin=0, xmax=4, tier="tx"):
    values = [value for start, end, text in intervals for value in (str(start), str(end), f'"{text}"')]
    header = f'"ooTextFile" "TextGrid" {xmin} {xmax} <exists> 1 "IntervalTier" "{tier}" {xmin} {xmax} {len(intervals)}'
    return write(path, header, *values)


def write_cues(path, *cues):
    blocks = (f"00:00:{n / 2:06.3f} --> 00:00:{n / 2 + 0.5:06.3f}\n{text}\n" for n, text in enumerate(cues))
    return write(path, "WEBVTT\n", *blocks)


def read_texts(source, split="train"):
    table = list_clips(str(source), split, Reading(RATE))
    return [table.text(clip) for clip in range(len(table))]


@pytest.fixture
def corpus(tmp_path):
    sound(tmp_path / "corpus/talk.wav", 4)
    return tmp_path / "corpus"


@pytest.mark.parametrize(("xmin", "xmax", "expected_seconds"), [(2, 6, 0.5), (2, 4, 2.5), (2, 3, 2.5), (-1, 3, 3.5)])
def test_textgrid_times_count_from_the_recordings_start(xmin, xmax, expected_seconds, corpus):
    write_textgrid(corpus / "talk.TextGrid", [(2.5, 3, "a")], xmin, xmax)
    assert list_clips(str(corpus), "train", Reading(RATE)).offsets.tolist() == [expected_seconds * RATE]


def test_textgrid_that_fits_no_part_of_its_recording_is_rejected(corpus):
    with pytest.raises(W2vError, match="xmin=2 and xmax=5"):
        read_texts(write_textgrid(corpus / "talk.TextGrid", [(2.5, 3, "a")], 2, 5))


@pytest.mark.parametrize(("duration", "expected"), [(1.5, None), (3.99, "all of it")])
def test_sidecar_belongs_only_to_a_whole_recording(duration, expected, corpus):
    write(corpus / "talk.txt", "all of it")
    source = write(corpus / "rows.jsonl", {"audio_filepath": "talk.wav", "offset": 0, "duration": duration})
    assert read_texts(source) == [expected]


def test_sidecar_is_not_given_to_each_channel(corpus):
    write(corpus / "talk.txt", "both speakers")
    rows = ({"audio_filepath": "talk.wav", "channel_selector": channel} for channel in (0, 1))
    assert read_texts(write(corpus / "rows.jsonl", *rows)) == [None, None]


def test_transcribed_segment_past_the_end_is_excluded(corpus, tmp_path, capsys):
    segments = [(0, 1, "inside"), (2, 2.2, "rounded"), (3, 3, "cut off"), (3.5, 3, None)]
    rows = ({"audio_filepath": "talk.wav", "offset": start, "duration": x, "text": text} for start, x, text in segments)
    status, output = command(capsys, manifest, write(corpus / "rows.jsonl", *rows), "--out", tmp_path / "out")
    assert status == 0 and "rows.jsonl, line 3" in output
    assert read_texts(tmp_path / "out") == ["inside", "rounded", None]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["a b", "a b\n ", "a b\nc", "c", "c\nc", "c"], ["a b", "c", "c"]),
        (["a", "a\nb", "a\nb\nc", "b\nc\nd"], ["a", "b", "c", "d"]),
        (["a", "a b", "a b c", "a b c d"], ["a", "b", "c", "d"]),
        (["no", "no", "no more", "yes"], ["no", "no", "no more", "yes"]),
        (["a\n \nb", "c"], ["a b", "c"]),
    ],
    ids=["redisplayed", "three lines", "growing", "spoken twice", "line of spaces"],
)
def test_each_caption_line_is_read_once(cues, expected, corpus):
    assert read_texts(write_cues(corpus / "talk.vtt", *cues)) == expected


def test_placeholders_are_not_transcripts(corpus):
    placeholders, words = ["%ignore%", "0.", "xxx", "(inaudible)", "[Unintelligible]", "(( ))", "???"], ["0", "null"]
    placeholders += ["(xxx)", "xx", "TODO", "None", "-"]
    words += ["unclear", "None."]
    write_textgrid(corpus / "talk.TextGrid", [(n / 4, n / 4 + 0.25, x) for n, x in enumerate(placeholders + words)])
    assert read_texts(corpus) == words
    rows = ({"audio_filepath": "talk.wav", "text": text} for text in placeholders + words)
    assert read_texts(write(corpus / "rows.jsonl", *rows)) == [None] * len(placeholders) + words


def test_markup_that_hides_speech_excludes_its_clip():
    excluded = ["oui [ça va bien] merci", "et [merci]", "a xxx b", "a (inaudible) b", "[he had a phone]", "[my door]"]
    kept = ["oui [laughter] merci", "a [background noise]", "a [spk] <unk>", "a [: b c]", "a [dog barking]"]
    builder = TableBuilder("rows", "/")
    for index, text in enumerate(excluded + kept):
        builder.add(f"{index}.wav", 4000, text=text)
    mixture = Mixture([builder.build()])
    assert sorted(unscorable_clips(mixture, CtcConfig())) == list(range(len(excluded)))
    assert sorted(untrainable_clips(mixture, micro("objective=ctc"))) == list(range(len(excluded)))
    assert sorted(unscorable_clips(mixture, CtcConfig(keep="[]"))) == [2, 3]


@pytest.mark.parametrize(
    "content",
    [
        "tx\tAnna\t00:00:01.000\t1.0\t00:00:04.000\t4.0\twords",
        "1\n00:00:01,000 --> 00:00:04,000\nwords",
        "1.000000\t4.000000\twords\n\\\t200.000000\t3000.000000",
        "[00:01] words",
        "[0.00s -> 2.00s] words",
        "Speaker 1  0:01\nwords",
        "0:01\nwords\n0:03\nmore",
        "talk 1 0.50 0.25 words",
        "tx\t1000\t4000\twords",
    ],
)
def test_sidecar_with_timestamps_is_named_and_not_read(content, corpus):
    write(corpus / "talk.txt", content)
    table = list_clips(str(corpus), "train", Reading(RATE))
    assert table.text(0) is None and "talk.txt" in table.notes[0]


@pytest.mark.parametrize("text", ["we meet at 10:30 or 11:00", "10:30 is late", "it costs 3.50 or 4.25"])
def test_spoken_times_stay_in_a_sidecar(text, corpus):
    write(corpus / "talk.txt", text)
    assert read_texts(corpus) == [text]


@pytest.mark.parametrize(
    "tier", ["fra", "ger", "sv-SE", "French", "Español", "espanol", "Deutsch", "anglais", "Swahili"]
)
def test_tier_named_after_a_major_language_requires_a_choice(tier, corpus):
    write_textgrid(corpus / "talk.TextGrid", [(0, 1, "a")], tier=tier)
    with pytest.raises(W2vError, match=tier):
        read_texts(corpus)
    assert list_clips(str(corpus), "train", Reading(RATE, tiers=(tier,))).text(0) == "a"


@pytest.mark.parametrize("tier", ["Iban", "sme", "Ben"])
def test_other_single_tier_is_the_transcription(tier, corpus):
    assert read_texts(write_textgrid(corpus / "talk.TextGrid", [(0, 1, "a")], tier=tier)) == ["a"]


def test_tier_choice_that_drops_a_test_recording_fails(tmp_path, capsys):
    for seed, (name, tier) in enumerate({"train/a": "tx", "test/b": "tx", "test/c": "Transcription"}.items()):
        sound(tmp_path / f"corpus/{name}.wav", 1, seed)
        write_textgrid(tmp_path / f"corpus/{name}.TextGrid", [(0, 1, name)], xmax=1, tier=tier)
    corpus = tmp_path / "corpus"
    for expected, sources in ((1, [corpus / "train", "--test", corpus / "test"]), (2, [corpus])):
        status, output = command(capsys, manifest, *sources, "--tier", "tx", "--out", tmp_path / str(expected))
        assert status == expected and "c.TextGrid" in output


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("metadata.csv", ["File Name,Raw Text", "audio/a.wav,one two", 'audio/b.wav,"three, four"']),
        ("transcripts.tsv", ['"a"\t"one two"', '"b"\t"three, four"']),
        ("transcripts.txt", ["a;one two", "b;three, four"]),
        ("transcripts.txt", ["a\tone two", "b\tthree, four"]),
        ("text/transcription.txt", ["a one two", "b three, four"]),
        ("metadata.csv", ["a|One two.|one two", "b|Three, four.|three, four"]),
        ("utt_spk_text.tsv", ["a\ts1\tone two", "b\ts2\tthree, four"]),
        ("list.csv", ["A title", "speaker;path;sentence", "s1;audio/a.wav;one two", "s2;audio/b.wav;three, four"]),
    ],
)
def test_transcript_table_is_read(name, lines, tmp_path):
    for stem in "ab":
        sound(tmp_path / f"audio/{stem}.wav", 0.1)
    write(tmp_path / name, *lines)
    write(tmp_path / "speakers.txt", "a Anna", "b Ben")
    assert read_texts(tmp_path) == ["one two", "three, four"]


def test_transcript_table_prefers_its_own_directory(tmp_path):
    for split in ("train", "dev"):
        sound(tmp_path / f"{split}/a.wav", 0.1)
        write(tmp_path / f"{split}/transcripts.txt", f"a\t{split} words")
    assert (read_texts(tmp_path), read_texts(tmp_path, "valid")) == (["train words"], ["dev words"])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("metadata.tsv", ["file\tspeaker\tplace", "a.wav\tAnna Berg\tNew York", "b.wav\tBen Hall\tSan Jose"]),
        ("transcripts.tsv", ["file\tgender", "a\tfemale", "b\tmale"]),
        ("metadata.txt", ["a female, 34", "b male, 51"]),
        ("transcripts.tsv", ["a\tspeaker_anna\tyes", "b\tspeaker_ben\tno"]),
        ("transcripts.tsv", ["a\tsome words\ttheir translation", "b\tmore words\tanother one"]),
        ("translations/text.txt", ["a the dog", "b the cat"]),
        ("translations.tsv", ["id\ttext", "a\tthe dog", "b\tthe cat"]),
        ("text.fr.txt", ["a le chien", "b le chat"]),
        ("ben/transcripts.txt", ["a one", "b two"]),
        ("transcripts.tsv", ["corpus/audio/a.wav\ta hypothesis", "corpus/audio/b.wav\t"]),
    ],
)
def test_table_that_may_not_be_a_persons_transcripts_is_named_and_not_read(name, lines, tmp_path):
    for stem in "ab":
        sound(tmp_path / f"corpus/audio/{stem}.wav", 0.1)
    write(tmp_path / "corpus" / name, *lines)
    table = list_clips(str(tmp_path / "corpus"), "train", Reading(RATE))
    assert not table.has_text.any() and name in " ".join(table.notes)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("transcripts.txt", ["/moved/anna/a.wav|one", "carl/b.wav|two"]),
        ("anna/transcripts.txt", ["a one", "b two"]),
        ("text/anna/transcripts.txt", ["a one", "b two"]),
    ],
)
def test_table_row_does_not_label_another_directorys_file(name, lines, tmp_path):
    for stem in ("anna/a", "ben/b"):
        sound(tmp_path / f"{stem}.wav", 0.1)
    write(tmp_path / name, *lines)
    assert read_texts(tmp_path) == ["one", None]


def test_transcript_table_with_an_unquoted_separator_is_rejected(tmp_path):
    for stem in "ab":
        sound(tmp_path / f"{stem}.wav", 0.1)
    write(tmp_path / "transcripts.csv", "a,one two, three", "b,four five")
    with pytest.raises(W2vError, match="line 2"):
        read_texts(tmp_path)


@pytest.mark.parametrize("directory", ["data/{}", "data"])
def test_kaldi_files_may_have_a_prefix(directory, tmp_path):
    for split in ("train", "test"):
        sound(tmp_path / f"clone/data/wav/{split[1]}.wav", 0.1)
        prefix = f"clone/{directory.format(split)}/{split}_"
        write(tmp_path / f"{prefix}wav.scp", f"u\tasr_iban/data/wav/{split[1]}.wav")
        write(tmp_path / f"{prefix}text", f"u {split} words")
    for source in (tmp_path / "clone", tmp_path / "clone/data"):
        assert (read_texts(source), read_texts(source, "test")) == (["train words"], ["test words"])
    table = list_clips(str(tmp_path / f"{prefix}text"), None, Reading(RATE))
    assert (table.path(0), table.text(0)) == (str(tmp_path / "clone/data/wav/e.wav"), "test words")


def test_parquet_audio_may_have_only_a_path(corpus, tmp_path, capsys):
    pyarrow.parquet.write_table(pyarrow.table({"audio": [{"path": "talk.wav"}], "text": ["a"]}), corpus / "a.parquet")
    assert command(capsys, manifest, corpus / "a.parquet", "--pack", "--out", tmp_path / "out")[0] == 0
    assert read_texts(tmp_path / "out") == ["a"]


@pytest.mark.parametrize("pattern", ["*.wav", "*.TextGrid"])
def test_file_arguments_are_one_corpus_and_their_directory_is_listed_once(pattern, tmp_path, capsys, monkeypatch):
    for index in range(11):
        sound(tmp_path / f"clips/{index}.wav", 0.3, index)
        write_textgrid(tmp_path / f"clips/{index}.TextGrid", [(0, 0.1, f"n{index}")], xmax=0.3)
    listed, list_directory = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or list_directory(path))
    first, *files, _ = sorted(tmp_path.glob(f"clips/{pattern}"))
    arguments = (first, *files, "--test", first, "--valid-fraction", 0.2, "--out", out := tmp_path / "out")
    assert command(capsys, manifest, *arguments)[0] == 0
    assert [len(json_lines(out / f"{split}.jsonl")) for split in ("train", "valid", "test")] == [7, 2, 1]
    assert listed.count(str(tmp_path / "clips")) <= 3
