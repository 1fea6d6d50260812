"""Language models: the estimator, the search, the text that goes in, and w2v-lm."""

import gzip
import itertools
import json
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from tests.helpers import write_jsonl
from w2v_xla import storage
from w2v_xla.cli import lm as command
from w2v_xla.data.held_out.fingerprints import UNREADABLE
from w2v_xla.data.held_out.registry import HeldOutClip, HeldOutRegistry
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError
from w2v_xla.inference import tuning
from w2v_xla.lm import sources
from w2v_xla.lm.build import built
from w2v_xla.lm.folder import Weights, read_folder, write_folder
from w2v_xla.lm.kneser_ney import write_arpa
from w2v_xla.lm.search import open_language_model
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet, frames_needed

LOWER = " 'abcdefghijklmnopqrstuvwxyz"
TEXT = "the cat sat\nthe cat ran\na dog sat on the mat\n" * 3


def alphabet_of(symbols=LOWER, **settings):
    return Alphabet(CtcConfig(alphabet=list(symbols), **settings))


def emissions_of(alphabet, frames):
    """A blank follows each symbol. Of a pair, the first is a little the likelier."""
    rows = np.full((2 * len(frames), 1 + len(alphabet.symbols)), 1e-5, np.float32)
    rows[1::2, 0] = 1
    for row, heard in zip(rows[::2], frames):
        for symbol, probability in zip(heard, (0.55, 0.45)) if isinstance(heard, tuple) else [(heard, 1)]:
            row[["", *alphabet.symbols].index(symbol)] = probability
    return np.log(rows / rows.sum(1, keepdims=True))


def searched(path, alphabet, frames):
    labels = open_language_model(str(path), alphabet).search(emissions_of(alphabet, frames))
    return [alphabet.symbols[label - 1] for label in labels]


def arpa_of(folder, text, order=3):
    write_arpa(map(str.split, text.splitlines()), order, folder / "other.arpa")
    return folder / "other.arpa"


def folder_of(folder, text, alphabet, held_out=(), weights=(0.5, 1, -2)):
    (folder / "text.txt").write_text(text)
    reading = Reading(16_000, symbols=not alphabet.is_of_letters)
    registry = HeldOutRegistry(16_000, stored_clips=[HeldOutClip(Clip("a", text=x), UNREADABLE) for x in held_out])
    with built([str(folder / "text.txt")], alphabet, registry, reading) as (ngrams, spelling):
        write_folder(str(folder / "lm"), ngrams.file, alphabet, spelling.of_symbols, Weights(*weights), {})
    return folder / "lm"


def entries(arpa):
    """Each n-gram's log-probability and backoff."""
    rows = (line.split("\t") for line in arpa.read_text().splitlines() if "\t" in line)
    return {tuple(words.split()): (float(score), float(*rest)) for score, words, *rest in rows}


def vocabulary(folder):
    return {words[0] for words in entries(folder / "lm.arpa") if len(words) == 1} - {"<s>", "</s>", "<unk>"}


@pytest.mark.parametrize("sentences", [1, 5, 400])
def test_every_context_has_probabilities_that_sum_to_one(sentences, tmp_path):
    rng = np.random.default_rng(0)
    lines = (" ".join(map(str, rng.zipf(1.5, rng.integers(1, 9)) % 60)) for _ in range(sentences))
    ngrams = entries(arpa_of(tmp_path, "\n".join(lines), order=4))

    def score(words):
        return ngrams[words][0] if words in ngrams else ngrams.get(words[:-1], (0, 0))[1] + score(words[1:])

    words = [each for each in ngrams if len(each) == 1]
    for context in [(), ("<unk>", "1"), *[each for each in ngrams if len(each) < 4][::5]]:
        assert sum(10 ** score(context + word) for word in words) == pytest.approx(1, abs=1e-4)


def test_a_word_after_many_others_is_likelier_in_a_new_context_than_a_commoner_one(tmp_path):
    ngrams = entries(arpa_of(tmp_path, "san francisco\n" * 9 + "my glasses\nher glasses\nnew glasses"))
    assert ngrams["glasses",][0] > ngrams["francisco",][0] > ngrams["<unk>",][0] > -3


