"""Who wrote a row's text is kept through every format, and a model's text is never a reference."""

import json

import pytest

from tests.corpora import RATE, json_lines, sound, write
from tests.helpers import command
from w2v_xla.cli import manifest
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.mixture import Mixture
from w2v_xla.drafts.draft import Draft, plain_text
from w2v_xla.drafts.elan import eaf
from w2v_xla.drafts.subtitles import vtt
from w2v_xla.drafts.textgrid import textgrid
from w2v_xla.errors import W2vError
from w2v_xla.inference.transcripts import Utterance, Word
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.transcripts import unscorable_clips
from w2v_xla.outputs import OutputWriter, Provenance

FORMATTERS = {".eaf": eaf, ".TextGrid": textgrid, ".vtt": vtt, ".txt": plain_text}
HYPOTHESES = ("ona tuva", "mira keso")


def write_output(path, content, command_name="w2v-transcribe", text_source="model", texts=()):
    OutputWriter(command_name).write_bytes(str(path), content.encode(), Provenance(text_source, texts=texts))
    return path


def write_draft(path, recording, speakers=(None, None), starts=(0, 2), text_source="model"):
    """Write HYPOTHESES as a draft of `recording`, in the format of the suffix of `path`."""
    utterances = []
    for speaker, start, text in zip(speakers, starts, HYPOTHESES):
        words = (Word(word, start + n / 2, start + n / 2 + 0.5, 0.9) for n, word in enumerate(text.split()))
        utterances.append((speaker, Utterance(text, start, start + 1, tuple(words))))
    content = FORMATTERS[path.suffix](Draft(str(path), str(recording), 4, utterances))
    return write_output(path, content, text_source=text_source, texts=[*HYPOTHESES, *" ".join(HYPOTHESES).split()])


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def read_rows(source, split="train", **options):
    table = list_clips(str(source), split, Reading(RATE, **options))
    return [(table.text(clip), table[clip].text_source) for clip in range(len(table))]


def write_listing(directory, count=2, **fields):
    rows = []
    for index in range(count):
        sound(path := directory.parent / f"{directory.name}-audio/{index}.wav", 0.3, seed=50 + index)
        rows.append({"audio_filepath": str(path), "offset": 0, "duration": 0.3, "text": f"guess {index}", **fields})
    return write(directory / "train.jsonl", *rows)


def write_transcribed_clips(directory, count=2, seed=0):
    for index in range(count):
        sound(directory / f"{index}.wav", 0.3, seed + index)
        write(directory / f"{index}.txt", f"truth {seed + index}")
    return directory


@pytest.fixture
def recording(tmp_path):
    sound(tmp_path / "corpus/talk.wav", 4)
    return tmp_path / "corpus/talk.wav"


@pytest.mark.parametrize("fields", [{"text_source": "model"}, {"confidence": 0.9, "words": []}], ids=["new", "0.3"])
def test_pseudo_labels_stay_marked_in_manifests_and_shards(fields, tmp_path, capsys):
    listing, clips = write_listing(tmp_path / "heard", **fields), write_transcribed_clips(tmp_path / "clips")
    arguments = (listing, clips, "--valid-fraction", 0.9)
    assert command(capsys, manifest, *arguments, "--out", tmp_path / "plain")[0] == 0
    assert command(capsys, manifest, tmp_path / "plain", "--pack", "--out", tmp_path / "packed")[0] == 0
    shards = sorted(tmp_path.glob("packed/train-*.tar"))
    for sources in ([tmp_path / "plain"], [tmp_path / "packed"], shards):
        rows = [row for source in sources for row in read_rows(source)]
        assert rows[:2] == [("guess 0", "model"), ("guess 1", "model")] and rows[2][1] == "person"
    assert [text_source for _, text_source in read_rows(tmp_path / "packed", "valid")] == ["person"]


def test_pseudo_labels_stay_marked_in_a_copied_fairseq_subset(tmp_path, capsys):
    listing, out = write_listing(tmp_path / "heard", text_source="model"), tmp_path / "packed"
    assert command(capsys, manifest, listing, "--pack", "--valid-fraction", 0, "--out", out)[0] == 0
    (out / "subset.tsv").write_bytes((out / "train.tsv").read_bytes())
    write(out / "subset.wrd", "GUESS 0", "corrected")
    assert read_rows(out / "subset.tsv") == [("GUESS 0", "model"), ("corrected", "person")]


