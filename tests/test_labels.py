"""Text keeps its words whole in any script, and labels of several characters stay apart."""

import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.corpora import write
from tests.helpers import command, ctc_config, waveform, write_jsonl
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.cli import evaluate, transcribe
from w2v_xla.objectives.ctc.normaliser import normalised
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet

PHONES = ["sh iy", "hh aa sh", "aa", "iy A"]
OPEN, CLOSE, DOTLESS = "\u2018", "\u2019", "\u0131"


@pytest.mark.parametrize(
    ("written", "language", "plain"),
    [
        ("İstanbul IŞIK", "tr-TR", f"istanbul {DOTLESS}ş{DOTLESS}k"),
        ("I\u0307stanbul, I said", "en", "istanbul i said"),
        ("El col·legi. A:ta: 3,5", None, "el col·legi a:ta 3,5"),
        (f"O{OPEN}g{OPEN}il tog{OPEN}, 'n bog'.", None, "o'g'il tog' n bog"),
        (f"Bu bog{OPEN} katta, tog{OPEN}.", None, "bu bog' katta tog'"),
        (f"He said {OPEN}don{CLOSE}t go{CLOSE}.", None, "he said don't go"),
        ('צה"ל, ג\u05f3רף!', None, 'צה"ל ג\u05f3רף'),
        ("<NOISE> Well <COMMA> [loud laugh] no.", None, "well no"),
        ("你好<噪音>世界。", None, "你好 世界"),
        ("ΟΔΟΣ; x<y>z", None, "οδος x<y>z"),
    ],
)
def test_plain_text(written, language, plain):
    assert normalised(written, CtcConfig(plain_text=True), language) == plain


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Ta: 'A-b'!"),
        ({"lower_case": True}, "ta: 'a-b'!"),
        ({"drop_punctuation": True}, "Ta A b"),
        ({"plain_text": True, "lower_case": False, "keep": f":-{CLOSE}<>"}, "Ta: 'A-b' <x>"),
    ],
)
def test_case_and_punctuation_are_separate_and_any_character_can_be_kept(settings, expected):
    assert normalised("Ta: 'A-b'! <x>", CtcConfig(**settings)) == expected


@pytest.mark.parametrize("keep", ["'", "'-", '"', "<>[]"])
def test_what_to_keep_is_taken_as_typed(keep):
    assert load_config("ctc_tiny", [f"ctc.keep={keep}"]).ctc.keep == keep


def test_no_letter_is_ever_dropped():
    rng, characters = np.random.default_rng(0), list("aИ語ก\u0301' ·:.,-!\"1")
    for text in ("".join(rng.choice(characters, 12)) for _ in range(500)):
        letters = [
            [each for each in form if each.isalnum()]
            for form in (normalised(text, CtcConfig()), normalised(text, CtcConfig(drop_punctuation=True)))
        ]
        assert letters[0] == letters[1]


