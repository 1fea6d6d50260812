"""Trained weights and users' files are never dropped, replaced or left stale."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.corpora import sound, write
from tests.helpers import (
    LAYER_NORM,
    command,
    contents,
    ctc_config,
    made_up_texts,
    run_config,
    train_until,
    waveform,
    weights_of,
    write_jsonl,
)
from w2v_xla import W2vError, convert_model, load_config, load_model, storage, train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.cli import convert, evaluate, features, manifest, report, transcribe


def assert_refused_and_unchanged(config, folder, message):
    before = contents(folder)
    with pytest.raises(W2vError, match=message):
        train(config)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "texts", [[""] * 24, ["ab", "ab" * 99, *made_up_texts(24)[2:]], ["ab", "", *made_up_texts(24)[2:]]]
)
def test_a_resume_without_its_transcripts_changes_nothing(texts, corpus, tmp_path):
    listed = write_jsonl(tmp_path / "all.jsonl", corpus, made_up_texts(24))
    train_until(2, config := ctc_config(listed, tmp_path / "run"))
    write_jsonl(listed, corpus, texts)
    assert_refused_and_unchanged(config, tmp_path / "run", "has no transcripts|1 of its clips are of no use now")


def test_a_finished_run_does_not_pass_for_another(recogniser, trained_run, transcribed, tmp_path):
    run = shutil.copytree(recogniser, tmp_path / "run")
    same = (f"init_from={trained_run}/", "train.validate_every=2", "optimizer.ema_decay=0.5")
    for setting, message in {
        f"init_from={recogniser}": "started from .* and not from",
        "optimizer.lr=0.5": "optimizer.lr was 0.001",
        "train.max_updates=4": "is at update 6 already",
    }.items():
        assert_refused_and_unchanged(ctc_config(transcribed, run, *same, setting), run, message)
    assert train(ctc_config(transcribed, run, *same, "train.log_every=1")).finished


@pytest.mark.parametrize("text", ["ab q", "AB Q"])
def test_a_head_gains_a_row_for_a_new_letter_and_keeps_those_of_the_other_case(text, recogniser, corpus, tmp_path):
    listed = write_jsonl(tmp_path / "all.jsonl", corpus, [text] * 4)
    train(ctc_config(listed, tmp_path / "run", f"init_from={recogniser}", "optimizer.lr=0"))
    before = load_model(recogniser).config.ctc.alphabet
    expected = [each.upper() if each.upper() in text else each for each in before] + [text[-1]]
    assert load_model(tmp_path / "run").config.ctc.alphabet == expected
    for name in ("head.weight", "head.bias"):
        assert torch.equal(weights_of(tmp_path / "run")[name][:-1], weights_of(recogniser)[name])


def test_a_stated_alphabet_takes_the_trained_rows_in_its_own_order(recogniser, corpus, tmp_path):
    listed = write_jsonl(tmp_path / "all.jsonl", corpus, ["ab"] * 4)
    train(ctc_config(listed, tmp_path / "run", f"init_from={recogniser}", "optimizer.lr=0", 'ctc.alphabet=[b, " ", a]'))
    rows = [0, *(1 + load_model(recogniser).config.ctc.alphabet.index(each) for each in "b a")]
    assert torch.equal(weights_of(tmp_path / "run")["head.weight"], weights_of(recogniser)["head.weight"][rows])


def test_the_frozen_share_follows_the_runs_length_until_the_encoder_thaws(transcribed, tmp_path):
    presets = {name: load_config(name) for name in ("ctc_10m", "ctc_1h", "ctc_10h", "ctc_tiny")}
    assert [each.ctc.frozen_updates(each.train.max_updates) for each in presets.values()] == [10_000] * 3 + [20]
    assert [presets["ctc_1h"].ctc.frozen_updates(updates) for updates in (1, 2, 1300)] == [0, 1, 1000]
    half = ("ctc.freeze_updates=null", "ctc.freeze_fraction=0.5")
    train_until(1, ctc_config(transcribed, tmp_path / "run", *half, "train.max_updates=100"))
    for updates in (4, 12):
        train(ctc_config(transcribed, tmp_path / "run", *half, f"train.max_updates={updates}"))
        assert newest_checkpoint(str(tmp_path / "run")).config.ctc.freeze_updates == 2
    with pytest.raises(W2vError, match="the encoder would never train"):
        train(ctc_config(transcribed, tmp_path / "never", "ctc.freeze_updates=6"))


@pytest.mark.parametrize("damage", ['{"a": 0,}', '{"<pad>": 0, "a": Infinity}', '{"<pad>": 0, "a": 1, "b": 1}', None])
def test_a_head_that_cannot_be_read_stops_all_that_would_lose_it(
    damage, recogniser, transcribed, corpus, tmp_path, capsys
):
    convert_model(recogniser, hf := tmp_path / "hf", "hf")
    (hf / "vocab.json").write_text(damage) if damage else (hf / "vocab.json").unlink()
    for module, *arguments in (
        (convert, tmp_path / "out/model.pt", "--to", "fairseq"),
        (transcribe, corpus),
        (evaluate, "--data", transcribed),
    ):
        status, printed = command(capsys, module, hf, *arguments)
        assert status == 2 and "vocab.json" in printed and not (tmp_path / "out").exists()
    with pytest.raises(W2vError, match=r"vocab\.json.*ctc\.new_head=true"):
        train(ctc_config(transcribed, tmp_path / "run", f"init_from={hf}"))
    assert train(ctc_config(transcribed, tmp_path / "run", f"init_from={hf}", "ctc.new_head=true")).finished


def test_whether_to_normalise_is_asked_for_where_it_matters(corpus, tmp_path, capsys):
    train(run_config(corpus, tmp_path / "run", *LAYER_NORM, "train.max_updates=1"))
    convert_model(tmp_path / "run", hf := tmp_path / "hf", "hf")
    (hf / "preprocessor_config.json").unlink()
    status, printed = command(capsys, features, hf, corpus, "--out", tmp_path / "out")
    assert status == 2 and "does not record data.normalize" in printed
    told, right = load_model(hf, overrides=["data.normalize=false"]), load_model(tmp_path / "run")
    assert (told.features(waveform(2000)) == right.features(waveform(2000))).all()
    with pytest.raises(W2vError, match=r"data\.normalize cannot be set here"):
        load_model(tmp_path / "run", overrides=["data.normalize=true"])


def test_an_older_checkpoint_does_not_stand_in_for_a_damaged_one(recogniser, tmp_path):
    run = shutil.copytree(recogniser, tmp_path / "run")
    (run / "checkpoints/000000006/model.safetensors").write_bytes(b"")
    with pytest.raises(W2vError, match=r"of update 6, is damaged.*000000004"):
        load_model(run)


def test_features_and_reports_replace_only_their_own(recogniser, tmp_path, capsys):
    for seed, speaker in enumerate("ab"):
        sound(tmp_path / f"{speaker}/1.wav", seed=seed)
    sound(tmp_path / "b/0.wav")
    out = tmp_path / "out"
    assert [command(capsys, features, recogniser, tmp_path / "a", "--out", out)[0] for _ in range(2)] == [0, 0]
    before = contents(out)
    for arguments in ([tmp_path / "b"], [tmp_path / "a", "--layer", 0]):
        assert command(capsys, features, recogniser, *arguments, "--out", out)[0] == 2 and contents(out) == before
    assert command(capsys, report, recogniser, "--out", out / "1.npy")[0] == 2 and contents(out) == before
    assert [command(capsys, report, recogniser, "--out", out / "page.html")[0] for _ in range(2)] == [0, 0]


def test_features_default_to_fp32_and_reject_two_layers(recogniser, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("w2v_xla.inference.precision.has_bf16_instructions", lambda: True)
    sound(audio_path := tmp_path / "a.wav")
    arguments = (recogniser, audio_path, "--device=cpu", "--out", tmp_path / "out")
    assert command(capsys, features, *arguments)[0] == 0
    assert np.array_equal(np.load(tmp_path / "out/a.npy"), load_model(recogniser).features_of_file(audio_path))
    with pytest.raises(SystemExit, match="2"):
        command(capsys, features, *arguments, "--layer=0", "--layer=1")


def test_evaluation_and_report_keep_earlier_results(recogniser, trained_run, transcribed, tmp_path, capsys):
    results = []
    for options in ((), ("--ema",)):
        assert command(capsys, evaluate, recogniser, *options, "--data", transcribed, "--out", tmp_path)[0] == 0
        results.append((tmp_path / "clips.jsonl").read_bytes())
    assert (tmp_path / "clips.jsonl.old").read_bytes() == results[0] != results[1]
    assert command(capsys, report, recogniser, "--out", tmp_path / "report.html")[0] == 2
    for run_directory in (recogniser, recogniser, trained_run):
        assert command(capsys, report, run_directory, "--out", tmp_path / "run.html")[0] == 0
    assert sorted(path.name for path in tmp_path.glob("run.html*")) == ["run.html", "run.html.old"]


@pytest.mark.parametrize("options", [(), ("--pack",)])
def test_force_sets_corrected_transcripts_aside(options, corpus, tmp_path, capsys):
    listed, out = write_jsonl(tmp_path / "all.jsonl", corpus, ["a"] * 3), tmp_path / "out"
    arguments = (listed, "--out", out, "--valid-fraction", 0, *options)
    command(capsys, manifest, *arguments)
    write(out / "train.wrd", "corrected", "a", "a")
    assert command(capsys, manifest, *arguments)[0] == 2 and command(capsys, manifest, *arguments, "--force")[0] == 0
    assert [(out / name).read_text()[:2] for name in ("train.wrd", "train.wrd.old")] == ["a\n", "co"]


@pytest.mark.parametrize("stop_at", range(4))
def test_a_command_that_was_stopped_is_finished_by_the_same_again(
    stop_at, recogniser, transcribed, tmp_path, capsys, monkeypatch
):
    for module, writer, *arguments in (
        (manifest, "move", transcribed, "--out"),
        (convert, "write_bytes", recogniser, "--to", "hf"),
    ):
        whole, stopped = (tmp_path / f"{writer}-{name}" for name in ("whole", "stopped"))
        command(capsys, module, *arguments, whole)
        calls, real = iter(range(99)), getattr(storage, writer)

        def stopping(*values, calls=calls, real=real):
            real(*values)
            if next(calls) == stop_at:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(storage, writer, stopping)
            assert command(capsys, module, *arguments, stopped)[0] == 75
        assert command(capsys, module, *arguments, stopped)[0] == 0
        found, expected = ({path.name: each for path, each in contents(out).items()} for out in (stopped, whole))
        assert found == expected


def test_an_encoder_is_exported_without_a_made_up_quantizer(trained_run, tmp_path):
    from safetensors.torch import load_file, save_file

    convert_model(trained_run, tmp_path / "bare", "hf")
    path = tmp_path / "bare/model.safetensors"
    encoder = {name: x for name, x in load_file(path).items() if "wav2vec2" in name}
    save_file(encoder, path)
    convert_model(tmp_path / "bare", tmp_path / "again", "hf")
    assert load_file(tmp_path / "again/model.safetensors").keys() == encoder.keys()
    assert json.loads((tmp_path / "again/config.json").read_text())["architectures"] == ["Wav2Vec2Model"]