def test_foreign_text_source_column_is_an_ordinary_column(tmp_path):
    table = list_clips(
        str(write_listing(tmp_path / "a", text_source="wikipedia")), "train", Reading(RATE, columns=True)
    )
    assert not table.is_pseudo_label.any() and table[0].columns == {"text_source": "wikipedia"}


@pytest.mark.parametrize("way", ["speaker", "time"])
def test_validation_within_recordings_takes_no_pseudo_label(way, recording, tmp_path, capsys):
    sources = ["person", "person", "model", "model"]
    rows = (
        {
            "audio_filepath": "talk.wav",
            "offset": n,
            "duration": 1,
            "text": "a",
            "speaker": "AB"[n % 2],
            "text_source": x,
        }
        for n, x in enumerate(sources)
    )
    source = write(recording.parent / "all.jsonl", *rows)
    out = tmp_path / "out"
    assert command(capsys, manifest, source, "--valid-by", way, "--out", out)[0] == 0
    (valid,), train = json_lines(out / "valid.jsonl"), json_lines(out / "train.jsonl")
    assert valid["offset"] < 2 and len(train) == (2 if way == "speaker" else 3)
    assert way == "time" or valid["speaker"] not in {row["speaker"] for row in train}


def test_held_out_pseudo_labels_are_rejected_unless_reviewed(tmp_path, capsys):
    listing, clips = write_listing(tmp_path / "heard", text_source="model"), write_transcribed_clips(tmp_path / "clips")
    with pytest.raises(W2vError, match=r"train\.jsonl, line 1"):
        unscorable_clips(Mixture([list_clips(str(listing), None, Reading(RATE))]), CtcConfig())
    arguments = (clips, "--test", listing, "--out", out := tmp_path / "out")
    status, output = command(capsys, manifest, *arguments)
    assert status == 2 and str(listing) in output and not list(out.glob("test.*"))
    assert command(capsys, manifest, *arguments, "--reviewed", listing.parent)[0] == 0
    assert read_rows(out, "test") == [("guess 0", "person"), ("guess 1", "person")]


def test_outputs_do_not_replace_the_corpus_that_they_are_in(tmp_path):
    corpus = write_transcribed_clips(tmp_path / "corpus")
    row = json.dumps({"audio_filepath": str(corpus / "0.wav"), "text": "guess"})
    write_output(corpus / "clips.jsonl", row, "w2v-eval", None)
    write_output(corpus / "train.jsonl", row)
    write_output(corpus / "lm/lm.arpa", "", "w2v-lm", None)
    assert read_rows(corpus) == [("truth 0", "person"), ("truth 1", "person")]
    assert not list_clips(str(corpus), "train", Reading(RATE)).passed_over
    assert len(read_rows(corpus / "clips.jsonl")) == 1
    write_output(tmp_path / "errors/clips.jsonl", row, "w2v-eval", None)
    with pytest.raises(W2vError, match=r"clips\.jsonl"):
        read_rows(tmp_path / "errors")


def test_listing_beside_untranscribed_audio_is_read_only_for_its_text(recording):
    row = {"audio_filepath": str(recording), "offset": 1, "duration": 1, "text": "guess", "text_source": "model"}
    write_output(recording.parent / "train.jsonl", json.dumps(row))
    assert read_rows(recording.parent) == [("guess", "model")]
    assert not list_clips(str(recording.parent), "train", Reading(RATE, transcripts=False)).has_segments


@pytest.mark.parametrize("suffix", FORMATTERS)
def test_draft_is_read_once_corrected(suffix, recording):
    draft, corpus = write_draft(recording.with_suffix(suffix), recording), recording.parent
    assert read_rows(corpus) == [(None, "person")]
    draft.write_bytes(draft.read_bytes().replace(b"\n", b"\r\n"))  # An editor saved it again.
    assert read_rows(corpus) == [(None, "person")]
    assert str(draft) in list_clips(str(corpus), "train", Reading(RATE)).notes[0]
    assert {source for text, source in read_rows(corpus, reviewed=frozenset({str(draft)})) if text} == {"person"}
    replace_text(draft, "ona tuva", "ona duva")
    expected = [("ona duva", "person"), ("mira keso", "model")]
    assert read_rows(corpus) == ([("ona duva mira keso", "model")] if suffix == ".txt" else expected)


@pytest.mark.parametrize("content", ["ona\ntuva mira keso", "Ona, tuva.\nMIRA KESO?"])
def test_reformatted_text_draft_is_uncorrected(content, recording):
    write_draft(recording.with_suffix(".txt"), recording).write_text(content)
    assert read_rows(recording.parent) == [(None, "person")]


