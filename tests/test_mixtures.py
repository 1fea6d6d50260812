"""Several corpora in one run."""

import json
import re
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.mixtures import drawn, made_up_languages
from tests.corpora import sound, write
from tests.helpers import (
    MICRO,
    assert_same_run,
    command,
    finish,
    micro,
    needs_xla,
    run_config,
    start_python,
    train_arguments,
    train_until,
    write_corpus,
)
from tests.test_layouts import LAUNCH, assert_same_training
from tests.test_manifest_formats import write_manifests
from w2v_xla import W2vError, load_config, train
from w2v_xla.cli import evaluate, plan, report
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import TrainingSchedule, apportioned
from w2v_xla.data.table import TableBuilder
from w2v_xla.training.run_folder import read_metrics


def table_of(name, *rows):
    """Each row is a language, a number of clips and their length."""
    builder = TableBuilder(name, "/")
    for language, clips, length in rows:
        for _ in range(clips):
            builder.add("", length, language=language)
    return builder.build()


UNLIKE = Mixture([table_of("a", (None, 900, 1_000)), table_of("b", ("fi", 5, 18_000), ("et", 5, 2_000))])


@pytest.mark.parametrize("fit", ["pad", "crop"])
@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ([], [90, 9, 1]),
        (["data.sampling_alpha=0.5"], [90**0.5, 3, 1]),
        (["data.sampling_alpha=0"], [1, 1, 1]),
        (["data.weights=[1,3]"], [1, 2.7, 0.3]),
        (["data.weights=[0.5,0.2,0.3]"], [5, 2, 3]),
    ],
)
def test_the_audio_is_drawn_in_the_shares_asked_for(settings, asked, fit):
    """The corpora's clips are short, long and in between, so shares of clips or of crops would be far off."""
    shares, _ = drawn(UNLIKE, micro(*settings, f"data.fit={fit}", "train.batch_seconds=8"), 1_000)
    assert UNLIKE.names == ["a", "b:fi", "b:et"]
    assert shares == pytest.approx(np.divide(asked, sum(asked)), rel=0.02)


def test_with_128_languages_too_and_in_as_many_shapes_as_with_one():
    config = load_config("tpu_base", ["data.sampling_alpha=0.5"])
    mixture = made_up_languages(128, 10_000, (3, 25))
    shares, shapes = drawn(mixture, config, 1_000)
    asked = np.sqrt(np.bincount(mixture.corpus_ids, np.where(mixture.lengths >= 32_000, mixture.lengths, 0)))
    assert shares == pytest.approx(asked / asked.sum(), rel=0.02)
    assert shapes == drawn(made_up_languages(1, 10_000, (8, 8)), config, 100)[1] == config.data.num_buckets


def test_a_single_corpus_keeps_the_order_of_the_first_release():
    builder = TableBuilder("one", "/")
    for length in np.random.default_rng(0).integers(1000, 9000, 50).tolist():
        builder.add("", length)
    steps = TrainingSchedule(make_buckets(Mixture([builder.build()]), micro(), 2), 1, 1).steps(40, 46, Layout())
    assert [step.micro_batches[0].clips for step in steps] == [
        [12, 38],
        [46, 14],
        [45, 21],
        [42, 23, 44, 6],
        [33, 35],
        [30, 26],
    ]


def test_each_corpus_goes_through_its_clips_and_an_update_depends_on_its_number_alone():
    config = micro("data.sampling_alpha=0")
    schedule = TrainingSchedule(make_buckets(UNLIKE, config, 1), 3, 4)
    steps = list(schedule.steps(0, 300, Layout(4)))
    assert list(schedule.steps(170, 175, Layout(4))) == steps[170:175]
    counts = Counter(clip for step in steps for batch in step.micro_batches for clip in batch.clips)
    assert len(counts) == len(UNLIKE)
    assert [np.ptp([counts[clip] for clip in clips]) <= 1 for clips in (range(900), range(905, 910))] == [True, True]


@pytest.mark.parametrize("seed", range(5))
def test_apportioning_adds_up_and_takes_nothing_back(seed):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, 3, 37) * (rng.random(37) < 0.7)
    totals = np.arange(300) + 10**11 * (seed % 2)
    counts = np.array([apportioned(int(total), weights.tolist()) for total in totals])
    assert (counts.sum(1) == totals).all() and (np.diff(counts, axis=0) >= 0).all()
    assert np.abs(counts - np.outer(totals, weights / weights.sum())).max() < 3 and not counts[:, weights == 0].any()