@pytest.mark.parametrize(("of_model", "of_ngrams"), [*itertools.product([str.lower, str.upper], repeat=2)])
def test_the_text_settles_a_doubt_in_any_case_and_new_words_stay(of_model, of_ngrams, tmp_path, capfd):
    alphabet, arpa = alphabet_of(["<s>", "</s>", "<unk>", *of_model(LOWER)]), arpa_of(tmp_path, of_ngrams(TEXT))
    frames = [*of_model(" the  "), tuple(of_model("kc")), *of_model("at zyzzyva ")]
    assert "".join(searched(arpa, alphabet, frames)) == of_model("the cat zyzzyva")
    assert not capfd.readouterr().err


def test_a_model_of_both_cases_keeps_its_own_with_ngrams_of_one(tmp_path):
    frames = [*"The ", ("k", "C"), *"at"]
    assert "".join(searched(arpa_of(tmp_path, TEXT), alphabet_of(LOWER + "TC"), frames)) == "The Cat"


def test_the_last_word_is_scored_as_the_end_of_a_sentence(tmp_path):
    arpa = arpa_of(tmp_path, "cat\n" * 20 + "kat sat\nkat ran\nkat is\n" * 7)
    assert "".join(searched(arpa, alphabet_of(), [("k", "c"), *"at "])) == "cat"


@pytest.mark.parametrize("unknown", ["missing", "-99"])
def test_anyones_arpa_file_keeps_the_vocabulary_open(unknown, tmp_path):
    lines = arpa_of(tmp_path, TEXT).read_text().splitlines()
    place = next(n for n, line in enumerate(lines) if "<unk>" in line)
    lines[place : place + 1] = [] if unknown == "missing" else ["-99\t<unk>"]
    lines[1] = f"ngram 1={int(lines[1].partition('=')[2]) - (unknown == 'missing')}"
    (tmp_path / "lm.arpa.gz").write_bytes(gzip.compress("\r\n".join(["Made by hand", *lines]).encode("utf-8-sig")))
    frames = np.exp(emissions_of(alphabet_of(), [*"the ", "b", *"at"]))
    frames[8, alphabet_of().outputs["c"]] = 0.02
    assert open_language_model(str(tmp_path / "lm.arpa.gz"), alphabet_of()).search(np.log(frames)) == [
        alphabet_of().outputs[letter] for letter in "the bat"
    ]


@pytest.mark.program("build_binary")
@pytest.mark.parametrize("kind", ["probing", "trie"])
def test_kenlms_binary_files(kind, tmp_path):
    arpa, binary = arpa_of(tmp_path, TEXT.upper()), tmp_path / "lm.bin"
    subprocess.run(["build_binary", kind, arpa, binary], check=True)
    assert "".join(searched(binary, alphabet_of(), [*"the ", ("k", "c"), *"at"])) == "the cat"
    binary.write_bytes(binary.read_bytes()[:-8])
    with pytest.raises(W2vError, match="does not end with its words"):
        open_language_model(str(binary), alphabet_of())
    arpa.write_text("\n".join("-100\t<unk>" if "<unk>" in line else line for line in arpa.read_text().split("\n")))
    subprocess.run(["build_binary", kind, arpa, binary], check=True)
    with pytest.raises(W2vError, match="gives unknown words no probability"):
        open_language_model(str(binary), alphabet_of())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arpa: arpa[:-60], "KenLM cannot read .*other.arpa"),
        (lambda arpa: arpa[:100], "other.arpa"),
        (lambda arpa: arpa.replace("\t", ";"), "line 7: expected a log-probability"),
        (lambda arpa: TEXT, "not an ARPA file"),
        (lambda arpa: arpa.replace("the cat\t", "the cat is\t"), "in the 2-gram, near .*the cat is"),
        (lambda arpa: arpa.translate(str.maketrans("otc", "жюя")).replace("daюa", "data"), "can write 2 of the 8"),
    ],
)
def test_a_broken_file_or_one_of_another_script_is_refused(change, message, tmp_path):
    arpa = arpa_of(tmp_path, TEXT)
    arpa.write_text(change(arpa.read_text()))
    with pytest.raises(W2vError, match=message):
        open_language_model(str(arpa), alphabet_of())


