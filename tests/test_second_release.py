"""Runs that the second release really began, by its own code from git, go on with their clips, text and alphabet."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

from tests.corpora import write, write_tar
from tests.helpers import MICRO, ROOT, final_state, write_corpus
from w2v_xla import load_config, load_model, train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.data.layout import Layout
from w2v_xla.training.run_folder import read_metrics
from w2v_xla.training.start import starting_point

COMMIT = "dd18ecf"
SETTINGS = ("checkpoint.every_updates=3", "train.validate_every=3", "train.log_every=1")
CTC = ("objective=ctc", "ctc.plain_text=true")
# The preset that each starts from, and its settings. Today's rules would read each of these corpora otherwise.
RUNS = {
    "folders": (str(MICRO), "data.train=folders"),
    "kaldi": (str(MICRO), "data.train=kaldi", *CTC),
    "nemo": (str(MICRO), "data.train=nemo", *CTC),
    **{name: (str(MICRO), f"data.train={name}", *CTC) for name in ("cuts", "shards", "letters", "voice")},
    "frozen": (
        "ctc_1h",
        "data.train=nemo",
        "init_from=folders-run",
        "train.batch_seconds=1",
        "train.device_batch_seconds=1",
    ),
}
RUNS["frozen"] += ("device=cpu", "train.max_updates=6", "data.num_workers=0")
OLD_RUNS = """
import json, sys, w2v_xla
for name, (preset, *settings) in json.loads(sys.argv[1]).items():
    w2v_xla.train(w2v_xla.load_config(preset, [*settings, f"run_dir={name}-run"]))
w2v_xla.convert_model("nemo-run", "export", "hf")
"""


def write_other_formats(folder, paths):
    supervision = {"id": "s", "start": 0, "duration": 0.07, "text": "a"}
    cuts = [
        {"start": 0, "duration": 0.07, "supervisions": [supervision, supervision | {"id": "t", "text": math.nan}]}
        | {"recording": {"sources": [{"type": "file", "source": str(path)}]}}
        for path in paths
    ]
    write(folder / "cuts/train.jsonl", *cuts)
    members = {path.name: path.read_bytes() for path in paths} | {"00.txt": b"a", "01.words.txt": b"b"}
    write_tar(folder / "shards/a.tar", members | {f"0{n}.json": b'{"sentence": "c"}' for n in range(2, 6)})
    write(folder / "letters/train.tsv", "../folders/train", *(path.name for path in paths))
    write(folder / "letters/train.ltr", *["a ng | b |"] * len(paths))
    rows = (f"{path}\tab\tcd\t{'test' if path == paths[0] else 'train'}" for path in paths)
    write(folder / "voice/train.tsv", "path\tsentence\ttext\tsplit", *rows)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    archive = subprocess.run(["git", "archive", COMMIT, "w2v_xla", "configs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, with {COMMIT}")
    folder = tmp_path_factory.mktemp("begun")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    decoder_path = folder / "w2v_xla/data/decoders/pyav.py"  # That release passes an argument that PyAV 19 removed.
    decoder_path.write_text(decoder_path.read_text().replace(', metadata_errors="ignore"', ""))
    for seed, split in enumerate(("train", "dev", "test")):
        write_corpus(folder / "folders" / split, 6, seed)
        write(folder / "folders" / split / "listed.jsonl", {"audio_filepath": "00.wav"})
    write(folder / "folders/train/00.txt", "beside")
    for name, split in {"train_nodev": "train", "train_dev": "dev"}.items():
        write(folder / f"kaldi/{name}/wav.scp", *(f"u{n} folders/{split}/0{n}.wav" for n in range(6)))
        write(folder / f"kaldi/{name}/text", *(f"u{n} İl·l <x> a'" for n in range(6)))
    odd = [
        {"text": math.nan},
        {"text": "a", "_skipme": 1},
        {"text": "n", "duration": 0.07},
        {"normalized_text": "q"},
        {},
    ]
    rows = [{"audio_filepath": f"../folders/train/0{n}.wav"} | row for n, row in enumerate([*odd, {"text": "A:n"}])]
    write(folder / "nemo/train.jsonl", *rows)
    write(folder / "nemo/valid.jsonl", rows[5])
    write_other_formats(folder, sorted(folder.glob("folders/train/*.wav")))
    for path in write_corpus(folder / "edited", 3).iterdir():
        body = path.read_bytes()[8:] + b"LGWV" + (6000).to_bytes(4, "little") + bytes(range(200)) * 30
        path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
    runs = {name: (*run, *SETTINGS) for name, run in RUNS.items()} | {"edited": (str(MICRO), "data.train=edited")}
    subprocess.run([sys.executable, "-c", OLD_RUNS, json.dumps(runs)], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_it_ends_as_it_did_under_that_release(name, begun, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(begun)
    run, whole = shutil.copytree(begun / f"{name}-run", tmp_path / "run"), begun / f"{name}-run"
    shutil.rmtree(run / "checkpoints/000000006")
    preset, *settings = RUNS[name]
    assert train(load_config(preset, [*settings, *SETTINGS, f"run_dir={run}"])).finished
    torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)
    ours, theirs = ([(each["split"], each.get("wer")) for each in read_metrics(str(path))] for path in (run, whole))
    assert ours == theirs and ("it trains on 2 clips that are held out" in caplog.text) == (name == "folders")
    assert newest_checkpoint(str(run)).progress.best_update == newest_checkpoint(str(whole)).progress.best_update
    assert train(load_config(preset, [*settings, *SETTINGS, f"run_dir={run}", "train.max_updates=7"])).finished


def test_a_run_keeps_the_values_that_its_preset_had(begun):
    checkpoint = newest_checkpoint(str(begun / "folders-run"))
    checkpoint.config = load_config("continue_large", ["train.batch_seconds=3000", "optimizer.warmup_updates=7500"])
    config = starting_point(load_config("continue_large"), checkpoint, Layout())[0]
    assert (config.train.batch_seconds, config.optimizer.warmup_updates) == (3000, 7500)


def test_a_run_on_files_with_an_editors_chunk_goes_on(begun, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(begun)
    run = shutil.copytree(begun / "edited-run", tmp_path / "run")
    assert train(load_config(MICRO, ["data.train=edited", f"run_dir={run}", "train.max_updates=7"])).finished
    assert caplog.text.count("Corrected: ") == 3


def test_its_exports_keep_their_rules_for_text(begun):
    assert load_model(begun / "export").config.ctc.text_rules == 2
