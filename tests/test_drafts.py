"""What w2v-transcribe writes with --out, in other people's readers and in ours."""

import html
import itertools
import json
import logging
import math
import shutil
import subprocess
import types
from xml.etree import ElementTree

import numpy as np
import pympi
import pysubs2
import pytest
import soundfile
import torch
import webvtt
from praatio import textgrid

from tests.helpers import command, ctc_config
from tests.spoken import FRAMES, SYMBOLS, record, sentences
from w2v_xla import load_model, progress, train
from w2v_xla.cli import lm, manifest, transcribe
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.sources import open_data
from w2v_xla.drafts import SUFFIXES, listen
from w2v_xla.drafts.draft import Draft
from w2v_xla.drafts.elan import eaf
from w2v_xla.inference.confidence import log_confidences
from w2v_xla.inference.pauses import at_pauses
from w2v_xla.outputs import find_output

LINES = ["good morning", 'a <b> &amp; "c" --> {\\an} d', "日本語 น้ำ"]


@pytest.fixture
def run(listener, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: command(capsys, transcribe, listener, *arguments)


@pytest.fixture
def heard(monkeypatch):
    """Lists the clips that go through the model."""
    paths, real = [], listen.listen
    monkeypatch.setattr(
        "w2v_xla.drafts.write.listen",
        lambda model, new, *x: paths.extend(each.path for each in new) or real(model, new, *x),
    )
    return paths


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def write_rows(path, *rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_utterances_are_cut_at_pauses_and_when_too_long(listener, tmp_path):
    long = " ".join(sentences(14))
    spans = record(tmp_path / "a.wav", "one ~two", long, "日本語 น้ำ")
    transcript = load_model(listener).transcribe_file(tmp_path / "a.wav")
    first, *middle, last = transcript.utterances
    assert (first.text, first.start, first.end) == ("one two", 0.8, pytest.approx(spans[0][1] + 0.2))
    assert first.words[0].confidence > 0.99 > 0.5 > first.words[1].confidence and 0.5 < first.confidence < 0.75
    assert " ".join(each.text for each in middle) == long and all(4 < each.end - each.start <= 15 for each in middle)
    assert all(a.end <= b.start for a, b in itertools.pairwise(transcript.utterances))
    assert (last.text, [word.word for word in last.words]) == ("日本語 น้ำ", ["日", "本", "語", "น้ำ"])
    assert [word.start - spans[2][0] for word in last.words] == pytest.approx([0, 0.06, 0.12, 0.24])
    assert transcript.words == tuple(word for each in transcript.utterances for word in each.words)


def test_confidence_is_the_probability_of_all_the_paths_that_write_the_word(listener):
    emissions = np.log(np.array([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1]], np.float32))
    (found,) = log_confidences(emissions, np.array([0, 1]), [(1, 2)], load_model(listener).config)
    assert math.exp(found) == pytest.approx(0.6 * 0.7 + 0.3 * 0.2 + 0.3 * 0.7)


def test_long_emissions_are_cut_between_words_and_lose_no_frame(listener, tmp_path):
    record(tmp_path / "a.wav", *sentences(30), pause=0)
    model = load_model(listener)
    (whole,) = model.emissions([soundfile.read(tmp_path / "a.wav")[0]])
    pieces = list(at_pauses(np.array_split(whole, 7), model._alphabet, model.config))
    words = [word for piece in pieces for word, *_ in model._alphabet.words(piece.argmax(1))]
    assert words == " ".join(sentences(30)).split() and np.array_equal(np.concatenate(pieces), whole)
    assert len(pieces) > 2 and max(map(len, pieces)) <= 1500


def their_reading(path):
    """Returns the utterances and any words, each as its start, its end and its text."""
    if path.suffix == ".eaf":
        document = pympi.Eaf(str(path))
        tiers = (sorted(document.get_annotation_data_for_tier(name)) for name in ("utterances", "words"))
        return [[(start / 1000, end / 1000, text) for start, end, text in tier] for tier in tiers]
    if path.suffix == ".TextGrid":
        return [list(map(tuple, tier.entries)) for tier in textgrid.openTextgrid(str(path), False).tiers]
    cues = pysubs2.load(str(path))
    if path.suffix == ".vtt":
        texts = [cue.text for cue in webvtt.read(path)]  # It decodes character references itself.
    else:
        texts = [html.unescape(cue.text) for cue in cues]
    return [(cue.start / 1000, cue.end / 1000, text) for cue, text in zip(cues, texts)], None


@pytest.mark.parametrize("form", ["srt", "vtt", "eaf", "textgrid"])
def test_a_draft_opens_in_other_readers_and_in_ours_with_the_text_as_it_was(run, listener, form, tmp_path):
    record(audio := tmp_path / "in/deep/a <&\"'>.flac", *LINES)
    assert run("in", "--format", form, "--out", "out")[0] == 0
    draft = tmp_path / f"out/deep/{audio.stem}{SUFFIXES[form]}"
    transcript, (utterances, words) = load_model(listener).transcribe_file(audio), their_reading(draft)
    assert [text for *_, text in utterances] == LINES
    assert [start for start, *_ in utterances] == pytest.approx([each.start for each in transcript.utterances])
    assert words is None or words == [(pytest.approx(x.start), pytest.approx(x.end), x.word) for x in transcript.words]
    reading = Reading(16_000, reviewed=frozenset({str(tmp_path)}))
    ours = list_clips(str(draft if form == "eaf" else shutil.copy(draft, audio.parent)), "train", reading)
    assert [(ours.offsets[n] / 16_000, ours.text(n)) for n in range(3)] == [
        (pytest.approx(a), t) for a, _, t in utterances
    ]


@pytest.mark.program("praat")
def test_praat_reads_the_textgrid(run, tmp_path):
    record(tmp_path / "a.wav", *LINES)
    run("a.wav", "--format=textgrid", "--out=.")
    script = 'Read from file: "a.TextGrid"\ntext$ = Get label of interval: 1, 4\nwriteInfoLine: text$'
    (tmp_path / "read.praat").write_text(script)
    assert subprocess.check_output(["praat", "--no-pref-files", "--run", "read.praat"], text=True).strip() == LINES[1]


def test_subtitles_can_be_read_in_their_time(run, tmp_path):
    lines = [" ".join(sentences(9)), "a", "日本語" * 30]
    record(tmp_path / "a.wav", *lines)
    run("a.wav", "--format=srt", "--out=out")
    cues = pysubs2.load(str(tmp_path / "out/a.srt"))
    shown = [cue.plaintext.split("\n") for cue in cues]
    assert "".join(map("".join, shown)).replace(" ", "") == "".join(lines).replace(" ", "")
    assert all(len(cue) <= 2 and len(line) <= (21 if "日" in line else 42) for cue in shown for line in cue)
    assert all(900 <= cue.duration <= 7000 for cue in cues) and all(
        a.end <= b.start for a, b in itertools.pairwise(cues)
    )


@pytest.mark.parametrize("form", ["eaf", "textgrid", "vtt"])
def test_a_manifests_segments_make_one_draft_with_their_speakers(run, form, tmp_path):
    spans = record(tmp_path / "a.wav", "first of all", "and second")
    segments = [(spans[0], "Ann"), (spans[1], "B <o>"), ((spans[0][0] + 0.36, spans[0][1]), "Ann")]
    rows = ({"audio_filepath": "a.wav", "offset": a, "duration": b - a + 0.1, "speaker": x} for (a, b), x in segments)
    write_rows(tmp_path / "parts.jsonl", *rows)
    assert run("parts.jsonl", "--format", form, "--out=.")[0] == 0
    table = list_clips(
        f"a{SUFFIXES[form]}", "train", Reading(16_000, columns=True, reviewed=frozenset({str(tmp_path)}))
    )
    found = sorted((row.offset / 16_000, row.text, row.columns["speaker"]) for row in map(table.__getitem__, range(3)))
    assert found == [(1, "first of all", "Ann"), (1.36, "of all", "Ann"), (spans[1][0], "and second", "B <o>")]


def test_a_second_start_skips_what_is_done_and_never_replaces_an_edit(run, heard, tmp_path):
    for name in "abc":
        record(tmp_path / f"in/{name}.wav", f"this is {name}", "~and ~more")
    (tmp_path / "in/d.wav").write_text("not audio")
    assert run("in", "--out=out")[0] == 1 and not (tmp_path / "out/d.txt").exists()
    record(tmp_path / "in/d.wav")
    (tmp_path / "out/a.txt").write_text("corrected")
    (tmp_path / "out/b.txt").unlink()
    with open(tmp_path / "out/.journal", "a") as journal:
        journal.write('\n{"key": "cut sh')
    heard.clear()
    status, printed = run("in", "--out=out")
    assert (status, heard) == (0, ["in/d.wav"]) and "Kept out/a.txt" in printed

    def texts():
        return [(tmp_path / f"out/{name}.txt").read_text() for name in "abcd"]

    assert texts() == ["corrected", "this is b\nand more\n", "this is c\nand more\n", ""]
    record(tmp_path / "in/c.wav", "a new take")
    status, printed = run("in", "--out=out", "--min-confidence=0.8")
    assert (status, heard) == (1, ["in/d.wav", "in/c.wav"]) and "out has its own a.txt" in printed
    assert texts() == ["corrected", "this is b\n", "a new take\n", ""]


def test_journal_without_the_imported_final_dropout_is_reused(run, heard, tmp_path, monkeypatch):
    record(tmp_path / "a.wav", "words")
    assert run("a.wav", "--out=out")[0] == 0
    (tmp_path / "out/a.txt").write_text("corrected")
    load_recogniser = transcribe.load_recogniser

    def load_with_dropout(*arguments):
        model = load_recogniser(*arguments)
        model.config.ctc.final_dropout = 0.1
        return model

    monkeypatch.setattr(transcribe, "load_recogniser", load_with_dropout)
    assert run("a.wav", "--out=out")[0] == 0 and heard == ["a.wav"]


def test_an_edit_that_is_saved_while_the_model_works_is_kept(run, tmp_path, monkeypatch):
    record(tmp_path / "a.wav", "words")
    real = listen.joined_emissions
    monkeypatch.setattr(listen, "joined_emissions", lambda *x: (tmp_path / "a.txt").write_text("mine") and real(*x))
    assert run("a.wav", "--out=.")[0] == 1 and (tmp_path / "a.txt").read_text() == "mine"


def test_two_recordings_never_share_a_draft(run, tmp_path):
    for name in ("x/a.wav", "x/a.flac", "y/a.wav"):
        record(tmp_path / name, name[0])
    assert run("x", "--out=out")[0] == 0 and {x.name for x in tmp_path.glob("out/*.txt")} == {"a.wav.txt", "a.flac.txt"}
    status, printed = run("x/a.wav", "y", "--out=other")
    assert status == 2 and "would both be written to a.txt" in printed and not (tmp_path / "other").exists()


def test_later_command_keeps_the_draft_of_another_recording(run, tmp_path):
    for day in ("one", "two"):
        record(tmp_path / day / "a.wav", f"day {day}")
    assert run("one", "--out=out")[0] == 0
    status, printed = run("two", "--out=out")
    assert status == 2 and "one/a.wav" in printed and (tmp_path / "out/a.txt").read_text() == "day one\n"
    shutil.rmtree(tmp_path / "one")
    assert run("two", "--out=out")[0] == 0
    assert [(tmp_path / "out" / name).read_text() for name in ("a.txt.old", "a.txt")] == ["day one\n", "day two\n"]


def test_draft_names_fit_the_file_system_limit(run, tmp_path):
    for last_letter in "ab":
        record(tmp_path / "in" / f"{'ก' * 83}_{last_letter}.wav", last_letter)
    assert run("in", "--out=out")[0] == run("in", "--format=textgrid", "--out=out")[0] == 0
    assert [path.read_text() for path in sorted(tmp_path.glob("out/*.txt"))] == ["a\n", "b\n"]
    assert len(list(tmp_path.glob("out/*.TextGrid"))) == 2


@pytest.mark.parametrize(
    ("name", "url", "mime_type"),
    [("a b.wav", "a b.wav", "audio/x-wav"), ("a[1] 5%.MP4", "a%5B1%5D 5%25.MP4", "video/mp4")],
)
def test_eaf_media_descriptor(name, url, mime_type):
    (descriptor,) = ElementTree.fromstring(eaf(Draft("/out/a.eaf", f"/in/{name}", 1, []))).iter("MEDIA_DESCRIPTOR")
    urls = {"MEDIA_URL": f"file:///in/{url}", "RELATIVE_MEDIA_URL": f"../in/{url}"}
    assert descriptor.attrib == urls | {"MIME_TYPE": mime_type}


@pytest.mark.parametrize("output_format", SUFFIXES)
def test_draft_copied_beside_its_recording_keeps_its_provenance(run, output_format, tmp_path):
    record(tmp_path / "in/a.wav", "good morning")
    assert run("in", "--format", output_format, "--out=out")[0] == 0
    copy_path = shutil.copy(tmp_path / f"out/a{SUFFIXES[output_format]}", tmp_path / "in")
    info = find_output(copy_path)
    assert (info.command, info.text_source, info.is_edited) == ("w2v-transcribe", "model", False)
    with open(copy_path, "a") as file:
        file.write("\n")
    info = find_output(copy_path)
    assert info.is_edited and info.has_original_text("good morning") and not info.has_original_text("good evening")


def test_eaf_keeps_its_provenance_when_another_tool_saves_it(run, tmp_path):
    record(tmp_path / "a.wav", "good morning")
    assert run("a.wav", "--format=eaf", "--out=out")[0] == 0
    pympi.Eaf("out/a.eaf").to_file("saved.eaf")
    info = find_output("saved.eaf")
    assert info.text_source == "model" and info.is_edited and all(map(info.has_original_text, ["good morning", "good"]))


def test_a_manifest_has_the_sure_utterances_and_loses_no_earlier_rows(run, heard, tmp_path):
    spans = record(tmp_path / "a.wav", "sure of it", "~not ~so sure")
    record(tmp_path / "b.wav", "~other")
    assert run("a.wav", "--format=listing", "--min-confidence=0.8", "--out=out")[0] == 0
    (row,) = rows_of(tmp_path / "out/train.jsonl")
    assert list(row) == ["audio_filepath", "offset", "duration", "text", "confidence", "words", "text_source"]
    assert row["text_source"] == "model"
    assert (row["text"], row["words"][0]["start"], row["words"][-1]["end"]) == ("sure of it", *spans[0])
    status, printed = run("b.wav", "--format=listing", "--out=out")
    assert status == 2 and "lists other recordings" in printed
    assert run("a.wav", "b.wav", "--format=listing", "--out=out")[0] == 0 and heard == ["a.wav", "b.wav"]
    assert len(rows_of(tmp_path / "out/train.jsonl")) == 3 and rows_of(tmp_path / "out/train.jsonl.old") == [row]
    status, printed = run("b.wav", "--format=listing", "--min-confidence=0.9", "--out=none")
    assert status == 2 and "the surest has 0.0" in printed and not (tmp_path / "none/train.jsonl").exists()


SIZES = (
    *FRAMES,
    "data.max_samples=80000",
    "train.batch_seconds=5",
    "train.device_batch_seconds=5",
    "train.max_updates=3",
)


@pytest.fixture
def story(run, tmp_path, capsys):
    """A recording of five lines, of which `transcribed` has the first three, and `speech` has all of it, packed."""
    lines = ["to train on", "to validate", "to test on", "nobody wrote this", "or this"]
    spans = record(tmp_path / "raw/a.wav", *lines)
    for split, (start, end), text in zip(("train", "valid", "test"), spans, lines):
        row = {"audio_filepath": "../raw/a.wav", "offset": start, "duration": end - start + 0.1, "text": text}
        write_rows(tmp_path / f"transcribed/{split}.jsonl", row)
    record(tmp_path / "held/b.wav", "the packed corpus holds this out")
    assert command(capsys, manifest, "raw", "--valid=held", "--pack", "--out=speech")[0] == 0
    return lines


def test_self_training_takes_nothing_that_the_audio_or_the_models_run_holds_out(story, tmp_path, capsys):
    config = ctc_config("transcribed", tmp_path / "asr", *SIZES)
    config.ctc.alphabet = SYMBOLS
    train(config)
    status, printed = command(capsys, transcribe, "asr", "speech", "--format=listing", "--out=heard")
    rows = rows_of(tmp_path / "heard/train.jsonl")
    assert (
        status == 0 and [row["text"] for row in rows] == [story[0], *story[3:]] and "Left out 3 utterances" in printed
    )
    assert all(row["source_offset"] == row["offset"] and ".tar:" in row["audio_filepath"] for row in rows)
    status, printed = command(capsys, transcribe, "asr", "transcribed/test.jsonl", "--format=listing", "--out=test")
    assert status == 2 and "is held out" in printed


@pytest.mark.parametrize("packing", [[], ["--pack"]])
def test_self_training_knows_a_copy_of_a_held_out_recording_by_its_bytes(run, story, packing, tmp_path, capsys):
    (tmp_path / "copies").mkdir()
    shutil.copy(tmp_path / "raw/a.wav", tmp_path / "copies/tape 1.wav")
    another = [line[::-1] for line in story[::-1]]
    record(tmp_path / "copies/a.wav", *another)
    assert (tmp_path / "copies/a.wav").stat().st_size == (tmp_path / "raw/a.wav").stat().st_size
    assert command(capsys, manifest, "copies", *packing, "--valid-fraction=0", "--out=more")[0] == 0
    assert run("transcribed/valid.jsonl", "transcribed/test.jsonl", "more", "--format=listing", "--out=heard")[0] == 0
    assert [row["text"] for row in rows_of(tmp_path / "heard/train.jsonl")] == [*another, story[0], *story[3:]]


def test_self_training_takes_no_source_that_is_named_as_held_out(run, tmp_path, capsys):
    for name in ("train/a", "dev-clean/a", "hearing_test/b", "test", "c"):
        record(tmp_path / f"{name}.wav", name.replace("/", " ").replace("_", " ").replace("-", " "))
    write_rows(tmp_path / "cv_test.jsonl", {"audio_filepath": "c.wav"})
    sources = ("train", "dev-clean/", "hearing_test", "test.wav", "cv_test.jsonl")
    assert run(*sources, "--format=listing", "--out=heard")[0] == 0
    assert [row["text"] for row in rows_of(tmp_path / "heard/train.jsonl")] == ["train a", "hearing test b", "test"]
    status, printed = run("dev-clean", "--format=listing", "--out=again")
    assert status == 2 and "w2v-manifest --train AUDIO" in printed
    assert command(capsys, manifest, "--train=dev-clean", "--out=trial")[0] == 0
    assert run("trial", "--format=listing", "--out=again")[0] == 0


def test_a_run_takes_out_what_another_models_manifest_has_of_its_held_out_clips(run, story, tmp_path):
    assert (
        run("speech", "--format=listing", "--out=heard")[0] == 0 and len(rows_of(tmp_path / "heard/train.jsonl")) == 5
    )
    config = ctc_config("[transcribed,heard]", tmp_path / "asr", *SIZES)
    mixture, _ = open_data(config)
    assert [mixture.row(clip).text for clip in mixture.lengths.nonzero()[0]] == [story[0], story[0], *story[3:]]
    train(config)
    config.train.max_updates = 4
    assert train(config).update == 4


def test_packed_clips_are_drafted_as_their_recordings(run, story, tmp_path):
    assert run("speech", "--out=out")[0] == 0 and (tmp_path / "out/raw/a.txt").read_text().splitlines() == story


def test_a_language_model_mends_a_doubtful_word_and_keeps_its_time(run, listener, tmp_path, capsys, monkeypatch):
    lines = ["the cat sat on the mat"] * 30
    record(tmp_path / "a.wav", *lines, pause=0.1)
    (tmp_path / "text.txt").write_text("\n".join(lines))
    assert command(capsys, lm, listener, "text.txt", "--out=lm")[0] == 0
    model = load_model(listener)
    clean, hears, (a, o) = model.transcribe_file("a.wav"), type(model)._forward, (SYMBOLS.index(x) + 1 for x in "ao")

    def unsure_of_a(*arguments):
        emissions = hears(*arguments)
        emissions[..., o] = torch.maximum(emissions[..., o], emissions[..., a] + 0.1)
        return emissions.log_softmax(2)

    monkeypatch.setattr(type(model), "_forward", unsure_of_a)
    model = load_model(listener)
    assert (
        model.transcribe_file("a.wav").text.startswith("the cot sot")
        and model.transcribe_file("a.wav", lm="lm") == clean
    )
    assert run("a.wav", "--out=out")[0] == 0 and "cat" not in (tmp_path / "out/a.txt").read_text()
    assert (
        run("a.wav", "--out=out", "--lm=lm")[0] == 0
        and (tmp_path / "out/a.txt").read_text().split() == clean.text.split()
    )


def test_a_log_gets_the_time_left_within_one_long_recording(listener, tmp_path, monkeypatch, caplog):
    record(tmp_path / "a.wav", *sentences(25))
    clock = itertools.count(0, 60)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with caplog.at_level(logging.INFO, "w2v_xla"):
        transcribe.print_transcripts(load_model(listener), [str(tmp_path / "a.wav")])
    assert len(caplog.messages) > 3 and caplog.messages[0].startswith("Transcribing: 0.01 of 0.03 hours, 02:")
    assert caplog.messages[-1] == "Transcribing: 0.03 of 0.03 hours, 00:00 left"
