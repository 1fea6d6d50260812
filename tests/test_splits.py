"""Whatever a corpus marks as validation or test is never trained on."""

import json
import zlib

import numpy as np
import pytest

from tests.corpora import RATE, sound, write, write_tar
from tests.helpers import command, micro, run_config, train_until
from w2v_xla import W2vError, train
from w2v_xla.cli import evaluate, manifest
from w2v_xla.data.manifests import SPLITS
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.manifests.split_names import splits_in
from w2v_xla.data.sources import open_data

APART = {"train": ["a", "b"], "valid": ["d"], "test": ["t"]}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stems(table, clips=None):
    return sorted(table.name(clip).rpartition("/")[2][0] for clip in (range(len(table)) if clips is None else clips))


def written(capsys, *arguments):
    status, printed = command(capsys, manifest, *arguments, "--out", "out", "--force")
    assert status == 0, printed
    paths = {
        split: f"out/{split}.{suffix}"
        for split in SPLITS
        for suffix in ("tsv", "jsonl")
        if f"Wrote out/{split}.{suffix}" in printed
    }
    return {split: stems(list_clips(path, None, Reading(RATE))) for split, path in paths.items()}


def used_by_a_run(*settings):
    mixtures = open_data(micro(*settings))
    return [each and stems(each.tables[0], np.flatnonzero(each.lengths)) for each in mixtures]


def assert_apart(capsys, source):
    assert written(capsys, source) == APART
    assert used_by_a_run(f"data.train={source}") == [APART["train"], APART["valid"]]


def assert_unclear(capsys, *arguments):
    status, printed = command(capsys, manifest, *arguments, "--out", "refused")
    assert status == 2 and "--valid SOURCE --test SOURCE" in printed, printed


def sounds(folder, *names):
    for name in names:
        sound(folder / f"{name}.wav", 0.2, seed=zlib.crc32(name.encode()))


def nemo(path, *names, **more):
    return write(path, *({"audio_filepath": f"{name}.wav", **more} for name in names))


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ({"train"}, "train train-clean-100 tr_no_dev train_nodev TrainSet"),
        ({"valid"}, "dev93 no_dev DEV devset cuts_validation.jsonl.gz"),
        ({"test"}, "eval1 tst-COMMON held-out myTest testing_list.txt"),
        ({"train", "valid"}, "train_dev trainval cv-valid-train"),
        (set(), "validated.tsv interval latest devon strain"),
    ],
)
def test_the_words_of_a_name(expected, names):
    assert all(splits_in(name) == expected for name in names.split())


@pytest.mark.parametrize(
    "layout",
    [
        ("train/a", "train/b", "dev/d", "test/t"),
        ("fi/TRAIN/s1/a", "et/b", "fi/Validation/s2/d", "fi/TEST/s3/t"),
        ("a", "more/b", "dev-clean/d", "eval92/t"),
        ("wavs/train_set/a", "wavs/train_set/b", "wavs/dev_unseen/d", "wavs/test_unseen/t"),
        ("a_train_1", "b_train_2", "d_dev_1", "t_test_1"),
    ],
)
def test_folders_and_names_of_loose_audio(layout, tmp_path, capsys):
    sounds(tmp_path / "corpus", *layout)
    assert_apart(capsys, "corpus")
    assert_apart(capsys, nemo(tmp_path / "all.jsonl", *(f"corpus/{name}" for name in layout)))


def test_folders_above_the_corpus_and_a_lone_test_recording_name_no_split(tmp_path):
    sounds(tmp_path / "dev/corpus", "a", "test")
    assert used_by_a_run("data.train=dev/corpus") == [["a", "t"], None]


def test_the_folders_in_a_tar_file(tmp_path):
    sounds(tmp_path, "a")
    write_tar(
        tmp_path / "all.tar", {f"x/{name}.wav": (tmp_path / "a.wav").read_bytes() for name in ("train/a", "test/t")}
    )
    first, second = (list_clips("all.tar", split, Reading(RATE)) for split in ("train", "test"))
    assert len(first) == len(second) == 1 and first.byte_range(0).start < second.byte_range(0).start


