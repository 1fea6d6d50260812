"""The gain from pretraining, as a table's rows and as a plot."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OBJECTIVES = {"small": "wav2vec 2.0", "data2vec_small": "data2vec 2.0"}


def percent(seeds: list[dict[str, float]], key: str = "cer") -> tuple[float, float]:
    """Returns the mean and the standard deviation over the seeds."""
    rates = [100 * seed[key] for seed in seeds]
    return statistics.mean(rates), statistics.stdev(rates)


def gain_rows(results: dict[str, Any]) -> Iterable[Sequence[str]]:
    scratch, whole = percent(results["scratch"])[0], results["pretrained"]["small"][-1]["seconds"]

    def errors(seeds: list[dict[str, float]]) -> tuple[str, ...]:
        cer, wer = ("{:.1f} ± {:.1f}".format(*percent(seeds, key)) for key in ("cer", "wer"))
        return cer, f"{percent(seeds)[0] / scratch:.2f}", wer

    yield "None", "", "", "", *errors(results["scratch"])
    for preset, points in results["pretrained"].items():
        for point in points:
            time = f"{point['seconds'] / 60:.0f}", f"{point['seconds'] / whole:.2f}"
            yield f"`{preset}`", f"{point['update']:,}", *time, *errors(point["seeds"])


def plot_gain(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, (scratch, spread) = figure.subplots(), percent(results["scratch"])
    axes.axhline(scratch, color="grey", linestyle=":", label="from scratch")
    axes.axhspan(scratch - spread, scratch + spread, color="grey", alpha=0.15, linewidth=0)
    for (preset, points), style in zip(results["pretrained"].items(), ("o-", "s--")):
        minutes, rates = [point["seconds"] / 60 for point in points], [percent(point["seeds"]) for point in points]
        axes.errorbar(minutes, *zip(*rates), fmt=style, capsize=3, label=_OBJECTIVES[preset])
    axes.set(xlabel="Minutes of pretraining, on one core", ylabel="CER after fine-tuning, %", xlim=(0, None))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
