"""Learning curves as an image."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_PANELS = {"contrastive_loss": "Contrastive loss, nats per masked frame", "code_perplexity": "Code perplexity"}


def plot_curves(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """One colour for each name in `runs`, one line for each of its runs."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2), _PANELS.items()):
        for index, (name, seeds) in enumerate(runs.items()):
            for run in seeds:
                points = [(point["update"], point[key]) for point in run["curve"]]
                style = {"color": f"C{index}", "linestyle": "--" if index else "-", "linewidth": 1.2}
                axes.plot(*zip(*points), label=name if run is seeds[0] else None, **style)
        if key == "contrastive_loss":
            axes.axhline(run["chance_loss"], color="grey", linestyle=":", label="chance")
            axes.legend(frameon=False)
        axes.set(title=title, xlabel="Update")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
