"""Every command excludes what one registry holds out, by path and by sound."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.corpora import RATE, json_lines, sound, write
from tests.helpers import assert_same_run, command, micro, run_config, train_until, waveform
from tests.spoken import fine_tuning_config, record
from w2v_xla import W2vError, train
from w2v_xla.cli import align, evaluate, lm, manifest, transcribe
from w2v_xla.data import audio, upgrade
from w2v_xla.data.collater import Row
from w2v_xla.data.held_out import fingerprints, runs
from w2v_xla.data.held_out.discovery import get_named_split, read_neighbouring_splits
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.reader import StepReader
from w2v_xla.data.schedule import MicroBatch, Step
from w2v_xla.data.sources import open_data
from w2v_xla.inference.folds import merge_copies
from w2v_xla.lm.held_out import require_unseen_transcripts
from w2v_xla.lm.kneser_ney import write_arpa
from w2v_xla.lm.ngrams import open_ngrams
from w2v_xla.lm.sources import Sentence

CLEAN = ["a.wav", "b.wav"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def leaky(tmp_path):
    """corpus/train has two clean clips, and a copy, a conversion, a cut and a superset of corpus/test/t.wav."""
    test = sound(tmp_path / "corpus/test/t.wav", 3, seed=1)
    other = [sound(tmp_path / "corpus/train" / name, 2, seed) for seed, name in enumerate(CLEAN, 2)]
    shutil.copy("corpus/test/t.wav", "corpus/train/copy.wav")
    soundfile.write("corpus/train/converted.ogg", 0.5 * test, RATE)
    soundfile.write("corpus/train/cut.flac", test[5_003:40_000], RATE)
    soundfile.write("corpus/train/superset.wav", np.concatenate([waveform(len(other[0]) + 9, 77), test]), RATE)


def list_names(source, split=None):
    table = list_clips(source, split, Reading(RATE, columns=True))
    return sorted(Path(table.sourced_columns(row, RATE)["source_filepath"]).name for row in range(len(table)))


def list_used_names(*settings):
    mixture, _ = open_data(micro(*settings))
    return sorted(Path(mixture.row(clip).name).name for clip in np.flatnonzero(mixture.lengths))


def run_successfully(capsys, module, *arguments):
    status, printed = command(capsys, module, *arguments)
    assert status == 0, printed
    return printed


def get_trained_on(capsys, run_dir, data):
    assert evaluate.main([run_dir, "--data", data, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["trained_on"]


@pytest.mark.parametrize("arguments", ["corpus", "corpus/train", "corpus/train --test corpus/test --pack"])
def test_manifest_excludes_and_counts_copies(arguments, leaky, capsys):
    printed = run_successfully(capsys, manifest, *arguments.split(), "--valid-fraction=0", "--out=out")
    assert list_names("out", "train") == CLEAN and "4 train clips" in printed


def test_manifest_check_finds_copies(leaky, capsys):
    assert command(capsys, manifest, "--check", "corpus")[0] == 1


def test_manifest_excludes_a_validation_copy_of_a_test_clip(leaky, capsys):
    sound(Path("more/m.wav"), seed=9)
    run_successfully(capsys, manifest, "more", "--valid=corpus/train", "--test=corpus/test", "--out=out")
    assert list_names("out", "valid") == CLEAN


def test_validation_is_chosen_again_if_it_was_a_copy_of_a_test_clip(capsys):
    for seed in range(3):
        sound(Path(f"clips/{seed}.wav"), 1, seed)
    run_successfully(capsys, manifest, "clips", "--out=first")
    [chosen] = list_names("first", "valid")
    run_successfully(capsys, manifest, "clips", "--test", shutil.copy(f"clips/{chosen}", "t.wav"), "--out=out")
    [trained], [validated] = (list_names("out", split) for split in ("train", "valid"))
    assert len({chosen, trained, validated}) == 3


def test_two_formats_of_a_recording_are_not_split_apart(capsys):
    for seed in range(3):
        soundfile.write(f"{seed}.ogg", sound(Path(f"clips/{seed}.wav"), 2, seed), RATE)
        shutil.move(f"{seed}.ogg", "clips")
    run_successfully(capsys, manifest, "clips", "--out=out")
    train_stems, valid_stems = ({name[0] for name in list_names("out", split)} for split in ("train", "valid"))
    assert len(train_stems) == 2 and len(valid_stems) == 1 and not train_stems & valid_stems


def test_copies_of_one_recording_are_all_trained_on_without_validation(capsys):
    for name in CLEAN:
        sound(Path("clips", name))
    run_successfully(capsys, manifest, "clips", "--out=out")
    assert list_names("out", "train") == CLEAN and not Path("out/valid.tsv").exists()


@pytest.mark.parametrize("source", ["corpus", "corpus/train"])
def test_a_run_excludes_copies(source, leaky):
    assert list_used_names(f"data.train={source}") == CLEAN


def test_a_run_refuses_the_test_split_of_a_corpus(leaky):
    with pytest.raises(W2vError, match="corpus/test"):
        list_used_names("data.train=[corpus/train,corpus/test]")


@pytest.mark.parametrize("packing", [[], ["--pack"]])
def test_a_run_uses_stored_fingerprints_and_decodes_no_training_audio(packing, leaky, capsys, monkeypatch):
    monkeypatch.setattr(fingerprints, "MIN_STORED_SECONDS", 1)
    shutil.move("corpus/train", "raw")
    sound(Path("dev/d.wav"), 2, seed=9)
    run_successfully(capsys, manifest, "raw", "--valid=dev", *packing, "--out=out")
    read, read_files = audio.Recording.read, set()

    def read_and_record(recording, *arguments):
        read_files.add(Path(recording.decoder.source.path).name)
        return read(recording, *arguments)

    monkeypatch.setattr(audio.Recording, "read", read_and_record)
    assert open_data(micro("data.train=out"))[0].unused == [] and not read_files
    assert open_data(micro("data.train=out", "data.valid=corpus/test"))[0].unused == [2, 3, 4, 5]
    assert read_files == {"t.wav"}


def test_a_corpus_too_large_to_decode_has_its_crops_checked(leaky, monkeypatch):
    monkeypatch.setattr(runs, "MAX_DECODED_HOURS", 0)
    mixture, _ = open_data(config := micro("data.train=corpus"))
    assert mixture.unused == []

    class RowCollater:
        training = True

        def __call__(self, rows: list[Row], samples):
            self.lengths = [len(row.waveform) for row in rows]

    monkeypatch.setattr("w2v_xla.data.reader.concatenate", list)
    step = Step(3 * RATE, [MicroBatch(list(range(6)), list(range(6)))])
    problems = StepReader(mixture, config, collater := RowCollater()).read(step).problems
    assert collater.lengths == [2 * RATE, 2 * RATE, 0, 0, 0, 0] and [each.clip for each in problems] == [2, 3, 4, 5]


def test_a_run_that_checks_crops_resumes_exactly_after_its_test_split_is_gone(monkeypatch, caplog):
    monkeypatch.setattr(runs, "MAX_DECODED_HOURS", 0)
    for seed in range(4):
        sound(Path(f"corpus/train/{seed}.wav"), 0.2, seed)
    sound(Path("corpus/test/t.wav"), 0.2, 0)
    train(run_config("corpus/train", "unbroken"))
    assert "0.wav shares sound" in caplog.text
    train_until(1, config := run_config("corpus/train", "resumed"))
    shutil.rmtree("corpus/test")
    train(config)
    assert_same_run(Path("resumed"), Path("unbroken"))


def test_a_resume_refuses_a_copy_of_a_training_clip_as_validation(corpus):
    train_until(1, run_config(corpus, "run"))
    with pytest.raises(W2vError, match=r"03\.wav"):
        train(run_config(corpus, "run", f"data.valid={shutil.copy(corpus / '03.wav', 'copy.wav')}"))


def test_a_score_reports_what_an_earlier_run_trained_on_after_all_has_moved(leaky, capsys):
    Path("project").mkdir()
    for name, seed in {"labelled/x.wav": 7, "unseen/u.wav": 8}.items():
        sound(Path(name), 2, seed)
    shutil.move("corpus/train", "raw")
    train(run_config("raw", "pre", "train.max_updates=1"))
    train(run_config("labelled", "project/asr", "init_from=pre", "train.max_updates=1"))
    for directory in ("raw", "pre", "labelled"):
        shutil.rmtree(directory)
    shutil.move("project", "moved")
    trained_on = get_trained_on(capsys, "moved/asr", "corpus/test")
    assert [Path(clip).name for clip in trained_on["clips"]] == ["t.wav"] and trained_on["corpora"][0].startswith("raw")
    assert "t.wav" in run_successfully(capsys, evaluate, "moved/asr", "--data=corpus/test")
    assert get_trained_on(capsys, "moved/asr", "unseen") == {"clips": [], "corpora": [], "not_compared": []}


def test_a_run_inherits_the_test_clips_of_the_run_that_it_starts_from(leaky, capsys):
    train(run_config("corpus", "pre", "train.max_updates=1"))
    shutil.move("corpus/train", "raw")
    shutil.move("corpus/test", "scored")
    Path("link").symlink_to("pre/checkpoints/000000001")
    train(run_config("raw", "asr", "init_from=link", "train.max_updates=1"))
    assert json.loads(Path("asr/run.json").read_text())["data"]["clips"] == len(CLEAN)
    assert get_trained_on(capsys, "asr", "scored")["clips"] == []


def test_a_run_without_a_record_is_compared_through_its_corpus(leaky, capsys, monkeypatch):
    shutil.move("corpus/train", "raw")
    train(run_config("raw", "runs/pre", "train.max_updates=1"))
    shutil.rmtree("runs/pre/fingerprints")
    monkeypatch.chdir("corpus")
    assert len(get_trained_on(capsys, "../runs/pre", "test")["clips"]) == 1
    shutil.rmtree("../raw")
    assert len(get_trained_on(capsys, "../runs/pre", "test")["not_compared"]) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("corpus/test/speaker/t.wav", "test"),
        ("corpus/test/clips.jsonl", "test"),
        ("corpus/dev", "valid"),
        ("lists/cv_test.jsonl", "test"),
        ("corpus/train/test.wav", None),
        ("lists/hearing_test.txt", None),
        ("dev/project/a.wav", None),
    ],
)
def test_the_split_that_a_path_names(source, expected):
    for directory in ("corpus/train", "corpus/dev", "corpus/test", "dev/project"):
        Path(directory).mkdir(parents=True)
    for name in ("corpus/train/speaker/a.wav", "train.py", "training/notes.txt"):
        write(Path(name))
    assert get_named_split(source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [("cv_train", ["cv_test", "dev", "test"]), ("train1", ["dev", "test", "test1"]), ("dev", ["test"]), ("clips", [])],
)
def test_the_held_out_splits_beside_a_source(source, expected):
    for name in ("cv_test", "test", "test1", "test2", "dev"):
        write(Path(f"{name}.jsonl"), {"audio_filepath": "a.wav"})
    tables = read_neighbouring_splits([f"{source}.jsonl"], Reading(RATE))
    assert sorted(Path(table.source).stem for table in tables) == expected


def write_training_manifest():
    sound(Path("a.wav").absolute(), 1)
    return write(Path("corpus/train.jsonl"), {"audio_filepath": str(Path("a.wav").absolute())})


@pytest.mark.parametrize("source", ["corpus", "corpus/train.jsonl"])
@pytest.mark.parametrize("valid_line_count", [0, 1])
def test_an_unreadable_test_manifest_is_an_error(source, valid_line_count, capsys):
    valid_line = write_training_manifest().read_text().strip() + "\n"
    Path("corpus/test.jsonl").write_text(valid_line * valid_line_count + '{"audio_file')
    location = f"test.jsonl, line {valid_line_count + 1}"
    with pytest.raises(W2vError, match=location):
        list_used_names(f"data.train={source}")
    status, printed = command(capsys, manifest, source, "--out=out")
    assert status == 2 and location in printed


def test_a_run_of_release_3_ignores_an_unreadable_test_manifest():
    write_training_manifest()
    Path("corpus/test.jsonl").write_text('{"audio_file')
    assert len(list_clips("corpus", "train", upgrade.use_release_3_rules(Reading(RATE)))) == 1


@pytest.mark.parametrize(
    ("source", "path", "content"),
    [
        ("corpus", "corpus/test.jsonl", ""),
        ("corpus", "corpus/test_results.jsonl", '{"wer": 0.3}'),
        ("corpus/train.jsonl", "corpus/test.jsonl", ""),
        ("train", "test/test_model.py", "import torch"),
        ("train", "test", "#!/bin/sh\npytest\n"),
    ],
)
def test_a_held_out_name_without_clips_is_no_error(source, path, content):
    write_training_manifest()
    sound(Path("train/a.wav").absolute(), 1)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content)
    assert list_used_names(f"data.train={source}") == ["a.wav"]


@pytest.fixture
def spoken_corpus():
    for name, text in {"train/a": "we train on this", "test/t": "nobody may ever see these words"}.items():
        record(Path(f"corpus/{name}.wav"), text)
        write(Path(f"corpus/{name}.txt"), text)


@pytest.mark.parametrize(
    ("module", "source"), [(transcribe, "corpus/test/t.wav"), (align, "corpus/test"), (transcribe, "link")]
)
def test_a_listing_of_a_test_split_is_refused(module, source, spoken_corpus, listener, capsys):
    Path("link").symlink_to("corpus/test")
    assert command(capsys, module, listener, source, "--format=listing", "--out=out")[0] == 2
    assert not Path("out/train.jsonl").exists()


def test_annotations_of_test_audio_are_test_clips_wherever_they_lie(spoken_corpus, listener, capsys):
    run_successfully(capsys, transcribe, listener, "corpus/test", "--format=eaf", "--out=drafts")
    run_successfully(capsys, manifest, "drafts", "--reviewed=drafts", "--out=out")
    assert [path.name for path in Path("out").glob("*.jsonl")] == ["test.jsonl"]


def test_a_draft_that_is_moved_into_a_test_split_is_no_reference(listener, capsys):
    record(Path("clips/a.wav"), "the model wrote this")
    run_successfully(capsys, transcribe, listener, "clips", "--out=clips")
    Path("clips/test").mkdir()
    for name in ("a.wav", "a.txt"):
        shutil.move(f"clips/{name}", "clips/test")
    assert command(capsys, evaluate, listener, "--data=clips/test")[0] == 2


def test_a_models_run_holds_out_from_any_directory(spoken_corpus, listener, capsys, monkeypatch):
    train(fine_tuning_config("corpus", "asr", listener))
    Path("elsewhere/audio").mkdir(parents=True)
    for path in list(Path("corpus").rglob("*.wav")):
        shutil.move(path, "elsewhere/audio")
    shutil.rmtree("corpus")
    monkeypatch.chdir("elsewhere")
    write(Path("scored.jsonl"), {"audio_filepath": "audio/a.wav", "text": "we train on this"})
    run_successfully(capsys, evaluate, "../asr", "--data=scored.jsonl", "--out=scores")
    assert "corpus of the run" in Path("scores/report.html").read_text()
    run_successfully(capsys, transcribe, "../asr", "audio", "--format=listing", "--out=out")
    assert [row["text"] for row in json_lines(Path("out/train.jsonl"))] == ["we train on this"]
    write(Path("book.txt"), "Nobody may ever see these words. Other text.")
    run_successfully(capsys, lm, "../asr", "book.txt", "--out=lm")
    assert "other" in (arpa := Path("lm/lm.arpa").read_text()) and "nobody" not in arpa


def test_lm_counts_no_text_of_untranscribed_test_audio(spoken_corpus, listener, capsys):
    shutil.copytree("corpus/test", "more")
    Path("corpus/test/t.txt").unlink()
    record(Path("more/m.wav"), "more text")
    write(Path("more/m.txt"), "more text")
    run_successfully(capsys, transcribe, listener, "corpus/test", "--out=drafts")
    for source in ("more", "drafts/t.txt"):
        run_successfully(capsys, lm, listener, "corpus/train", source, "--out=lm")
        assert "nobody" not in Path("lm/lm.arpa").read_text()


def test_lm_skips_sources_that_are_named_as_held_out(spoken_corpus, listener, capsys):
    run_successfully(capsys, manifest, "corpus", "--out=lists")
    write(Path("book.txt"), "Nobody may ever see these words.")
    run_successfully(capsys, lm, listener, "book.txt", "lists/test.wrd", "lists/train.wrd", "--out=lm")
    assert "train" in (arpa := Path("lm/lm.arpa").read_text()) and "nobody" not in arpa
    assert command(capsys, lm, listener, "corpus/test/t.txt", "--out=other")[0] == 2


@pytest.mark.parametrize(
    ("text", "is_refused"), [("one two three four five six seven eight", True), ("one two three", False)]
)
def test_lm_refuses_an_arpa_file_that_was_built_on_held_out_text(text, is_refused):
    write_arpa([text.split(), ["other", "words"]], 3, Path("lm.arpa"))
    held_out = [Sentence("One two three, four five six seven eight.")]
    with open_ngrams("lm.arpa") as ngrams, pytest.raises(W2vError, match=r"lm\.arpa") if is_refused else nullcontext():
        require_unseen_transcripts(ngrams, held_out)


def test_a_probe_keeps_copies_in_one_group():
    assert merge_copies(np.array([0, 0, 2, 3]), [10, 11, 12, 13], [(11, 13), (12, 99)]).tolist() == [3, 3, 2, 3]
