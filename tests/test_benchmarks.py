"""The benchmark's machinery. Of its figures, only that the manual repeats them."""

import json
import sys

import numpy as np
import pytest

from benchmarks import processes
from benchmarks.__main__ import parse_arguments
from benchmarks.collectives import numbers_exchanged
from benchmarks.doc_tables import doc_tables
from benchmarks.gain.corpus import write_corpora
from benchmarks.gain.report import percent, plot_gain
from benchmarks.gain.runs import pretraining_gain
from benchmarks.same_numbers import differences
from benchmarks.tables import ratios, table

# Stands in for a tool's process: it notes its name in each of its turns.
SIDE = """
from benchmarks.timing import read_job, wait_for_turn, write_result
job = read_job()
for _ in range(2):
    wait_for_turn()
    assert job["folder"].name != "broken"
    with open(job["folder"].parent / "turns", "a") as turns:
        turns.write(job["folder"].name)
write_result(job, {"name": job["folder"].name})
"""


@pytest.fixture
def stand_in_sides(monkeypatch):
    start = processes.start_logged
    monkeypatch.setattr(
        processes,
        "start_logged",
        lambda command, *args, **io: start([sys.executable, "-c", SIDE, command[-1]], *args, **io),
    )


@pytest.mark.slow
def test_tools_take_turns(stand_in_sides, tmp_path):
    assert processes.run_sides(["a", "b"], tmp_path, np.zeros(0)) == {"a": {"name": "a"}, "b": {"name": "b"}}
    assert (tmp_path / "turns").read_text() == "abab"


def test_a_tool_that_fails_is_named_with_its_log(stand_in_sides, tmp_path):
    with pytest.raises(SystemExit, match=r"broken failed with status 1.*output\.log"):
        processes.run_sides(["broken"], tmp_path, np.zeros(0))


def test_ratios_are_ours_over_fairseqs_mean():
    results = {"w2v_xla": [{"seconds": 1, "accuracy": 0.5}, {"seconds": 3}], "fairseq": [{"seconds": 8}]}
    assert ratios(results) == {"seconds": 0.25}
    assert table("learning", results).splitlines()[-1].split() == ["wall", "seconds", "2", "±", "1.4", "8", "0.25"]


@pytest.mark.parametrize("part", ["compiler", "data2vec"])
def test_a_part_that_lacks_its_tool_is_left_out_with_a_word(part, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.__main__.set_up_xla_python", lambda: sys.executable)  # It has no libtpu.
    monkeypatch.setattr(sys, "argv", ["benchmark", part, "updates"])
    assert parse_arguments().parts == ["updates"]
    assert f"Leaving out the {part} part" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["benchmark", part])
    with pytest.raises(SystemExit, match="2"):
        parse_arguments()


def test_two_revisions_differ_in_any_batch_key_or_loss_beyond_a_millionth():
    before = {"batches": ["a", "b"], "loss": 1.0}
    assert not differences(before, before | {"loss": 1.0000005})
    for change in ({"loss": 1.000002}, {"loss": float("nan")}, {"batches": ["a"]}, {"batches": ["a", "c"]}, {"new": 0}):
        assert len(differences(before, before | change)) == 1


def committed(name):
    return json.loads((processes.ROOT / f"benchmarks/{name}.json").read_text())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("results", 4),
        ("results_avx512", 2),
        ("results_data2vec", 1),
        ("results_families", 3),
        ("results_gain", 1),
        ("results_drafts", 1),
        ("results_held_out", 1),
    ],
)
def test_the_manuals_tables_are_those_of_the_committed_results(name, count):
    page, tables = (processes.ROOT / "docs/performance.md").read_text(), doc_tables(committed(name))
    assert len(tables) == count and all(f"\n\n{each}\n" in page for each in tables)


