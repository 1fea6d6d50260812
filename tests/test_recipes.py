"""fairseq's YAML recipes as --config."""

import dataclasses
import json
import logging
import re
import shlex
import subprocess

import pytest

from tests.helpers import ROOT, assert_same_run, assert_tensors_agree, command, train_until, weights_of
from tests.reference.load import FOLDER, Recording
from w2v_xla import W2vError, load_config, storage, train
from w2v_xla.checkpoint.format import amend_checkpoint
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.cli import train as train_command
from w2v_xla.config import differences
from w2v_xla.config.fairseq import keys
from w2v_xla.config.files import read_settings
from w2v_xla.data.layout import Layout
from w2v_xla.training.optimizer import learning_rate
from w2v_xla.training.start import starting_point


@pytest.fixture
def recipe(tmp_path):
    """The one that fairseq ran for the parity tests."""
    (tmp_path / "recipe.yaml").write_text(str(Recording("group_norm").arrays["recipe"]))
    return tmp_path / "recipe.yaml"


def test_a_recipe_trains_with_fairseqs_overrides_and_keeps_its_update_size(recipe, corpus, tmp_path, caplog):
    manifest_command.main([str(corpus), "--out", str(tmp_path / "lists")])
    overrides = [f"task.data={tmp_path / 'lists'}", f"checkpoint.save_dir={tmp_path / 'run'}", "device=cpu"]
    overrides += ["distributed_training.distributed_world_size=3", "+optimization.update_freq=[2]", "common.fp16=true"]
    with caplog.at_level(logging.INFO):
        config = load_config(recipe, [*overrides, "task.max_sample_size=2000", "optimization.max_update=2"])
    assert caplog.text.count("common.fp16") == caplog.text.count("mean nothing here") == 1
    assert (config.train.batch_seconds, config.data.fit) == (4000 * 3 * 2 / 16_000, "crop")
    assert train(config).update == 2
    assert json.loads((tmp_path / "run/run.json").read_text())["valid_clips"] == 1


@pytest.mark.parametrize(
    "override",
    [
        "model.layer_type=conformer",
        "criterion.infonce=false",
        "optimizer._name=sgd",
        "lr_scheduler._name=cosine",
        "model.quantizer_depth=2",
        "model.something_new=1",
        "dataset.max_token=5",
    ],
)
def test_a_key_that_would_change_training_is_refused_by_name(recipe, override):
    with pytest.raises(W2vError, match=override.partition("=")[0]):
        load_config(recipe, [override])


@pytest.fixture
def lists(corpus, tmp_path, monkeypatch):
    """In the working folder: subsets of 9, 4, 2 and 1 clips."""
    monkeypatch.chdir(tmp_path)
    manifest_command.main([str(corpus), "--out", "lists", "--valid-fraction", "0"])
    root, *rows = (tmp_path / "lists/train.tsv").read_text().splitlines()
    for name, part in {"train": rows[:9], "small": rows[9:13], "dev": rows[13:15], "valid": rows[15:16]}.items():
        (tmp_path / f"lists/{name}.tsv").write_text("\n".join([root, *part]))


SHORT = ("device=cpu", "optimization.max_update=1", "task.max_sample_size=2000", "dataset.num_workers=0")
RESETS = [f"checkpoint.reset_{part}=true" for part in ("optimizer", "lr_scheduler", "meters", "dataloader")]


def assert_began_from_fairseqs_weights(run_dir):
    """The first update's rate is 0."""
    assert_tensors_agree(weights_of(run_dir), Recording("group_norm").tensors("final"), 0)


@pytest.mark.parametrize(
    ("file", "overrides"),
    [
        ("saved/checkpoint_last.pt", ["checkpoint.save_dir=saved"]),
        ("saved/checkpoint_last.pt", ["checkpoint.save_dir=saved", "checkpoint.finetune_from_model=other.pt"]),
        ("saved/checkpoint_last-a.pt", ["checkpoint.save_dir=saved", "checkpoint.checkpoint_suffix=-a"]),
        ("checkpoints/checkpoint_last.pt", []),
        ("job/checkpoints/checkpoint_last.pt", ["hydra.run.dir=job"]),
        ("my model.pt", ["checkpoint.continue_once=my model.pt"]),
        ("X.pt", ["checkpoint.restore_file=X.pt", *RESETS[1:]]),
        ("X.pt", ["checkpoint.finetune_from_model=???"]),
    ],
)
def test_weights_that_fairseq_would_start_from_are_never_dropped(file, overrides, recipe, lists, capsys):
    storage.write_bytes(file, (FOLDER / "trained.pt").read_bytes())
    arguments = ["--config", recipe, "task.data=lists", "run_dir=run", *SHORT, *overrides]
    status, printed = command(capsys, train_command, *arguments)
    assert status == 2 and f"--init-from {'MODEL' if '???' in str(overrides) else shlex.quote(file)}" in printed
    assert command(capsys, train_command, *arguments, "--init-from", file)[0] == 0
    assert_began_from_fairseqs_weights("run")
    assert command(capsys, train_command, *arguments, "optimization.max_update=2")[0] == 0


