"""w2v-eval --out and --lm."""

import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

from tests.helpers import command, waveform, write_jsonl
from tests.spoken import SYMBOLS, frames_of
from w2v_xla import load_model
from w2v_xla.cli import evaluate, lm
from w2v_xla.data.table import Clip
from w2v_xla.inference import review
from w2v_xla.objectives.base import Prediction
from w2v_xla.objectives.ctc import scoring
from w2v_xla.report.errors.counts import confusions, wer_interval


def scores(capsys, *arguments):
    assert evaluate.main([*map(str, arguments), "--device=cpu", "--precision=fp32", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("in_windows", [False, True])
def test_the_figures_are_the_same_with_the_page_and_add_up_from_its_clips(
    recogniser, transcribed, in_windows, tmp_path, capsys, monkeypatch
):
    for name, seconds in {"LONGEST_WHOLE_SECONDS": 0, "WINDOW_SECONDS": 1, "CONTEXT_SECONDS": 0}.items():
        monkeypatch.setattr(scoring, name, seconds if in_windows else getattr(scoring, name))
    soundfile.write(tmp_path / "long.wav", waveform(40_000), 16_000)
    data = f"[{transcribed},{write_jsonl(tmp_path / 'long.jsonl', tmp_path, ['ab é ab'])}]"
    plain, paged = (scores(capsys, recogniser, "--data", data, *x) for x in ((), ("--out", tmp_path / "out")))
    rows, (low, high) = rows_of(tmp_path / "out/clips.jsonl"), paged.pop("wer_interval")
    for each in paged["examples"]:
        del each["doubt"]
    assert paged == plain and low <= plain["wer"] <= high and plain["clips_without_loss"] == in_windows
    assert jiwer.wer([row["text"] for row in rows], [row["heard"] for row in rows]) == pytest.approx(plain["wer"])
    assert [row["doubt"] for row in rows] == sorted((row["doubt"] for row in rows), reverse=True) and len(rows) == 8


def test_with_a_language_model_it_scores_what_transcribing_writes(recogniser, transcribed, tmp_path, capsys):
    assert command(capsys, lm, recogniser, transcribed, "--out", tmp_path / "lm")[0] == 0
    results = scores(capsys, recogniser, "--data", transcribed, "--lm", tmp_path / "lm", "--out", tmp_path)
    model, rows = load_model(recogniser), rows_of(tmp_path / "clips.jsonl")
    searched, greedy = (
        [model.transcribe_file(row["audio_filepath"], lm=x).text for row in rows] for x in (tmp_path / "lm", None)
    )
    assert [row["heard"] for row in rows] == searched != greedy and results["lm"] == str(tmp_path / "lm")


def test_a_wrong_transcript_is_doubted_more_than_a_misheard_word(lettered_run, monkeypatch):
    objective, said = review.Review(load_model(lettered_run).config, None), "the boat went down the river at night"
    outputs = np.array(frames_of(said), int)
    emissions = np.where(np.eye(1 + len(SYMBOLS), dtype=bool)[outputs], 0, -14).astype(np.float32)

    def doubts(*texts):
        window = Prediction(0, 320 * len(outputs), [emissions])
        return [objective.score_clip(Clip("a", text=text), [window]).example["doubt"] for text in texts]

    for cells in (review._MOST_CELLS, 0):
        monkeypatch.setattr(review, "_MOST_CELLS", cells)
        right, misheard = doubts(said, said.replace("boat", "goat"))
        wrong = doubts("nobody was at home on that day", said[:22], f"{said} это другой язык", said * 9)
        assert right == 0 < misheard < min(wrong) / 5


def test_a_wrong_tone_is_not_a_wrong_letter():
    rows = [{"reference": "bá bà mǎ˥ kò", "heard": "bà bà ma˥ go"}]
    letters, marks = (
        {pair: n for pair, n in each.items() if n and pair[0] != pair[1]} for each in confusions(rows, True)
    )
    assert letters == {("k", "g"): 1} and marks == {("\u0301", "\u0300"): 1, ("\u030c˥", "˥"): 1, ("\u0300", ""): 1}
    assert confusions([{"reference": "sh iy", "heard": "ch iy t"}], False).letters == {
        ("sh", "ch"): 1,
        ("iy", "iy"): 1,
        ("", "t"): 1,
    }


def test_the_interval_is_the_binomials_for_clips_and_wider_where_speakers_differ():
    rows = [{"word_errors": int(n < 200), "reference_words": 1} for n in range(1000)]
    margin = 1.96 * (0.2 * 0.8 / 1000) ** 0.5
    assert wer_interval(rows) == (
        pytest.approx(0.2 - margin, abs=0.003),
        pytest.approx(0.2 + margin, abs=0.003),
        "1,000 clips",
    )
    low, high, drawn = wer_interval([row | {"speaker": n // 50} for n, row in enumerate(rows)])
    assert high - low > 10 * margin and drawn == "20 speakers" and wer_interval(rows[:1]) is None


def test_users_text_stays_text_and_no_file_of_theirs_is_replaced(recogniser, valid_corpus, tmp_path, capsys):
    shutil.copy(valid_corpus / "00.wav", audio := tmp_path / '"><img src=x>.wav')
    row = {"audio_filepath": str(audio), "text": "ab ab ab ab ab жюю жюю жюю é <b c>", "speaker": "<script>"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    arguments = (recogniser, "--data", tmp_path / "a.jsonl", "--out", out := tmp_path / "out")
    assert [command(capsys, evaluate, *arguments)[0] for _ in range(2)] == [0, 0]
    page = (out / "report.html").read_text()
    assert not re.search("<(img|script|b c)", page) and "&lt;script&gt;" in page and "&lt;b c&gt;" in page
    for name in ("clips.jsonl", "report.html"):
        original = (out / name).read_bytes()
        (out / name).write_text("mine")
        status, printed = command(capsys, evaluate, *arguments)
        assert status == 2 and name in printed and (out / name).read_text() == "mine"
        (out / name).write_bytes(original)


def test_a_model_without_a_head_has_no_errors_to_show(trained_run, transcribed, tmp_path, capsys):
    status, printed = command(capsys, evaluate, trained_run, "--data", transcribed, "--out", tmp_path)
    assert status == 2 and "for a recogniser" in printed