def test_a_run_says_what_it_dropped_and_keeps_its_language(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = [{"audio_filepath": str(corpus / f"0{clip}.wav"), "text": "Iİ, a, <x>\u200b"} for clip in (1, 2, 3)]
    with pytest.raises(W2vError, match=r"Set ctc\.language=tr"):
        train(ctc_config(write(tmp_path / "all.jsonl", *rows), tmp_path / "run", "ctc.plain_text=true"))
    train(
        ctc_config(
            write(tmp_path / "all.jsonl", *(row | {"lang": "tr"} for row in rows)),
            tmp_path / "run",
            "ctc.plain_text=true",
        )
    )
    assert "',' (U+002C) x 6, '\\u200b' (U+200B) x 3" in caplog.text and "'<x>' x 3" in caplog.text
    ctc = load_model(tmp_path / "run").config.ctc
    assert (ctc.alphabet, ctc.language) == ([" ", "a", "i", DOTLESS], "tr")


def test_a_head_of_capitals_has_the_same_loss_on_plain_text(corpus, tmp_path, capsys):
    upper, lower = (
        write_jsonl(tmp_path / f"{n}.jsonl", corpus, [text] * 4) for n, text in enumerate(["AB Ä", "ab, ä"])
    )
    train(ctc_config(upper, tmp_path / "run"))
    results = []
    for arguments in ([upper], [lower, "ctc.plain_text=true"]):
        assert evaluate.main(list(map(str, [tmp_path / "run", "--json", "--data", *arguments]))) == 0
        results.append(capsys.readouterr().out)
    assert json.loads(results[0])["loss"] == json.loads(results[1])["loss"] and '"ab ä"' in results[1]
    status, printed = command(capsys, evaluate, tmp_path / "run", "--data", lower)
    assert status == 2 and "ctc.plain_text=true" in printed


def test_an_alphabets_digraphs_are_one_label():
    assert Alphabet(CtcConfig(alphabet=[" ", "c", "h", "ch"])).labels("hch c") == [3, 4, 1, 2, 1]


@pytest.fixture(scope="module")
def phone_model(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("phones")
    write(folder / "all.tsv", str(corpus), *(f"0{clip}.wav" for clip in range(4)))
    write(folder / "all.phn", *PHONES)
    write(folder / "all.wrd", *["words"] * 4)
    train(ctc_config(folder / "all.tsv", folder / "run", "ctc.labels=symbols", "optimizer.lr=0"))
    return folder


def test_phones_train_and_score_as_such(phone_model, tmp_path, capsys):
    model = load_model(phone_model / "run")
    assert model.config.ctc.alphabet == ["A", "aa", "hh", "iy", "sh"]
    heard = model.transcribe(waveform(4000)).text.split()
    assert len(heard) > 1 and set(heard) <= set(model.config.ctc.alphabet)
    assert evaluate.main([str(phone_model / "run"), "--data", str(phone_model / "all.tsv"), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["words"], results["cer"]) == (8, results["wer"])
    with pytest.raises(W2vError, match=r"Set ctc\.labels=symbols to keep that head"):
        train(ctc_config(phone_model / "all.tsv", tmp_path, f"init_from={phone_model / 'run'}"))


def without_our_settings(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["w2v_xla"]
    (folder / "config.json").write_text(json.dumps(config))
    return config


def test_phones_go_to_both_tools_and_come_back(phone_model, tmp_path):
    import transformers

    clip = waveform(4000)
    expected = load_model(phone_model / "run").transcribe(clip).text
    convert_model(phone_model / "run", hf := tmp_path / "hf", "hf")
    assert transformers.pipeline("automatic-speech-recognition", str(hf), device="cpu")(clip)["text"] == expected
    without_our_settings(hf)
    convert_model(phone_model / "run", pt := tmp_path / "model.pt", "fairseq")
    saved = torch.load(pt)
    del saved["w2v_xla"]
    saved["cfg"]["criterion"]["post_process"] = "letter"  # fairseq's default, which people leave.
    torch.save(saved, pt)
    assert (tmp_path / "dict.phn.txt").exists()
    assert load_model(hf).transcribe(clip).text == load_model(pt).transcribe(clip).text == expected


@pytest.mark.parametrize("blank", ["<s>", "<pad>"])
def test_the_weights_tell_which_of_fairseqs_tokens_is_the_blank(blank, recogniser, tmp_path):
    convert_model(recogniser, tmp_path / "model.pt", "fairseq")
    convert_model(tmp_path / "model.pt", hf := tmp_path / "hf", "hf")
    config, vocabulary = without_our_settings(hf), json.loads((hf / "vocab.json").read_text())
    (hf / "vocab.json").write_text(json.dumps(vocabulary | {"<s>": 0, "<pad>": 1}))
    (hf / "config.json").write_text(json.dumps(config | {"pad_token_id": 1}))
    if blank == "<pad>":
        weights = load_file(hf / "model.safetensors")
        order = [1, 0, *range(2, len(vocabulary))]
        save_file({name: x[order] if "lm_head" in name else x for name, x in weights.items()}, hf / "model.safetensors")
    assert load_model(hf).transcribe(waveform(8000)) == load_model(recogniser).transcribe(waveform(8000))


def test_json_is_utf_8_on_any_terminal(recogniser, corpus, monkeypatch):
    import io

    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert transcribe.main([str(recogniser), str(corpus), "--json"]) == 0
    assert "ж".encode() in terminal.buffer.getvalue()