def test_the_readmes_ratios_are_those_of_the_committed_results():
    readme, report = (processes.ROOT / "README.md").read_text(), committed("results") | committed("results_avx512")

    def ratio(part, peer, key):
        results = report[part]["results"]
        return f"{results['w2v_xla'][key] / results[peer][key]:.1f}" if peer in results else "-"

    rows = {"Transcribing in bf16 against fp32, audio a second": ("transcribing", "audio_seconds_per_second")}
    report |= committed("results_data2vec") | {"transcribing-fp32": committed("results")["transcribing"]}
    rows["Transcribing in fp32, audio a second"] = ("transcribing-fp32", "audio_seconds_per_second")
    rows["data2vec on XLA, audio a second"] = ("data2vec", "audio_seconds_per_second")
    for task, title in {"updates": "Pretraining", "fine_tuning": "Fine-tuning"}.items():
        rows[f"{title} on XLA, audio a second"] = (f"{task}-xla", "audio_seconds_per_second")
        rows[f"{title} in eager mode, audio a second"] = (f"{task}-cpu", "audio_seconds_per_second")
        rows[f"{title} in eager mode, peak memory"] = (f"{task}-cpu", "peak_memory_bytes")
    for title, (part, key) in rows.items():
        assert f"| {title} | {ratio(part, 'fairseq', key)} | {ratio(part, 'transformers', key)} |" in readme


def test_the_readmes_error_rates_are_those_of_the_committed_results():
    results = committed("results_gain")["pretraining_gain"]["results"]
    starts = [*(points[-1]["seeds"] for points in results["pretrained"].values()), results["scratch"]]
    said = "{:.1f}% after wav2vec 2.0, {:.1f}% after data2vec 2.0 and {:.1f}% from scratch"
    readme = (processes.ROOT / "README.md").read_text()
    assert said.format(*(percent(seeds)[0] for seeds in starts)) in readme
    assert f"a CER of {committed('results_families')['released_fine_tuning']['results']['whole']['cer']:.1%}" in readme


@pytest.mark.release
def test_the_gpus_benchmark_goes_through_on_a_cpu(tmp_path, monkeypatch):
    from benchmarks.gpu import report, run, timing

    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ours = ("model.encoder_layers=1", "model.encoder_embed_dim=96", "model.conv_feature_layers=[(8,10,5),(8,64,64)]")
    ours += ("train.batch_seconds=2", "train.device_batch_seconds=1", "data.min_samples=1000", "data.max_samples=16000")
    theirs = (("num_hidden_layers", 1), ("hidden_size", 96), ("conv_dim", (8,) * 7))
    size = timing.Size("cpu", 16_000, ours, theirs, (1, 2), timing.Workload(dict(theirs), 3, 3, 2, 1, 1, (2,)))
    results = {}
    for name, part in run.parts(tmp_path, size):
        assert "error" not in part
        results[name] = results.get(name, {}) | part
    assert results["transcribing"]["transformers"][report.RATE] > 0
    assert results["hardware_tests"]["skipped"] > 10 and results["compiling"]["w2v_xla"]["buckets"] == 8
    assert results["whole_run"][report.RATE] > 0
    for task in ("pretraining", "fine_tuning"):
        shown = report.markdown(task, results[task])
        assert all(f"| {name} |" in shown for name in ("w2v_xla", "transformers, compiled", "without flash attention"))


@pytest.mark.slow
def test_the_gain_is_tuned_and_reported_on_speakers_whom_no_stage_has_heard(speech, tmp_path):
    sizes = write_corpora(speech, tmp_path)
    speakers = {
        name: {json.loads(line)["speaker"] for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()}
        for name in sizes
    }
    assert all(speakers.values()) and sizes["labelled"]["minutes"] == pytest.approx(30, abs=0.3)
    heard = speakers["unlabelled"] | speakers["labelled"]
    assert not heard & speakers["tuning"] and not (heard | speakers["tuning"]) & speakers["test"]


@pytest.mark.release
def test_the_gains_benchmark_goes_on_in_its_folder_without_training_again(speech, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gain.runs.SHARES", (1,))
    monkeypatch.setattr("benchmarks.gain.runs.SEEDS", (1, 2))
    short = ("train.max_updates=2", "model.encoder_layers=1")
    results = pretraining_gain(tmp_path, speech, short)
    assert pretraining_gain(tmp_path, speech, short) == results  # With the times, which no new run would repeat.
    plot_gain(results, tmp_path / "gain.png")
    [shown] = doc_tables({"pretraining_gain": {"results": results}})
    assert all(f"| {start} |" in shown for start in ("None", "`small`", "`data2vec_small`"))


def test_every_kind_of_collective_counts_with_all_its_results():
    hlo = "%a = (f32[3,4]{1,0}, f32[]) all-reduce(%x, %y)\n%b = bf16[8,5] all-gather-start(%z)\n%c = f32[9] add(%a, %a)"
    assert numbers_exchanged(hlo) == {"all-reduce": 13, "all-gather": 40}