def test_restore_file_with_the_four_resets_is_init_from(recipe, lists):
    overrides = ["task.data=lists", f"checkpoint.restore_file={FOLDER / 'trained.pt'}", *RESETS, *SHORT]
    assert_began_from_fairseqs_weights(train(load_config(recipe, overrides)).run_dir)


def test_any_other_value_left_unfilled_stops_a_new_run(recipe, lists):
    with pytest.raises(W2vError, match=r"leaves dataset\.train_subset as \?\?\?"):
        train(load_config(recipe, ["task.data=lists", "dataset.train_subset=???", *SHORT]))


@pytest.mark.parametrize("way", ["task.data=lists", "data.train=lists", "W2V_DATA"])
@pytest.mark.parametrize(("valid", "clips"), [("dev", 2), ("'dev,valid'", 3), ("null", 1)])
def test_subsets_are_read_however_their_folder_is_given(way, valid, clips, recipe, lists, monkeypatch):
    monkeypatch.setenv("W2V_DATA", "lists" if way == "W2V_DATA" else "elsewhere")
    overrides = ["task.data=???", "dataset.train_subset=small", f"dataset.valid_subset={valid}", *[way] * ("=" in way)]
    summary = json.loads(storage.read_bytes(f"{train(load_config(recipe, [*overrides, *SHORT])).run_dir}/run.json"))
    assert (summary["data"]["clips"], summary["valid_clips"]) == (4, clips)


def test_a_run_that_began_without_its_subset_goes_on_as_it_began(recipe, lists, caplog):
    train(load_config(recipe, ["data.train=lists", *SHORT]))
    again = ["data.train=lists", "dataset.train_subset=small", *SHORT, "optimization.max_update=2"]
    with pytest.raises(W2vError, match="holds another run"):
        train(load_config(recipe, again))
    checkpoint = newest_checkpoint("runs/recipe")
    amend_checkpoint(checkpoint.path, dataclasses.replace(checkpoint.progress, release=2))
    assert train(load_config(recipe, again)).update == 2 and "began on lists and not on lists/small.tsv" in caplog.text


def begin(recipe, *overrides, devices=1):
    """Returns the config of a new run."""
    config = load_config(recipe, ["task.max_sample_size=2000", *overrides])
    return starting_point(config, None, Layout(devices))[0]


@pytest.mark.parametrize(
    ("overrides", "cause", "fix"),
    [
        ("dataset.batch_size=1", "dataset.batch_size=1 is not followed", "dataset.batch_size=null"),
        ("optimization.stop_time_hours=3", "stop_time_hours=3 is not followed", "optimization.stop_time_hours=null"),
        ("checkpoint.keep_best_checkpoints=5", "one best checkpoint", "checkpoint.keep_best_checkpoints=null"),
        ("ema.store_ema=true ema.ema_start_update=9", "the average begins", "ema.ema_start_update=null"),
        ("defaults=[_self_,large]", "Hydra would merge in large (defaults)", "defaults=null"),
        ("common.user_dir=mine", "no code is loaded from it", "common.user_dir=null"),
        ("task.max_sample_size=null", "cropped to 250,000 samples", "task.max_sample_size=N"),
        ("optimization.max_update=0", "ends at update 400,000", "optimization.max_update=N"),
        ("lr_scheduler._name=null", "fairseq would hold it fixed", "lr_scheduler._name=polynomial_decay"),
        ("data.train=[a,b] dataset.train_subset=small", "data.train is a list", "dataset.train_subset=null"),
        ("data.train=[a,b] dataset.valid_subset=dev", "data.train is a list", "data.valid=FILE"),
        ("task.data=lists/train.tsv dataset.train_subset=small", "is a file", "dataset.train_subset=null"),
        ("task.data=lists/small.tsv dataset.train_subset=small dataset.valid_subset=dev", "a file", "data.valid=FILE"),
        ("task.data=lists dataset.valid_subset=dev,test-2h", "scored as one", "dataset.valid_subset=dev"),
    ],
)
def test_what_is_not_followed_stops_a_new_run_with_a_fix_that_works(overrides, cause, fix, recipe, lists):
    with pytest.raises(W2vError, match=f"{re.escape(cause)}.*{re.escape(fix)}"):
        begin(recipe, *overrides.split())
    begin(recipe, *overrides.split(), fix.replace("=N", "=2000"))


@pytest.mark.parametrize(
    "override",
    [
        *("dataset.batch_size=2", "dataset.validate_after_updates=9"),
        *("checkpoint.keep_best_checkpoints=1", "ema.ema_start_update=9"),
    ],
)
def test_what_costs_a_run_nothing_is_only_announced(override, recipe, caplog):
    begin(recipe)
    assert "WARNING" not in caplog.text
    begin(recipe, override)
    assert f"{override} is not followed" in caplog.text


