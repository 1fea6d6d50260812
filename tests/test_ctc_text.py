"""Transcripts: their normal form, the alphabet, and the clips that cannot be used."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
import soundfile

from tests.helpers import (
    CTC,
    assert_same_run,
    command,
    ctc_config,
    made_up_texts,
    micro,
    train_arguments,
    train_until,
    waveform,
    write_jsonl,
)
from w2v_xla import W2vError, load_model, train
from w2v_xla.cli import evaluate
from w2v_xla.cli import train as train_command
from w2v_xla.data.collater import Row
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.ctc.normaliser import normalised
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet
from w2v_xla.training.run_folder import read_metrics


@pytest.mark.parametrize(
    ("written", "kept", "plain"),
    [
        ("  Two\u00a0\twords ", "Two words", "two words"),
        ("e\u0301te\u0301", "été", "été"),
        (unicodedata.normalize("NFD", "한국어"), "한국어", "한국어"),
        ("\ufeffhy\u00adphen \u200fשם", "hyphen שם", "hyphen שם"),
        ("می\u200cروم", "می\u200cروم", "می\u200cروم"),
        ("'Don\u2019t,' she-wolf!\0", "'Don't,' she-wolf!", "don't she wolf"),
        ("नमस्ते। น้ำ", "नमस्ते। น้ำ", "नमस्ते น้ำ"),
    ],
)
def test_the_normal_forms(written, kept, plain):
    assert [normalised(written, CtcConfig(plain_text=each)) for each in (False, True)] == [kept, plain]


def test_repeats_merge_unless_a_blank_parts_them_and_words_have_their_frames():
    alphabet = Alphabet(CtcConfig(alphabet=[" ", "a", "b"]))
    outputs = [1, 0, 2, 2, 0, 2, 3, 0, 1, 0, 1, 3, 3, 0]
    assert list(alphabet.words(outputs)) == [("aab", 2, 7), ("b", 11, 13)]
    assert alphabet.labels("ab  ba") == [2, 3, 1, 3, 2, 1] and not list(alphabet.words([0, 1, 0]))


def test_the_collater_masks_in_training_only_and_its_shapes_do_not_follow_the_text():
    objective = objective_of(micro(*CTC, 'ctc.alphabet=[" ", a, b]', "masking.mask_channel_prob=0.9"))

    def collated(training, *texts):
        rows = [Row(waveform(2000), np.random.default_rng(0), text) for text in texts]
        return objective.collater(training)(rows, 2400)

    batch, other, scored = collated(True, "ab a", "b"), collated(True, "ab" * 50, None), collated(False, "ab a", "b")
    assert batch.labels[:, :5].tolist() == [[2, 3, 1, 2, 1], [3, 1, 0, 0, 0]] and batch.label_lengths.tolist() == [5, 2]
    assert [x.shape for x in batch.tensors().values()] == [x.shape for x in other.tensors().values()]
    assert (other.label_lengths > objective.config.model.frames(2400)).all()  # So neither has a loss.
    assert (batch.masked_frames >= 0).any(1).all() and batch.channel_mask.any(1).all()
    assert (scored.masked_frames < 0).all() and scored.channel_mask is None


@pytest.fixture
def audio(tmp_path):
    """00.wav has 3,000 samples, which make 37 frames. 03.wav is over the limit, and 04.wav under it."""
    (tmp_path / "audio").mkdir()
    for clip, samples in enumerate([3000, 3000, 3000, 5000, 900, 3000, 2000, 2500]):
        soundfile.write(tmp_path / f"audio/{clip:02}.wav", waveform(samples, clip), 16_000)
    return tmp_path / "audio"


ODD_TEXTS = ["ab" * 18, "x" * 19, "", "y", "z", "e\u0301 é", "日本 a|", "${a}"]


def test_each_clip_that_is_left_out_is_named_and_the_others_give_the_alphabet(audio, tmp_path, capsys):
    manifest = write_jsonl(tmp_path / "all.jsonl", audio, ODD_TEXTS)
    for path in shutil.copytree(audio, tmp_path / "other").iterdir():
        soundfile.write(path, soundfile.read(path)[0][::-1], 16_000)
    valid = write_jsonl(tmp_path / "valid.jsonl", tmp_path / "other", ODD_TEXTS)
    arguments = train_arguments(
        manifest, tmp_path / "run", *CTC, f"data.valid={valid}", "data.max_left_out_fraction=0.6"
    )
    status, printed = command(capsys, train_command, *arguments)
    assert status == 0
    for named in (
        f"01.wav from sample 0 ({manifest}, line 2): it is too short for its text, which needs 38 frames",
        f"{audio}/02.wav from sample 0 ({manifest}, line 3): it has no transcript",
        f"03.wav from sample 0 ({manifest}, line 4): it lasts 0.3125 s, over 0.25 s",
        f"04.wav from sample 0 ({manifest}, line 5): it lasts 0.05625 s, under 0.0625 s",
        "validation transcripts, so they count as errors: 'x' (U+0078), 'y' (U+0079), 'z' (U+007A)",
    ):
        assert named in printed
    assert load_model(tmp_path / "run").config.ctc.alphabet == sorted(" abé日本|${}")
    summary, validation = json.loads((tmp_path / "run/run.json").read_text()), read_metrics(str(tmp_path / "run"))[-1]
    assert (summary["data"]["clips"], validation["clips"], validation["words"]) == (4, 7, 9)


def test_a_clip_that_is_longer_than_listed_is_never_cropped(audio, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("w2v_xla.data.scan.SPOT_CHECKS", 1)
    (tmp_path / "a.tsv").write_text(f"{audio}\n00.wav\t3000\n03.wav\t2000\n")
    (tmp_path / "a.wrd").write_text("a\nb\n")
    train(ctc_config(tmp_path / "a.tsv", tmp_path / "run"))
    assert "line 3): it is listed with 2,000 samples but has 5,000, and a crop would not match" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=AUDIO", "has no transcripts, and CTC needs them"),
        ("data.valid=VALID", "has no transcripts, and CTC needs them"),
        ("data.max_samples=1100", "only 0.0 s of its"),
        ("data.fit=crop", "a crop would not match its text"),
        ('ctc.alphabet=[" ", a, b]', "letters that this run's alphabet lacks"),
        ("ctc.alphabet=abc", "must be a list of quoted letters"),
        ("objective=asr", "objective must be one of pretrain, data2vec, ctc"),
    ],
)
def test_what_cannot_be_fine_tuned_says_why(override, message, transcribed, corpus, valid_corpus, tmp_path, capsys):
    override = override.replace("VALID", str(valid_corpus))
    arguments = train_arguments(transcribed, tmp_path, *CTC, override.replace("AUDIO", str(corpus)))
    status, printed = command(capsys, train_command, *arguments)
    assert status == 2 and message in printed and not (tmp_path / "run.json").exists()


def test_a_run_keeps_its_clips_and_its_alphabet_when_transcripts_change(corpus, tmp_path, caplog):
    texts, manifest = made_up_texts(24), tmp_path / "all.jsonl"
    write_jsonl(manifest, corpus, ["", *texts[1:]])
    unbroken, resumed = (ctc_config(manifest, tmp_path / name) for name in ("unbroken", "resumed"))
    train(unbroken)
    train_until(3, resumed)
    write_jsonl(manifest, corpus, ["", "q", *texts[2:]])
    with pytest.raises(W2vError, match=r"alphabet lacks: 'q' .* in .*01\.wav"):
        train(resumed)
    with pytest.raises(W2vError, match=r"objective was 'ctc' and is now 'pretrain'\. Nothing was changed"):
        train(ctc_config(manifest, tmp_path / "resumed", "objective=pretrain"))
    write_jsonl(manifest, corpus, ["q", *texts[1:]])  # A clip that the run began without.
    train(resumed)
    assert "transcripts have changed" in caplog.text
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_corrected_validation_transcripts_start_the_search_for_the_best_again(
    transcribed, valid_corpus, tmp_path, caplog
):
    data = shutil.copytree(transcribed, tmp_path / "data")
    train(ctc_config(data, tmp_path / "run", "train.max_updates=3"))
    write_jsonl(data / "valid.jsonl", valid_corpus, made_up_texts(7, seed=2))
    train(ctc_config(data, tmp_path / "run", "train.max_updates=4"))
    assert "the search for the best model starts again" in caplog.text


def test_plain_text_scores_without_case_or_punctuation(recogniser, valid_corpus, tmp_path, capsys):
    model = load_model(recogniser)
    heard = [model.transcribe_file(path).text for path in sorted(valid_corpus.glob("*.wav"))]
    manifest = write_jsonl(tmp_path / "loud.jsonl", valid_corpus, [f"{text.upper()}!" for text in heard])
    assert (
        evaluate.main([str(recogniser), "--data", str(manifest), "--json", "--precision=fp32", "ctc.plain_text=true"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["cer"] == 0