@pytest.mark.parametrize("kind", ["NeMo", "Hugging Face", "Common Voice's spontaneous speech"])
def test_a_split_column(kind, tmp_path, capsys):
    rows = {"a": "train", "t": "test", "d": "dev", "b": "Train", "u": ""}
    sounds(tmp_path / "corpus/audios", *rows)
    if kind == "NeMo":
        write(
            tmp_path / "corpus/all.jsonl", *({"audio_filepath": f"audios/{n}.wav", "split": s} for n, s in rows.items())
        )
    elif kind == "Hugging Face":
        write(tmp_path / "corpus/metadata.csv", "file_name,split", *(f"audios/{n}.wav,{s}" for n, s in rows.items()))
    else:
        lines = (f"x\t{name}.wav\tA braw day\t{split}" for name, split in rows.items())
        write(tmp_path / "corpus/ss-corpus-sco.tsv", "client_id\taudio_file\ttranscription\tsplit", *lines)
    assert_apart(capsys, "corpus")
    assert "Common" not in kind or (tmp_path / "out/test.wrd").read_text() == "A braw day\n"


@pytest.mark.parametrize("training", ["train.tsv", "loose audio", "validated.tsv"])
def test_a_training_manifest_or_a_fallback_that_has_the_held_out_clips_too(training, tmp_path, capsys):
    sounds(tmp_path / "corpus/clips", *"abdt")
    tables = {"valid.tsv": "d", "test.tsv": "t"} | ({} if training == "loose audio" else {training: "abdt"})
    for name, clips in tables.items():
        if training == "validated.tsv":
            write(
                tmp_path / "corpus" / name.replace("valid.", "dev."),
                "path\tsentence",
                *(f"{n}.wav\tHej" for n in clips),
            )
        else:
            write(
                tmp_path / "corpus" / name,
                "clips" if name == "train.tsv" else ".",
                *(f"{'' if name == 'train.tsv' else '../corpus/clips/'}{n}.wav\t3200" for n in clips),
            )
    assert_apart(capsys, "corpus")
    if training == "validated.tsv":
        assert used_by_a_run("data.train=corpus/validated.tsv") == [APART["train"], None]


def test_sources_by_their_names_or_outright(tmp_path, capsys):
    sounds(tmp_path, *"abdt")
    for name, clips in {"clips": "abt", "dev": "d", "test": "t", "x": "d", "y": "t", "train_dev": "d"}.items():
        nemo(tmp_path / f"{name}.jsonl", *clips)
    assert written(capsys, "clips.jsonl", "dev.jsonl", "test.jsonl") == APART
    assert written(capsys, "clips.jsonl", "--valid", "x.jsonl", "--test", "y.jsonl") == APART
    assert_unclear(capsys, "clips.jsonl", "train_dev.jsonl")
    assert written(capsys, "clips.jsonl", "test.jsonl", "--valid", "train_dev.jsonl") == APART
    assert written(capsys, "dev.jsonl", "test.jsonl") == {"valid": ["d"], "test": ["t"]}
    assert written(capsys, "--train", "test.jsonl") == {"train": ["t"]}
    assert not (tmp_path / "out/test.tsv").exists()


def test_espnets_folders(tmp_path, capsys):
    sounds(tmp_path, *"abdt")
    for name, clips in {"tr_no_dev": "ab", "dev": "d", "eval1": "t"}.items():
        write(tmp_path / f"data/{name}/wav.scp", *(f"{clip} {clip}.wav" for clip in clips))
    assert_apart(capsys, "data")
    assert written(capsys, "data/tr_no_dev", "data/dev", "data/eval1") == APART


@pytest.mark.parametrize(
    "files",
    [
        ("x/a.wav", "x/b.wav", "d/d.wav", "hearing_test/t.wav"),
        ("train/a.wav", "train/b.wav", "d/d.wav", "test/t.wav"),
        ("x/a.wav", "x/b.wav", "d/d.wav", "dev_test/t.wav"),
    ],
)
def test_unclear_splits_are_an_error_and_the_flags_settle_them(files, tmp_path, capsys):
    sounds(tmp_path / "corpus", *(name[:-4] for name in files))
    assert_unclear(capsys, "corpus")
    with pytest.raises(W2vError, match="--test SOURCE"):
        used_by_a_run("data.train=corpus")
    assert written(capsys, "corpus", "--valid", "corpus/d", "--test", f"corpus/{files[3][:-6]}") == APART