def test_lists_in_a_file_on_the_command_line_and_in_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.yaml", "data:", "  train: [x, s3://b/y]", "  weights: [1, 2e0]")
    assert (load_config("a.yaml").data.train, load_config("a.yaml").data.weights) == (["x", "s3://b/y"], [1, 2])
    assert micro('data.train=[no, 007,s3://b/c,"a,b"]').data.train == ["no", "007", "s3://b/c", "a,b"]
    (tmp_path / "[old]").mkdir()
    assert [micro(f"data.valid={path}").data.valid for path in ("[old]", "[new]/x")] == ["[old]", "[new]/x"]
    monkeypatch.setenv("W2V_DATA", "[a,b]")
    recipe = {"criterion.infonce": "true", "dataset.max_tokens": 1_400_000, "optimization.lr": 1e-4}
    write(tmp_path / "recipe.yaml", "model._name: wav2vec2", *(f"{key}: {value}" for key, value in recipe.items()))
    assert micro().data.train == load_config("recipe.yaml").data.train == ["a", "b"]
    assert load_config("recipe.yaml", ["data.train=[c,d]"]).data.train == ["c", "d"]
    write(tmp_path / "b.yaml", "data:", "  train: [sv, no]")
    with pytest.raises(W2vError, match=r"b\.yaml: data\.train .* read as False\. Put it in quotes"):
        load_config("b.yaml")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=[a,a]", "data.train must be a list of different paths"),
        ("data.train=[a,", "the list is not closed"),
        ("data.train=[a,[b]]", "is not a list of paths"),
        ("data.weights=[1,0]", "data.weights must be a list of numbers above 0"),
        ("data.weights=[1,.nan]", "data.weights must be a list of numbers above 0"),
        ("data.weights=3", "data.weights must be a list of numbers"),
        ("data.weights=[1,2,3,4]", "data.weights has 4 values.*which has 2.*3 corpora: a, b:fi, b:et"),
        ("data.sampling_alpha=-1", "data.sampling_alpha must be from 0"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(W2vError, match=message):
        UNLIKE.shares(micro(setting).data, 0)


@pytest.fixture
def two(tmp_path, capsys):
    """A packed corpus, and segments in two languages. Each has a validation split, and they share a file's name."""
    write_manifests(capsys, tmp_path / "packed", write_corpus(tmp_path / "a", 16), "--pack", "--valid-fraction", 0.2)
    for seed, split in enumerate(["train", "valid"]):
        sound(tmp_path / f"b/{split}.wav", 2, seed)
        rows = [{"offset": n / 4, "duration": 0.1 + n / 60, "lang": ("fi", "<et>")[n % 3 == 2]} for n in range(7)]
        write(tmp_path / f"b/{split}.jsonl", *({"audio_filepath": f"{split}.wav"} | row for row in rows))
    return f"[{tmp_path}/packed,{tmp_path}/b]", [f"{tmp_path}/{name}" for name in ("packed", "b:fi", "b:<et>")]


def test_each_corpus_has_its_figures_in_the_plan_the_metrics_and_the_report(two, tmp_path, capsys):
    data, names = two
    settings = (f"data.train={data}", "data.weights=[2,1,1]")
    assert plan.main(["--config", str(MICRO), *settings, "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["corpora"]
    assert [(each["name"], each["share"]) for each in planned] == list(zip(names, [0.5, 0.25, 0.25]))
    assert planned[2]["hours"] * 3600 == pytest.approx(0.2 + 7 / 60, abs=1e-4)
    assert planned[2]["passes"] / planned[1]["passes"] == pytest.approx(planned[1]["hours"] / planned[2]["hours"])
    assert re.search(r"25\.00% +[\d.]+  \S+b:fi\n", command(capsys, plan, "--config", MICRO, *settings)[1])

    train(run_config(data, run := tmp_path / "run", settings[1]))
    assert json.loads((run / "run.json").read_text())["corpora"] == planned
    (valid,) = (line for line in read_metrics(str(run)) if line["split"] == "valid")
    parts = list(valid["corpora"].values())
    assert list(valid["corpora"]) == names and [part["clips"] for part in parts] == [3, 5, 2]
    weights = [part["masked_frames"] for part in parts]
    assert valid["loss"] == pytest.approx(np.average([part["loss"] for part in parts], weights=weights))
    assert evaluate.main([str(run), "--data", names[0], "--json", "--device", "cpu", "--precision=fp32"]) == 0
    alone = json.loads(capsys.readouterr().out)
    for key in ("masked_frames", "contrastive_loss", "accuracy"):
        assert alone[key] == pytest.approx(parts[0][key], rel=1e-5)
    assert f"{names[1]}: 5 clips, loss" in command(capsys, evaluate, run, "--data", data, "--device", "cpu")[1]
    assert f"valid {names[1]}/loss" in EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    assert report.main([str(run)]) == 0
    page = (run / "report.html").read_text()
    assert f"<td>{tmp_path}/b:&lt;et&gt;</td><td>2</td><td>{parts[2]['loss']:.3f}</td>" in page and "<et>" not in page


def test_a_mixture_resumes_on_the_same_corpora_and_shares_only(two, tmp_path, caplog):
    data, _ = two
    train(run_config(data, unbroken := tmp_path / "unbroken", "data.valid="))
    train_until(3, run_config(data, run := tmp_path / "run", "data.valid="))
    for other, setting, message in [
        (data, "data.sampling_alpha=0.5", "data.sampling_alpha was 1.0 and is now 0.5"),
        (data, "data.weights=[1,1]", "data.weights was None"),
        (tmp_path / "packed", "data.valid=", "it had 2 entries and has 1"),
        (f"[{tmp_path}/packed,{tmp_path}/b/valid.jsonl]", "data.valid=", r"in \S+valid.jsonl, train.wav from sample 0"),
    ]:
        with pytest.raises(W2vError, match=message):
            train(run_config(other, run, setting))
    moved = shutil.move(tmp_path / "b", tmp_path / "moved")
    (moved / "train.jsonl").write_text((moved / "train.jsonl").read_text().replace("<et>", "fi"))
    train(run_config(f"[{tmp_path}/packed,{moved}]", run, "data.valid="))
    assert "languages have changed" in caplog.text
    assert_same_run(run, unbroken)


def test_bad_files_of_one_name_in_two_corpora_are_told_apart(tmp_path, caplog):
    for name in "ab":
        write_corpus(tmp_path / name, 3)
        write(tmp_path / name / "train.tsv", ".", *(f"0{n}.wav\t3000" for n in range(3)))
        for n in range(3):
            sound(tmp_path / f"{name}/0{n}.wav", 3000 / 16_000)
        (tmp_path / name / "01.wav").write_bytes(b"no audio")
    config = run_config(f"[{tmp_path}/a,{tmp_path}/b]", tmp_path / "run")
    train_until(4, config)
    assert read_metrics(config.run_dir)[-1]["bad_files"] == 2
    sound(tmp_path / "a/01.wav", 3000 / 16_000)
    train(config)
    assert read_metrics(config.run_dir)[-1]["bad_files"] == 1


def test_a_run_that_began_before_its_folders_manifest_was_read_goes_on(tmp_path, monkeypatch, caplog):
    folder = write_corpus(tmp_path / "audio", 8)
    train(run_config(folder, tmp_path / "unbroken"))
    train_until(3, run_config(folder, tmp_path / "run"))
    write(folder / "wav.scp", "only 03.wav")
    train(run_config(folder, tmp_path / "run"))
    assert "as a plain folder or manifest" in caplog.text
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


KILLED = """
import os, signal, sys
from w2v_xla.cli import train
from w2v_xla.training.loop import Trainer
one_update = Trainer._train_one_update
def until_the_fifth(trainer, loaded, update):
    if update == 5:
        trainer.folder.wait()
        os.killpg(0, signal.SIGKILL)
    one_update(trainer, loaded, update)
Trainer._train_one_update = until_the_fifth
train.main(sys.argv[1:])
"""


@pytest.mark.release
@needs_xla
def test_a_mixed_packed_run_that_is_killed_resumes_exactly_on_any_devices(two, tmp_path, capsys):
    write_manifests(capsys, tmp_path / "packed-b", tmp_path / "b", "--pack")
    data = f"[{tmp_path}/packed,{tmp_path}/packed-b]"
    settings = ("data.sampling_alpha=0.5", "train.batch_seconds=2", "checkpoint.every_updates=3", "data.num_workers=2")
    train(run_config(data, unbroken := tmp_path / "unbroken", *settings))
    finish(start_python("-c", KILLED, *train_arguments(data, run := tmp_path / "run", *settings)), -signal.SIGKILL)
    elsewhere = {
        "xla": (["-m", "w2v_xla.cli.train", "--device", "xla"], {"CPU_NUM_DEVICES": "4"}),
        "gloo": (["-c", LAUNCH, "-m", "w2v_xla.cli.train"], {}),
    }
    for name, (program, environment) in elsewhere.items():
        shutil.copytree(run, tmp_path / name)
        output = finish(
            start_python(*program, *train_arguments(data, tmp_path / name, *settings), environment=environment)
        )
        assert "Resuming after update 3" in output and re.search(r"= [24] device\(s\)", output)
        assert_same_training(tmp_path / name, unbroken, validated=10)
    train(run_config(data, run, *settings))
    assert_same_run(run, unbroken)