def test_a_missing_world_size_is_one_only_on_one_device(recipe):
    silent = "distributed_training.distributed_world_size=null"
    assert begin(recipe, silent).train.batch_seconds == 4000 * 2 / 16_000  # Its update_freq is 2.
    with pytest.raises(W2vError, match="distributed_world_size=N"):
        begin(recipe, silent, devices=2)


def test_the_fix_for_a_missing_schedule_holds_the_rate(recipe):
    with pytest.raises(W2vError) as refusal:
        begin(recipe, "lr_scheduler._name=null", "optimization.lr=[0.00005]")
    config = begin(recipe, "optimization.lr=[0.00005]", *str(refusal.value).split()[-2:])
    assert learning_rate(config, config.train.max_updates - 1) == 5e-5


def test_a_stored_run_goes_on_as_it_began_though_a_new_one_is_refused(recipe, lists, caplog):
    overrides = ["task.data=lists", *SHORT, "optimization.max_update=6", "lr_scheduler._name=null"]
    unbroken, stored = (load_config(recipe, [*overrides, f"run_dir={name}"]) for name in ("unbroken", "stored"))
    unbroken.recipe_notes = stored.recipe_notes = dataclasses.replace(stored.recipe_notes, refusals=())
    train(unbroken)
    train_until(2, stored)
    caplog.clear()
    assert train(load_config(recipe, [*overrides, "run_dir=stored"])).finished and "hold it fixed" in caplog.text
    assert_same_run("stored", "unbroken")


@pytest.mark.parametrize(
    ("override", "kept"),
    [
        ("checkpoint.keep_interval_updates=-1", 5),
        ("checkpoint.keep_interval_updates=2", 0),
        ("checkpoint.keep_last=2", 0),
    ],
)
def test_checkpoints_that_fairseq_would_keep_are_kept(override, kept, recipe):
    assert begin(recipe, "checkpoint.save_interval_updates=5", override).checkpoint.keep_every_updates == kept


WHOLE_SCHEMA = """
import sys
from omegaconf import OmegaConf
from benchmarks.fairseq_trainer import whole_config
OmegaConf.save(whole_config(OmegaConf.load(sys.argv[1])), sys.argv[2], resolve=False)
OmegaConf.save(whole_config(OmegaConf.load(sys.argv[1])), sys.argv[3], resolve=True)
"""


@pytest.mark.slow
def test_a_recipe_with_every_key_of_fairseqs_schema_written_out_means_the_same(recipe, fairseq_python, tmp_path):
    written = [tmp_path / "as_hydra_writes.yaml", tmp_path / "resolved.yaml"]
    subprocess.run([fairseq_python, "-c", WHOLE_SCHEMA, recipe, *written], cwd=ROOT, check=True)
    same = ["run_dir=run", "dataset.num_workers=1", "dataset.validate_interval_updates=0"]
    same += ["checkpoint.save_interval_updates=0", "lr_scheduler.total_num_update=12"]
    for path in written:
        assert differences(load_config(path, same[:1]), load_config(recipe, same)) == {}
    named = {*keys.RENAMED, *keys.DERIVED, *keys.ANNOUNCED, *keys.TRAINING_LIMITS, *keys.LOOK_ALIKES}
    schema = read_settings(str(written[0]))
    assert named <= schema.keys()
    load_config(
        recipe,
        [f"{key}=1" for key, value in schema.items() if value is None and key not in named and "_name" not in key],
    )


@pytest.mark.slow
def test_fairseqs_own_recipes(fairseq_python):
    (folder,) = fairseq_python.parents[1].glob("lib/*/site-packages/fairseq/examples/wav2vec/config/pretraining")
    machinery = ("device", "run_dir", "data.num_workers", "train.log_every", "checkpoint.")
    machinery += ("data.fit", "masking.require_same_masks")  # The recipes crop and thin; the presets pad.
    for name, preset in (("base_librispeech", "tpu_base"), ("large_librivox", "tpu_large")):
        changed = differences(load_config(folder / f"wav2vec2_{name}.yaml"), load_config(preset))
        assert [key for key in changed if not key.startswith(machinery)] == []
    for name, seconds in (("tpu", 8 * 75), ("tpu-pod", 128 * 75)):
        config = load_config(folder / f"wav2vec2_large_librivox_{name}.yaml")
        assert (config.device, config.train.batch_seconds, config.data.num_buckets) == ("tpu", seconds, 3)
    wav2vec = folder.parents[1]
    published = [*folder.glob("wav2vec2_[bl]*"), *wav2vec.glob("config/finetuning/*"), *wav2vec.glob("xlsr/config/*")]
    assert len(published) == 15
    for path in published:
        assert not load_config(path, ["task.data=lists", "optimization.max_update=9"]).recipe_notes.refusals
    with pytest.raises(W2vError, match="layer_type=conformer"):
        load_config(folder / "wav2vec2_conformer_base_librispeech.yaml")