@pytest.mark.parametrize(
    ("content", "expected"), [("a b x d e f", "model"), ("a b\nx d\ne f", "model"), ("a b x\nd e f g", "person")]
)
def test_uncorrected_utterance_is_found_across_line_breaks(content, expected, recording):
    write_output(recording.with_suffix(".txt"), "a b c\nd e f", texts=["a b c", "d e f"]).write_text(content)
    assert read_rows(recording.parent) == [(" ".join(content.split()), expected)]


@pytest.mark.parametrize("directory", ["corpus", "drafts"])
@pytest.mark.parametrize("is_copy", [True, False])
def test_lab_file_is_a_draft_only_if_it_came_after_the_draft(is_copy, directory, recording, tmp_path):
    if not is_copy:
        write(recording.with_suffix(".lab"), "words")
    provenance = Provenance("model", recording=str(recording), texts=["words"])
    OutputWriter("w2v-transcribe").write_bytes(str(tmp_path / directory / "talk.txt"), b"words\n", provenance)
    write(recording.with_suffix(".lab"), "words")
    assert read_rows(recording.parent) == [(None if is_copy else "words", "person")]


@pytest.mark.parametrize(("suffix", "text_source"), [(".txt", "model"), (".eaf", "model"), (".eaf", "aligner")])
def test_draft_never_outranks_a_persons_annotation(suffix, text_source, recording):
    draft = write_draft(recording.with_suffix(suffix), recording, text_source=text_source)
    if suffix == ".txt":
        replace_text(draft, "ona tuva", "ona duva")
    write(recording.with_suffix(".srt"), "1", "00:00:00,000 --> 00:00:03,000", "the truth")
    assert read_rows(recording.parent) == [("the truth", "person")]


def test_aligner_draft_is_a_reference(recording):
    write_draft(recording.with_suffix(".eaf"), recording, text_source="aligner")
    assert read_rows(recording.parent) == [(text, "aligner") for text in HYPOTHESES]


def test_uncorrected_drafts_are_excluded_from_training_and_fail_a_test_split(tmp_path, capsys):
    drafts = []
    for index in range(3):
        sound(path := tmp_path / f"audio/{index}.wav", 4, index)
        drafts.append(write_draft(tmp_path / f"drafts/{index}.eaf", path))
    for text in HYPOTHESES:
        replace_text(drafts[0], text, f"{text} ja")
    for name, sources in (("directory", [tmp_path / "drafts"]), ("files", drafts)):
        status, output = command(capsys, manifest, *sources, "--out", tmp_path / name)
        assert status == 0 and "2 drafts" in output
        assert read_rows(tmp_path / name) == [(f"{text} ja", "person") for text in HYPOTHESES]
    assert command(capsys, manifest, "--test", tmp_path / "drafts", "--out", tmp_path / "scored")[0] == 1


@pytest.mark.parametrize(("suffix", "field"), [(".eaf", ">{}<"), (".TextGrid", '"{}"')])
def test_word_tier_corrections_are_used(suffix, field, recording):
    draft = write_draft(recording.with_suffix(suffix), recording)
    replace_text(draft, field.format("tuva"), field.format("tuv"))
    assert read_rows(draft) == [("ona tuv", "person"), ("mira keso", "model")]
    replace_text(draft, field.format("ona tuva"), field.format("ona duva"))
    with pytest.raises(W2vError, match="'tuv'"):
        read_rows(draft)


@pytest.mark.parametrize("suffix", [".eaf", ".TextGrid", ".vtt"])
def test_draft_keeps_its_channels(suffix, tmp_path):
    sound(recording := tmp_path / "call.wav", 4, channels=2)
    speakers = ("channel 0", "Anna (channel 1)")
    draft = write_draft(recording.with_suffix(suffix), recording, speakers, (0, 0), "aligner")
    table = list_clips(str(draft), "train", Reading(RATE))
    assert [table.name(clip) for clip in range(2)] == ["call.wav#channel=0", "call.wav#channel=1"]
    assert table[1].columns["speaker"] == "Anna"


@pytest.mark.parametrize("speakers", [("Anna", "Anna"), ("Speaker #1", "Speaker #2"), (None, None)])
def test_overflow_tier_number_is_not_part_of_a_speaker(speakers, recording):
    draft = write_draft(recording.with_suffix(".TextGrid"), recording, speakers, (0, 0.5), "aligner")
    table = list_clips(str(draft), "train", Reading(RATE))
    expected = speakers if speakers[0] else ("utterances", "utterances@#2")
    assert tuple(table[clip].columns.get("speaker") for clip in range(2)) == expected
