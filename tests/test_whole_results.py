"""A score, a transcript or a count covers all that was asked for, or the status and the JSON say what it lacks."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.corpora import RATE, assert_clips, json_lines, sound, write
from tests.helpers import CTC, command, ctc_config, micro, run_config, waveform
from w2v_xla import W2vError, load_model, train
from w2v_xla.cli import evaluate, features, manifest, transcribe
from w2v_xla.data.table import Clip
from w2v_xla.objectives.base import Prediction, objective_of
from w2v_xla.objectives.ctc import scoring
from w2v_xla.training.run_folder import read_metrics


def rows(path, *clips):
    return write(path, *({"audio_filepath": str(name), "text": text} for name, text in clips))


def scored(capsys, model, data, status=0):
    assert evaluate.main([str(model), "--data", str(data), "--json", "--precision=fp32"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def short_windows(monkeypatch):
    for name, seconds in {"LONGEST_WHOLE_SECONDS": 4, "WINDOW_SECONDS": 3, "CONTEXT_SECONDS": 1}.items():
        monkeypatch.setattr(scoring, name, seconds)


def test_clips_of_any_length_are_scored_in_eval_and_in_validation(
    recogniser, transcribed, tmp_path, capsys, short_windows
):
    for name, samples in {"tiny": 50, "usual": 3000, "long": 9 * RATE + 7}.items():
        soundfile.write(tmp_path / f"{name}.wav", waveform(samples), RATE)
    alone = scored(capsys, recogniser, rows(tmp_path / "one.jsonl", ("usual.wav", "ab")))
    long = scored(capsys, recogniser, rows(tmp_path / "long.jsonl", ("long.wav", "ab " * 100)))
    listed = rows(tmp_path / "all.jsonl", ("tiny.wav", "é é"), ("usual.wav", "ab"), ("long.wav", "ab " * 100))
    results = scored(capsys, recogniser, listed)
    assert [results[key] for key in ("clips", "words", "clips_without_loss", "missing")] == [3, 103, 2, []]
    assert results["wer"] * 103 == pytest.approx(2 + alone["wer"] + 100 * long["wer"]) and long["loss"] is None
    assert results["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    whole = load_model(recogniser).transcribe_file(tmp_path / "long.wav").text
    assert len(long["examples"][0]["transcript"]) == pytest.approx(len(whole), rel=0.1)
    train(ctc_config(transcribed, tmp_path / "run", f"data.valid={tmp_path / 'long.jsonl'}"))
    assert read_metrics(str(tmp_path / "run"))[-1]["words"] == 100 and load_model(tmp_path / "run", best=True)


def test_windows_that_place_their_letters_a_frame_apart_neither_lose_nor_double_one():
    objective = objective_of(micro(*CTC, 'ctc.alphabet=[" ", a, b]'))
    model, outputs = objective.config.model, np.zeros(400, int)
    outputs[2::7] = np.random.default_rng(0).integers(1, 4, 57)
    text = " ".join(word for word, *_ in objective.alphabet.words(outputs))
    pieces = [
        Prediction(
            first * model.hop, 119 * model.hop + model.receptive_field, [np.roll(outputs, n % 2)[first : first + 120]]
        )
        for n, first in enumerate(range(0, 281, 70))
    ]
    assert objective.score_clip(Clip("a.wav", text=text), pieces).example["transcript"] == text


def test_eval_names_each_clip_that_it_could_not_score(recogniser, trained_run, valid_corpus, tmp_path, capsys):
    (tmp_path / "junk.wav").write_text("junk")
    good = [(valid_corpus / f"0{clip}.wav", "ab") for clip in range(4)]
    listed = rows(tmp_path / "all.jsonl", *good, ("junk.wav", "ab"), (valid_corpus / "05.wav", None))
    results = scored(capsys, recogniser, listed, status=1)
    assert (results["clips"], results["missing_clips"]) == (4, 2)
    assert "junk.wav" in results["missing"][0] and "line 6): it has no transcript" in results["missing"][1]
    assert scored(capsys, trained_run, listed, status=1)["clips"] == 5


def test_transcribe_and_features_take_every_split_and_count_what_they_lack(recogniser, valid_corpus, tmp_path, capsys):
    assert (
        command(capsys, manifest, valid_corpus, "--out", packed := tmp_path / "m", "--pack", "--valid-fraction", 0.3)[0]
        == 0
    )
    assert transcribe.main([str(recogniser), str(packed)]) == 0 and len(capsys.readouterr().out.splitlines()) == 7
    assert "7 of 7 files" in command(capsys, features, recogniser, packed, "--out", tmp_path / "all")[1]
    write(tmp_path / "kaldi/wav.scp", f"u1 {valid_corpus}/00.wav", "u2 ffmpeg -i a.m4a -f wav - |", "u3 gone.wav")
    folder = shutil.copytree(valid_corpus, tmp_path / "folder")
    (folder / "disk").symlink_to("unmounted")
    (folder / "06.wav").rename(folder / "no suffix")
    (folder / "notes.docx").write_text("no sound")
    for source, done in ((tmp_path / "kaldi", 1), (folder, 6)):
        assert transcribe.main([str(recogniser), str(source), "--json"]) == 1
        lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert ["error" in line for line in lines] == [False] * done + [True] * 2
        status, printed = command(capsys, features, recogniser, source, "--out", tmp_path / f"of-{done}")
        assert status == 1 and f"{done} of {done + 2} files" in printed


@pytest.mark.parametrize("settings", [("objective=ctc", "data.max_samples=2500"), ("data.min_samples=3500",)])
def test_a_run_that_would_leave_out_much_of_its_audio_stops(settings, transcribed, tmp_path):
    with pytest.raises(W2vError, match=r"only .* s of its .* s of audio can be used.* data\.max_left_out_fraction"):
        train(run_config(transcribed, tmp_path, *settings))
    assert train(run_config(transcribed, tmp_path, *settings, "data.max_left_out_fraction=0.9")).finished


def test_a_transcript_is_of_the_whole_file_unless_its_row_gives_an_offset(tmp_path, capsys):
    first, second = sound(tmp_path / "a.wav", 2), sound(tmp_path / "b.wav", 2, seed=1)
    lines = [{"audio_filepath": "a.wav", "duration": 1, "text": "all"}]
    listed = write(
        tmp_path / "all.jsonl", *lines, {"audio_filepath": "b.wav", "offset": 0, "duration": 1, "text": "part"}
    )
    assert_clips(listed, [(first, "all"), (second[:RATE], "part")])
    status, printed = command(capsys, manifest, "--check", listed)
    assert status == 1 and "line 1) is listed with 16,000 samples but has 32,000" in printed


def test_check_reads_every_split_with_its_text_and_drops_only_true_repeats(tmp_path, capsys):
    for seed, name in enumerate("ad"):
        sound(tmp_path / f"m/{name}.wav", 2, seed)
    spans = [(0.5, "yes"), (1, "yes"), (1, "no"), (1, "no")]
    write(
        tmp_path / "m/train.jsonl",
        *({"audio_filepath": "a.wav", "offset": 1, "duration": d, "text": t} for d, t in spans),
    )
    rows(tmp_path / "m/valid.jsonl", ("d.wav", "here"), ("gone.wav", "lost"))
    printed = command(capsys, manifest, "--check", tmp_path / "m", "--out", copy := tmp_path / "copy")[1]
    assert "1 rows repeat" in printed and "gone.wav" in printed
    assert [(row["duration"], row["text"]) for row in json_lines(copy / "train.jsonl")] == spans[:3]
    assert [row["text"] for row in json_lines(copy / "valid.jsonl")] == ["here"]
    assert command(capsys, manifest, "--check", copy)[0] == 0
    rows(copy / "test.jsonl", (tmp_path / "m/a.wav", "trained on"))
    assert command(capsys, manifest, "--check", copy)[0] == 1


def test_manifests_that_lack_a_held_out_clip_are_no_success(tmp_path, capsys):
    for name in ("train/a", "train/b", "test/t"):
        sound(tmp_path / f"corpus/{name}.wav")
    (tmp_path / "corpus/train/junk.wav").write_text("junk")
    assert command(capsys, manifest, tmp_path / "corpus", "--out", tmp_path / "first")[0] == 0
    (tmp_path / "corpus/test/junk.wav").write_text("junk")
    status, printed = command(capsys, manifest, tmp_path / "corpus", "--out", tmp_path / "second")
    assert status == 1 and "lack 1 of the 2 test clips" in printed
