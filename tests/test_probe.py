"""w2v-eval --labels probes the scored clips, in folds that share no speaker."""

import json

import numpy as np
import pytest
import soundfile

from w2v_xla import W2vError
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import TableBuilder
from w2v_xla.inference.evaluate import evaluate
from w2v_xla.inference.folds import FOLD_COUNT, assign_folds, group_clips
from w2v_xla.inference.labels import Label, read_labels


def make_tone(frequency, seed):
    generator = np.random.default_rng(seed)
    return 0.3 * np.sin(np.arange(2000) * frequency + generator.random()) + 0.01 * generator.standard_normal(2000)


def make_mixture(root, names, columns=None):
    builder = TableBuilder(str(root), str(root))
    for index, name in enumerate(names):
        builder.add(name, 2000, columns=columns[index] if columns else {})
    return Mixture([builder.build()])


def run_probe(model, directory, rows, labels, **options):
    (directory / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "labels.tsv").write_text("".join(f"{name}\t{label}\n" for name, label in labels.items()))
    arguments = (str(model), str(directory / "clips.jsonl"), str(directory / "labels.tsv"))
    return evaluate(*arguments, device="cpu", precision="fp32", **options)[0]


def test_label_that_only_speaker_identity_predicts_scores_low(trained_run, tmp_path):
    rows = [{"audio_filepath": f"{index}.wav", "speaker": f"s{index % 6}"} for index in range(24)]
    for index in range(24):
        soundfile.write(tmp_path / f"{index}.wav", make_tone(0.2 + 0.3 * (index % 6), index), 16_000)
    parity = {f"{index}.wav": index % 2 for index in range(24)}
    disjoint = run_probe(trained_run, tmp_path, rows, parity)["probe"]
    identity = run_probe(trained_run, tmp_path, rows, {row["audio_filepath"]: row["speaker"] for row in rows})["probe"]
    assert (disjoint["folds_by"], identity["folds_by"]) == ("speaker", "recording")
    assert disjoint["layers"][0]["accuracy"] < 0.7 and identity["layers"][0]["accuracy"] > 0.9


def test_probe_takes_the_segments_of_the_scored_split(trained_run, tmp_path):
    """Each recording has both tones, so only its segments show the class."""
    rows, labels = [], {}
    for index in range(8):
        soundfile.write(tmp_path / f"{index}.wav", np.r_[make_tone(0.1, index), make_tone(1.5, index)], 16_000)
        row = {"audio_filepath": f"{index}.wav", "duration": 0.125, "split": "test" if index < 5 else "train"}
        rows += [row | {"offset": 0}, row | {"offset": 0.125}]
        labels |= {f"{index}.wav from sample 2,000": "high", f"{index}.wav": "low"}
    results = run_probe(trained_run, tmp_path, rows, labels, split="test")
    probe = results["probe"]
    assert (results["split"], results["clips"], probe["clips"], probe["unmatched_labels"]) == ("test", 10, 10, 6)
    assert probe["folds_by"] == "recording" and probe["layers"][0]["accuracy"] == 1


@pytest.mark.parametrize(
    ("pattern", "expected_grouping"),
    [
        ("{speaker}-7-{index}.flac", "speaker"),
        ("{speaker}/7/{speaker}_7_{index}.flac", "speaker"),
        ("{label}/a{speaker}_nohash_{index}.wav", "speaker"),
        ("{label}/s{speaker}/{index}.wav", "directory"),
    ],
)
def test_speakers_are_read_from_paths(pattern, expected_grouping, tmp_path):
    names = [pattern.format(speaker=index // 2, label=index % 2, index=index) for index in range(8)]
    grouping, groups = group_clips(make_mixture(tmp_path, names), {n: Label(str(n % 2), "") for n in range(8)})
    assert grouping == expected_grouping and len(set(groups)) == 4 and (groups[::2] == groups[1::2]).all()


def test_classes_without_two_speakers_are_rejected(tmp_path):
    mixture = make_mixture(tmp_path, [f"{index}.wav" for index in range(4)])
    with pytest.raises(W2vError, match="speakers"):
        group_clips(mixture, {index: Label(str(index % 2), "anna") for index in range(4)})


def test_folds_keep_groups_whole_and_classes_balanced():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(20), 3))
    folds = assign_folds(groups % 2, groups)
    assert len(set(zip(groups, folds))) == 20
    assert np.bincount(2 * folds + groups % 2).tolist() == [6] * 2 * FOLD_COUNT


def test_labels_match_packed_clips_and_give_speakers(tmp_path):
    sources = [{"source_filepath": str(tmp_path / f"{name}.wav")} for name in "aab"]
    mixture = make_mixture(tmp_path, [f"shard.tar:{start}:9" for start in range(3)], sources)
    (tmp_path / "labels.tsv").write_text("path\tclass\tnote\tspeaker\na.wav\tx\t1\tanna\nb.wav\ty\t2\tben\n")
    labels = read_labels(str(tmp_path / "labels.tsv"), mixture).by_clip
    assert list(labels.values()) == [("x", "anna"), ("x", "anna"), ("y", "ben")]


def test_labels_that_look_alike_are_one_class(tmp_path, caplog):
    classes = ["New York", "New\u00a0York", "caf\u00e9\u200b", "cafe\u0301", "new york"]
    (tmp_path / "labels.tsv").write_text("".join(f"{index}.wav\t{name}\n" for index, name in enumerate(classes)))
    labels = read_labels(str(tmp_path / "labels.tsv"), make_mixture(tmp_path, [f"{n}.wav" for n in range(5)])).by_clip
    expected = ["New York", "New York", "caf\u00e9", "caf\u00e9", "new york"]
    assert [label.class_name for label in labels.values()] == expected and "only in case" in caplog.text