def test_a_digraph_is_given_back_as_it_was_heard(tmp_path):
    alphabet = alphabet_of([*LOWER, "ch"])
    frames = [("k", "ch"), *"at ", "c", *"hat"]
    assert searched(folder_of(tmp_path, "chat chat\n" * 3, alphabet), alphabet, frames) == ["ch", *"at chat"]


@pytest.mark.parametrize("labels", ["letters", "symbols"])
def test_symbols_that_mean_something_to_the_library_are_only_symbols(labels, tmp_path):
    odd = ["<unk>", "[UNK]", "<pad>", "|", "_", "\u2581", "\u2581a", "a\u2581", "##", "<s>", "</s>"]
    alphabet = alphabet_of([*odd, *LOWER[labels == "symbols" :]], labels=labels)
    frames = [each for symbol in odd for each in ("a", symbol, symbol)]
    assert searched(folder_of(tmp_path, "a b | c <s> d e\n", alphabet), alphabet, frames) == frames


def test_phones_are_the_words_and_keep_their_case(tmp_path):
    alphabet = alphabet_of(["sh", "iy", "S", "s", "h"], labels="symbols")
    folder = folder_of(tmp_path, "sh iy S\nsh iy S h\n" * 3, alphabet)
    for path in (folder, folder / "lm.arpa"):
        assert searched(path, alphabet, [("s", "sh"), "iy", ("s", "S")]) == ["sh", "iy", "S"]
    with pytest.raises(W2vError, match="of words where the model writes phones"):
        open_language_model(str(arpa_of(tmp_path, TEXT)), alphabet)


@pytest.mark.parametrize(("of_model", "of_text"), [*itertools.product(["NFC", "NFD"], repeat=2)])
def test_tone_marks_match_however_they_are_composed(of_model, of_text, tmp_path):
    low, high = (unicodedata.normalize(of_model, word) for word in ("\u00e0k\u1eb9\u0300", "\u00e0k\u1eb9\u0301"))
    alphabet = alphabet_of(sorted({" ", *low, *high}))
    folder = folder_of(tmp_path, unicodedata.normalize(of_text, f"{high}\n" * 3), alphabet)
    assert "".join(searched(folder, alphabet, [*high[:-1], (low[-1], high[-1])])) == high


def test_someones_decomposed_ngrams_suit_a_composed_alphabet(tmp_path):
    arpa = arpa_of(tmp_path, "e\u0301te\u0301 pre\u0301\n" * 3)
    assert "".join(searched(arpa, alphabet_of(LOWER + "\u00e9"), [*"\u00e9t", ("e", "\u00e9")])) == "\u00e9t\u00e9"


@pytest.mark.parametrize("space", ["", " "])
def test_a_script_without_spaces_gets_ngrams_of_characters(space, tmp_path):
    alphabet = alphabet_of(space + "我们他门去学校开")
    folder = folder_of(tmp_path, "我们去学校。他开门。\n" * 3, alphabet)
    assert vocabulary(folder) == set("我们他门去学校开")
    for path in (folder, folder / "lm.arpa"):
        frames = ["我", ("门", "们"), *space, "开", ("们", "门"), *space]
        assert "".join(searched(path, alphabet, frames)) == f"我们{space}开门"


@pytest.mark.parametrize("labels", ["letters", "symbols"])
def test_the_labels_fit_the_frames_whatever_they_hold(labels, tmp_path):
    alphabet, rng = alphabet_of([" ", "a", "A", "b", "ab", "ba"], labels=labels), np.random.default_rng(0)
    model = open_language_model(str(folder_of(tmp_path, "a ab ba b\nb ab a\n", alphabet)), alphabet)
    assert model.search(np.zeros((0, 7), np.float32)) == model.search(emissions_of(alphabet, ["", " "])) == []
    for frames, peak in itertools.product([1, 2, 3, 9, 40], [0.05, 0.3, 3] * 4):
        found = model.search(np.log(rng.dirichlet([peak] * 7, frames) + 1e-30).astype(np.float32))
        assert frames_needed(found) <= frames and 0 not in found and 1 not in found[:1] + found[-1:]