@pytest.mark.parametrize(
    ("name", "line"),
    [("testing_list.txt", "t.wav"), ("a/b/c/test/wav.scp", "t t.wav"), ("table.csv", "wav,split\nt.wav,test")],
)
def test_so_is_a_list_of_held_out_clips_that_we_cannot_read(name, line, tmp_path, capsys):
    sounds(tmp_path / "corpus", *"at")
    write(tmp_path / "corpus" / name, line)
    assert_unclear(capsys, "corpus")
    assert written(capsys, "--train", "corpus", "--test", "corpus/t.wav") == {"train": ["a"], "test": ["t"]}


def test_a_split_that_is_a_link_into_the_rest(tmp_path, capsys):
    sounds(tmp_path / "corpus/all", "x/a", "x/b", "y/d", "z/t")
    (tmp_path / "corpus/dev").symlink_to("all/y")
    (tmp_path / "corpus/test").symlink_to("all/z")
    assert_apart(capsys, "corpus")


def test_held_out_manifests_of_another_format_beside_one_of_everything(tmp_path, capsys):
    sounds(tmp_path, *"abdt")
    write(tmp_path / "corpus/wav.scp", *(f"{clip} {clip}.wav" for clip in "abdt"))
    write(tmp_path / "corpus/test/wav.scp", "t t.wav")
    nemo(tmp_path / "corpus/dev.jsonl", "d")
    assert_apart(capsys, "corpus")


def test_a_manifest_in_each_splits_folder(tmp_path, capsys):
    for split, clips in {"train": "ab", "dev": "d", "test": "t"}.items():
        sounds(tmp_path / "corpus" / split, *clips)
        nemo(tmp_path / "corpus" / split / "manifest.jsonl", *clips, text="said")
    assert_apart(capsys, "corpus")
    assert (tmp_path / "out/test.wrd").read_text() == "said\n"
    assert written(capsys, "corpus/test/manifest.jsonl") == {"test": ["t"]}


def test_a_folder_of_held_out_manifests_has_nothing_to_train_on(tmp_path):
    sounds(tmp_path / "corpus", "t")
    nemo(tmp_path / "corpus/test.jsonl", "t")
    with pytest.raises(W2vError, match="has no train split, only test"):
        used_by_a_run("data.train=corpus")


def test_segments_overlap_by_their_sound_and_through_links(tmp_path):
    sounds(tmp_path / "audio", "a")
    (tmp_path / "link").symlink_to("audio")
    rows = ({"audio_filepath": "audio/a.wav", "offset": start, "duration": 0.1} for start in (0, 0.05, 0.1))
    write(tmp_path / "x.jsonl", *rows)
    nemo(tmp_path / "y.jsonl", "link/a", offset=0.099, duration=0.1)
    assert open_data(micro("data.train=x.jsonl", "data.valid=y.jsonl"))[0].unused == [1, 2]
    with pytest.raises(W2vError, match=r"Every clip of x\.jsonl is also a validation or test clip"):
        open_data(micro("data.train=x.jsonl", "data.valid=audio"))


def test_a_resume_refuses_to_validate_on_what_it_has_trained_on(corpus, tmp_path):
    train_until(2, run_config(corpus, "run"))
    with pytest.raises(W2vError, match="it trains on 1 clips that are held out"):
        train(run_config(corpus, "run", f"data.valid={corpus}/03.wav"))


def test_eval_says_which_split_it_scored(trained_run, tmp_path, capsys):
    sounds(tmp_path / "corpus", "train/a", "train/b", "train/c", "dev/d", "test/t", "test/u")
    for arguments, expected in {
        "corpus": ("valid", 1),
        "corpus --split test": ("test", 2),
        "corpus/train": ("all", 3),
    }.items():
        assert evaluate.main([str(trained_run), "--json", "--data", *arguments.split()]) == 0
        results = json.loads(capsys.readouterr().out)
        assert (results["split"], results["clips"]) == expected
    assert "Scored the valid split of corpus" in command(capsys, evaluate, trained_run, "--data", "corpus")[1]
    assert command(capsys, evaluate, trained_run, "--data", "corpus/train", "--split", "test")[0] == 2
