"""Manifests as editors, spreadsheets and other tools leave them."""

import os
import unicodedata

import numpy as np
import pytest
import soundfile

from tests.helpers import micro, run_config
from w2v_xla import W2vError, train
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.data import scan
from w2v_xla.data.sources import open_corpus, open_data

CLIPS = {"a.wav": 16_000, "two words/café.wav": 24_000, "deep/er/c.wav": 32_000}


@pytest.fixture
def root(tmp_path):
    for name, samples in CLIPS.items():
        (tmp_path / "audio" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "audio" / name, np.zeros(samples), 16_000)
    return tmp_path / "audio"


def clean(root, count=str):
    return f"{root}\n" + "".join(f"{name}\t{count(samples)}\n" for name, samples in CLIPS.items())


def write(root, content):
    path = root.parent / "list.tsv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def assert_has_the_clips(root, content):
    corpus = open_corpus(write(root, content), "train", micro().data)
    found = [(os.path.normpath(corpus.path(clip)), corpus.lengths[clip]) for clip in range(len(corpus))]
    assert found == [(str(root / name), samples) for name, samples in CLIPS.items()]


SPELLINGS = {
    "clean": lambda text, root: text,
    "bom": lambda text, root: text.encode("utf-8-sig"),
    "utf-16": lambda text, root: text.encode("utf-16"),
    "utf-16 with no bom": lambda text, root: text.encode("utf-16-be"),
    "utf-32": lambda text, root: text.encode("utf-32"),
    "an empty first column": lambda text, root: "".join(f"\t{row}\n" for row in text.splitlines()),
    "quoted names": lambda text, root: text.replace("a.wav", '"a.wav"'),
    "cr": lambda text, root: text.replace("\n", "\r"),
    "crlf": lambda text, root: text.replace("\n", "\r\n"),
    "blank lines": lambda text, root: "\n" + text.replace("\n", "\n \n"),
    "no last newline": lambda text, root: text.rstrip(),
    "trailing tabs and spaces": lambda text, root: text.replace("\n", " \t\n"),
    "header after the root": lambda text, root: text.replace("\n", "\npath\tn_frames\n", 1),
    "header first": lambda text, root: "path\tsamples\n" + text,
    "backslashes": lambda text, root: text.replace("deep/er/", "deep\\er\\"),
    "relative root": lambda text, root: text.replace(str(root), "audio"),
    "absolute paths": lambda text, root: "/\n" + "".join(f"{root}/{row}\n" for row in text.splitlines()[1:]),
    "no root": lambda text, root: "".join(f"{root}/{row}\n" for row in text.splitlines()[1:]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_clips(root, spelling, caplog):
    assert_has_the_clips(root, SPELLINGS[spelling](clean(root), root))
    assert not caplog.text


@pytest.mark.parametrize(
    "count",
    [lambda n: "", lambda n: "hello there", lambda n: n / 16_000, lambda n: n // 16_000, lambda n: n * 3, lambda n: -n],
    ids=["none", "words", "seconds", "whole seconds", "before resampling", "negative"],
)
def test_wrong_counts_are_corrected_from_the_files_with_a_warning(root, count, caplog):
    assert_has_the_clips(root, clean(root, count))
    assert "list.tsv" in caplog.text and "line 2" in caplog.text


def test_wrong_counts_in_a_large_manifest_are_refused_with_the_fix(root, monkeypatch):
    monkeypatch.setattr(scan, "MAX_ROWS_TO_CORRECT", 2)
    with pytest.raises(W2vError, match=r"list\.tsv, line 2.*48,000 samples but has 16,000.*w2v-manifest --check"):
        open_corpus(write(root, clean(root, lambda n: n * 3)), "train", micro().data)


def test_repeats_and_overlap_with_validation_are_counted(root, caplog):
    manifest = write(root, clean(root) + "a.wav\t16000\n./a.wav\t16000\n")
    config = micro(f"data.train={manifest}", f"data.valid={root / 'deep'}")
    open_data(config)
    assert "2 of its 5 rows repeat" in caplog.text and "1 training clips are also held out" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("{root}\n", "no clips"),
        ("/no/such/folder\na.wav\t16000\n", "root folder does not exist"),
        ("{root}\nb.wav\t16000\n", "line 2.*no such file"),
        ("{root}\na.wav,16000\n", "line 2: put a tab between the name and its count, not ','"),
        ("{root}\na.wav 16000\n", "line 2: put a tab between the name and its count, not ' '"),
        ("{root}\n" + "a" * 20_000, "line 2 is over 16,384 characters"),
        ("{root}\na.wav\t16000\n", "Clips must have at least data.min_samples=20000"),
    ],
)
def test_a_manifest_with_nothing_to_train_on_says_why(root, tmp_path, content, message):
    config = run_config(write(root, content.format(root=root)), tmp_path / "run")
    config.data.min_samples = config.data.max_samples = 20_000
    with pytest.raises(W2vError, match=message):
        train(config)


def test_written_manifests_are_fairseqs_and_are_not_overwritten(root, tmp_path, capsys):
    arguments = [str(root), "--out", str(tmp_path / "lists"), "--valid-fraction", "0"]
    assert manifest_command.main(arguments) == 0
    first, *rows = (tmp_path / "lists/train.tsv").read_text().splitlines()
    assert first == str(root) and sorted(rows) == sorted(clean(root).splitlines()[1:])
    assert manifest_command.main(["--check", str(tmp_path / "lists/train.tsv")]) == 0
    assert manifest_command.main(arguments) == 2 and "--force" in capsys.readouterr().err


def test_check_names_each_fault_and_can_write_a_corrected_copy(root, tmp_path, capsys):
    manifest = write(root, clean(root).replace("24000", "99") + "gone.wav\t5\na.wav\t16000\n")
    assert manifest_command.main(["--check", manifest]) == 1
    printed = capsys.readouterr().out
    assert "line 3) is listed with 99" in printed and "line 5): there is no such file" in printed
    assert manifest_command.main(["--check", manifest, "--out", str(tmp_path / "fixed")]) == 0
    assert (tmp_path / "fixed/list.tsv").read_text() == clean(root)


@pytest.mark.parametrize(
    "name", ["back\\slash", "last space ", "takes.wav", '"quoted"', "d${x}", "a\u00a0", "caf\udce9"]
)
def test_a_manifest_that_we_write_reads_back(name, tmp_path):
    folder = tmp_path / name
    folder.mkdir()
    (tmp_path / "last space").mkdir()
    for clip in ('"Hello" she said.wav', "it's.wav"):
        soundfile.write(os.fsencode(folder / clip), np.zeros(2000), 16_000)
    assert manifest_command.main([str(folder), "--out", str(tmp_path / "lists"), "--valid-fraction", "0"]) == 0
    corpus = open_corpus(str(tmp_path / "lists"), "train", micro().data)
    assert sorted(map(corpus.path, range(2))) == sorted(map(str, folder.iterdir())) and not corpus.unreadable


def test_a_root_that_no_manifest_can_hold_is_refused(root, tmp_path, capsys):
    assert manifest_command.main([str(root.rename(tmp_path / "two\nlines")), "--out", str(tmp_path / "lists")]) == 2
    assert "Rename it" in capsys.readouterr().err and not (tmp_path / "lists").exists()


def test_a_name_in_another_encoding_is_named_as_that(root, caplog):
    open_corpus(write(root, clean(root).encode("cp1252")), "train", micro().data)
    assert "line 3" in caplog.text and "save the manifest as UTF-8" in caplog.text


def test_accents_may_be_composed_either_way_and_an_invisible_character_is_named(root, caplog):
    assert not open_corpus(write(root, unicodedata.normalize("NFD", clean(root))), "train", micro().data).unreadable
    open_corpus(write(root, clean(root).replace("two words", "two\u00a0words")), "train", micro().data)
    assert "line 3" in caplog.text and "invisible character U+00A0" in caplog.text