def test_prose_becomes_the_sentences_of_a_model_that_writes_only_capitals(tmp_path, caplog):
    prose = "\u201cDon\u2019t go,\u201d she said\u2014twice. The well-known 'cat' [laughs] left in 1984! Naïve?\n"
    folder = folder_of(tmp_path, prose, alphabet_of(LOWER.upper()))
    assert " ".join(sorted(vocabulary(folder))) == "1984 CAT DON'T GO IN KNOWN LEFT NAïVE SAID SHE THE TWICE WELL"
    assert {("TWICE", "</s>"), ("<s>", "THE")} <= entries(folder / "lm.arpa").keys()
    assert "cannot write 2 of the text's 13 words: '1984' x 1" in caplog.text


@pytest.mark.parametrize(
    ("symbols", "settings", "words"),
    [
        (LOWER + "\u0131IR,.-", {}, "Irak, \u0131rak-Ra."),
        (LOWER + "\u0131-", {}, "\u0131rak \u0131rak-ra"),
        (LOWER + "\u0131", {"plain_text": True, "language": "en"}, "irak \u0131rak ra"),
    ],
)
def test_text_keeps_the_case_and_punctuation_that_the_model_writes(symbols, settings, words, tmp_path):
    folder = folder_of(tmp_path, "Irak, (\u0131rak-Ra.)", alphabet_of(symbols, **settings))
    assert vocabulary(folder) == set(words.split())


def test_held_out_sentences_are_left_out_however_the_text_breaks_them(tmp_path, caplog):
    text = "Thank you. Then one two\nthree four, five. Mr Ames walked all the long way home that night. One two cats.\n"
    held_out = ["thank you", "one two three four", "mister ames walked all the long way home that night"]
    assert vocabulary(folder_of(tmp_path, text, alphabet_of(), held_out)) == {"thank", "you", "one", "two", "cats"}
    assert "Left out 3 of 5 sentences" in caplog.text and "may have them: 'thank you'" in caplog.text


def test_a_folder_of_another_model_is_refused(tmp_path, caplog):
    folder = str(folder_of(tmp_path, TEXT, alphabet_of()))
    for other in (alphabet_of(LOWER + "AB,."), alphabet_of(" жюя"), alphabet_of(labels="symbols")):
        with pytest.raises(W2vError, match="Run w2v-lm for"):
            open_language_model(folder, other)
    open_language_model(folder, alphabet_of(LOWER + "é"))
    assert "differs in 'é'" in caplog.text


