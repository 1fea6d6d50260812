"""Prints tables of docs/performance.md from the benchmark's results: python -m benchmarks.doc_tables RESULTS.json"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.drafts.report import draft_rows
from benchmarks.gain.report import gain_rows
from benchmarks.held_out import get_held_out_rows

_RATE, _PEERS = "audio_seconds_per_second", ("fairseq", "transformers")
_UPDATES = {
    "updates-xla": "Pretraining on XLA",
    "updates-cpu": "Pretraining in eager mode",
    "fine_tuning-xla": "Fine-tuning on XLA",
    "fine_tuning-cpu": "Fine-tuning in eager mode",
}


def doc_tables(report: dict[str, Any]) -> list[str]:
    """Returns a Markdown table for each group of parts that the report has results for."""
    parts = {name: part["results"] for name, part in report.items() if name != "machine"}
    every = (_updates, _xla_costs, _families, _released, _fine_tuned, _transcribing, _gpu_form, _data2vec, _gain)
    tables = [list(rows(parts)) for rows in (*every, draft_rows, get_held_out_rows)]
    return [_markdown(header, rows) for header, *rows in tables if rows]


def _updates(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "w2v_xla", *_PEERS, *(f"Our rate over {peer}" for peer in _PEERS)
    for part, title in _UPDATES.items():
        if results := parts.get(part):
            ours, *peers = (results.get(tool) for tool in ("w2v_xla", *_PEERS))
            cells = [_rate_and_memory(x) if x else "" for x in (ours, *peers)]
            yield title, *cells, *(f"{ours[_RATE] / peer[_RATE]:.2f}" if peer else "" for peer in peers)


def _rate_and_memory(result: dict[str, Any]) -> str:
    return f"{result[_RATE]:.2f}; {result['peak_memory_bytes'] / 2**20:,.0f} MiB"


def _families(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "w2v_xla", "transformers", "Our rate over its", "Our memory over its"
    for part, where in {"families-xla": "on XLA", "families-cpu": "in eager mode"}.items():
        for name in dict.fromkeys(key.partition(":")[0] for key in parts.get(part, ())):
            ours, theirs = (parts[part][f"{name}: {tool}"] for tool in ("w2v_xla", "transformers"))
            ratios = (f"{ours[key] / theirs[key]:.2f}" for key in (_RATE, "peak_memory_bytes"))
            yield f"{name} {where}", _rate_and_memory(ours), _rate_and_memory(theirs), *ratios


def _released(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "Against transformers' features", "The largest relative error of a layer"
    for title, each in zip(
        ("Ours", "Those of our export, in transformers"), parts.get("released_features", {}).values()
    ):
        yield title, f"{each['feature_error']:.2g}"


def _fine_tuned(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "Trained", "Updates", "Minutes", "CER, %", "WER, %"
    titles = ("Nothing: a new head", "The head", "Then every weight")
    for title, each in zip(titles, parts.get("released_fine_tuning", {}).values()):
        rates = (f"{100 * each[key]:.1f}" for key in ("cer", "wer"))
        yield title, str(each["update"]), f"{each['seconds'] / 60:.0f}", *rates


def _xla_costs(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "`tpu_base` under torch_xla", "Cost"
    ours = {name: results.get("w2v_xla") for name, results in parts.items()}
    if host := ours.get("updates-xla"):
        yield "The host's time to trace a step", f"{host['trace_seconds'] * 1e3:.0f} ms"
        yield "The host's time to replay it", f"{host['replay_seconds'] * 1e3:.1f} ms"
    if start := ours.get("compile_time"):
        yield "From the command's start until 8 buckets have compiled", f"{start['seconds']:.0f} s"
        yield "Of that, compiling", f"{start['compile_seconds']:.0f} s"
    if traffic := ours.get("collectives"):
        yield "Steps in an update on a v5e-8", str(traffic["steps"])
        yield "Numbers in that update's collectives", f"{traffic['numbers_exchanged'] / 1e6:,.0f} million"


def _transcribing(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "Audio seconds a second", "Over transformers", "WER", "Clips with transformers' words"
    results = parts.get("transcribing", {})
    for tool, each in results.items():
        ratio = each[_RATE] / results["transformers"][_RATE]
        yield tool, f"{each[_RATE]:.1f}", f"{ratio:.2f}", f"{each['wer']:.2%}", f"{each['same_words']:.0%}"


def _gpu_form(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "Compiling", "An update's arithmetic, TFLOP"
    for title, each in zip(("The GPU's form", "The static step"), parts.get("gpu_form", {}).values()):
        yield title, f"{each['compile_seconds']:.0f} s for {each['buckets']} buckets", f"{each['flops'] / 1e12:.1f}"


def _data2vec(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "", "w2v_xla", "fairseq", "Ours over fairseq's"
    if results := parts.get("data2vec"):
        ours, theirs = results["w2v_xla"], results["fairseq"]
        yield (
            "Audio seconds a second",
            f"{ours[_RATE]:.2f}",
            f"{theirs[_RATE]:.2f}",
            f"{ours[_RATE] / theirs[_RATE]:.2f}",
        )
        peaks = [each["peak_memory_bytes"] / 2**20 for each in (ours, theirs)]
        yield "Peak memory, MiB", *(f"{peak:,.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"
        yield "Relative error of the loss, millionths", f"{1e6 * ours['loss_error']:.1f}", "", ""
        yield "The largest of any weight's gradient", f"{1e6 * ours['gradient_error']:.1f}", "", ""


def _gain(parts: dict[str, Any]) -> Iterable[Sequence[str]]:
    yield "Pretraining", "Updates", "Minutes", "Over `small`'s", "CER, %", "Over scratch's", "WER, %"
    if results := parts.get("pretraining_gain"):
        yield from gain_rows(results)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *lines = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n" for row in (header, *rows))
    return "".join([first, "|---" * len(header) + "|\n", *lines])


if __name__ == "__main__":
    print(*doc_tables(json.loads(Path(sys.argv[1]).read_text())), sep="\n")
