import re
import shutil

import pytest

from tests.helpers import ctc_config, run_config, write_corpus, write_jsonl
from w2v_xla import train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.cli import report as report_command
from w2v_xla.report.page import render_report
from w2v_xla.training.run_folder import read_metrics


def test_the_page_is_whole_self_contained_and_keeps_users_text_as_text(corpus, valid_corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "<script>alert(1)")
    run_dir = tmp_path / '<img src="x">'
    train(run_config(data, run_dir, f"data.valid={valid_corpus}", "health.chance_updates=1", "optimizer.lr=0"))
    assert report_command.main([str(run_dir)]) == 0
    page = (run_dir / "report.html").read_text()
    assert not re.search(r"<script|<img|<link|https?:|\bnan\b", page) and "&lt;script&gt;" in page
    charts = ("Contrastive loss", "Accuracy", "Code perplexity", "Learning rate", "Gradient norm", "Audio seconds")
    assert all(f'aria-label="{title}' in page for title in charts)
    assert all(text in page for text in ("chance", "Compiling", "Waiting for data", "Padding", "Not learning", "seed"))


def test_a_folder_that_is_no_run(tmp_path, capsys):
    assert report_command.main([str(tmp_path)]) == 2 and "is not a run folder" in capsys.readouterr().err


def test_tensorboard_reads_the_events(trained_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained_run / "tensorboard")).Reload().Scalars("train/loss")
    lines = [line for line in read_metrics(str(trained_run)) if line["split"] == "train"]
    assert {event.step: event.value for event in events} == pytest.approx({m["update"]: m["loss"] for m in lines})


def chart(page, title):
    return re.search(f'aria-label="{title}">(.*?)</svg>', page)[1]


def test_a_recognisers_page_marks_the_best_and_shows_transcripts_as_text(corpus, valid_corpus, tmp_path):
    manifest = write_jsonl(tmp_path / "all.jsonl", corpus, ["<b>&x"] * 6)
    valid = write_jsonl(tmp_path / "valid.jsonl", valid_corpus, ["<b>&x"] * 6)
    train(ctc_config(manifest, tmp_path / "run", f"data.valid={valid}", "ctc.keep=<>", "train.validate_every=2"))
    page, best = render_report(str(tmp_path / "run")), newest_checkpoint(str(tmp_path / "run")).progress.best_update
    assert f"best: update {best}<" in chart(page, "Word error rate") and f"Transcripts at update {best}<" in page
    assert page.count(">&lt;b&gt;&amp;x</td>") == 5 and "<b>&x" not in page
    assert re.search(r'text-anchor="end">([^<]*)', chart(page, "Padding fraction"))[1] == "0"


def test_several_runs_lie_over_each_other_but_never_losses_of_two_kinds(recogniser, trained_run, transcribed, tmp_path):
    other = tmp_path / "<i>other"
    train(ctc_config(transcribed, other, "optimizer.lr=0.0123"))
    assert report_command.main([*map(str, (recogniser, other, trained_run)), "--out", str(tmp_path / "all.html")]) == 0
    page = (tmp_path / "all.html").read_text()
    curves = {
        title: re.findall(r'<polyline class="run-(\d)', chart(page, title))
        for title in ("Word error rate, in validation", "Total loss", "Learning rate")
    }
    assert list(curves.values()) == [["0", "1"], ["2"], ["0", "1", "2"]]
    assert chart(page, "Word error rate, in validation").count('class="best') == page.count("Transcripts at") == 2
    assert ">0.0123<" in page and "train.seed" not in page and "<i>" not in page


def test_comparison_separates_runs_with_different_validation_sets(corpus, valid_corpus, trained_run, tmp_path):
    other_corpus = write_corpus(tmp_path / "other-audio", len(list(valid_corpus.glob("*.wav"))), seed=9)
    runs = {"same": [f"data.valid={valid_corpus}"], "other": [f"data.valid={other_corpus}"]}
    runs["data2vec"] = [*runs["same"], "objective=data2vec", "data2vec.masks=1", "masking.mask_prob=0.5"]
    for name, settings in runs.items():
        train(run_config(corpus, tmp_path / name, "train.max_updates=1", *settings))
        page = render_report(str(tmp_path / name), str(trained_run))
        is_comparable = name == "same"
        assert page.count("<th>Best at</th>") == (1 if is_comparable else 2)
        assert ("not comparable" not in page) == is_comparable
    assert "<td>data2vec.masks</td><td>1</td><td></td>" in page