@pytest.mark.parametrize("failing_name", ["lm.arpa", "lm.arpa.old", "lm.json", "lm.json.old"])
def test_interrupted_rebuild_keeps_previous_model(failing_name, tmp_path, monkeypatch):
    directory = folder_of(tmp_path, TEXT, alphabet_of())
    previous_ngrams, previous_index = ((directory / name).read_bytes() for name in ("lm.arpa", "lm.json"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        writing = storage.writing
        patch.setattr(storage, "writing", lambda path: sys.exit() if path.endswith(failing_name) else writing(path))
        folder_of(tmp_path, "other words", alphabet_of())
    assert storage.read_bytes(read_folder(str(directory), alphabet_of())[0]) == previous_ngrams
    assert vocabulary(folder_of(tmp_path, "other words", alphabet_of())) == {"other", "words"}
    assert (directory / "lm.arpa.old").read_bytes() == previous_ngrams
    assert (directory / "lm.json.old").read_bytes() == previous_index


def test_without_the_extra_the_message_has_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctc_beam_decoder", None)
    with pytest.raises(W2vError, match=r"pip install '\.\[lm\]'"):
        open_language_model(str(arpa_of(tmp_path, TEXT)), alphabet_of())


def test_tuning_finds_weights_far_from_the_untuned_ones():
    weights, _ = tuning.descend(lambda at: (abs(at.beta - 2.5 * at.alpha) + abs(at.alpha - 1.2), abs(at.unknown + 8)))
    assert weights == (1.2, 3, -8)


def run(*arguments):
    return command.main([*map(str, arguments), "--precision", "fp32"])


@pytest.fixture
def doubtful(monkeypatch, corpus, valid_corpus, tmp_path):
    """A corpus whose validation clips say "ab b'c", and in which the model hears "cb b'c" as a little likelier."""

    def emissions(windows, config):
        yield emissions_of(Alphabet(config.ctc), [("c", "a"), *"b b'c "])

    monkeypatch.setattr(tuning, "joined_emissions", emissions)
    (directory := tmp_path / "corpus").mkdir()
    write_jsonl(directory / "train.jsonl", corpus, ["ab é"])
    write_jsonl(directory / "valid.jsonl", valid_corpus, ["ab b'c"] * 3)
    write_jsonl(directory / "test.jsonl", valid_corpus, ["жюю é жюю ab"])
    return directory


@pytest.mark.parametrize(("data", "rate"), [("", "wer"), ("valid.jsonl", "cer")])
def test_w2v_lm_tunes_on_validation_and_leaves_test_sentences_out(data, rate, recogniser, doubtful, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("Ab b'c é. Жюю é жюю ab!\n")
    out, settings = tmp_path / "lm", ("--data", doubtful / data, f"ctc.best_by={rate}")
    assert run(recogniser, tmp_path / "text.txt", "--out", out, *settings) == 0
    printed, greedy = capsys.readouterr(), {"wer": "50.00%", "cer": "16.67%"}[rate]
    assert printed.out.startswith(f"{rate.upper()} 0.00% with") and f"{greedy} greedy" in printed.out
    assert "3 clips" in printed.out and "Left out 1 of 2 sentences" in printed.err
    assert vocabulary(out) == {"ab", "b'c", "é"}
    written = (out / "lm.arpa").stat().st_mtime_ns
    assert run(recogniser, out / "lm.arpa", "--out", out, *settings) == 0
    assert capsys.readouterr().out == printed.out and (out / "lm.arpa").stat().st_mtime_ns == written


def test_a_model_that_does_not_beat_greedy_decoding_says_so_and_is_not_used(
    recogniser, doubtful, valid_corpus, tmp_path, capsys, caplog
):
    write_jsonl(doubtful / "valid.jsonl", valid_corpus, ["cb b'c"] * 3)
    assert run(recogniser, doubtful, "--out", tmp_path / "lm", "--data", doubtful) == 0
    assert "does not beat greedy decoding" in capsys.readouterr().out and vocabulary(tmp_path / "lm") == {"ab", "é"}
    alphabet = alphabet_of(json.loads((tmp_path / "lm/lm.json").read_text())["alphabet"])
    assert searched(tmp_path / "lm/lm.arpa", alphabet, [("c", "a"), "b"]) == ["a", "b"]
    assert searched(tmp_path / "lm", alphabet, [("c", "a"), "b"]) == ["c", "b"]
    assert "did not beat greedy decoding" in caplog.text


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        (b"ab\n\xe9\n", (), "text.txt, line 2: the text is not UTF-8"),
        (b"\n \n", (), "has no text"),
        (b"some other script", (), "cannot write 3 of the text's 3 words"),
        (b"ab " * 101, (), "lmplz"),
        (b"ab", ("--data", "corpus/test.jsonl"), "named as a test split"),
        (b"ab", ("--out", "theirs"), "theirs/lm.arpa"),
    ],
)
def test_w2v_lm_refuses_and_writes_nothing(text, more, message, recogniser, doubtful, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "MOST_WORDS", 100)
    storage.write_bytes("text.txt", text)
    storage.write_bytes("theirs/lm.arpa", b"theirs")
    assert run(recogniser, "text.txt", *more, *("--out", "lm") * ("--out" not in more)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "lm").exists() and storage.read_bytes("theirs/lm.arpa") == b"theirs"
