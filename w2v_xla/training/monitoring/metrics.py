"""The metrics that every objective has, the time that they cover, and their form in the log."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from w2v_xla.objectives.base import Figure, Metrics, Objective

_OF_EVERY_OBJECTIVE = [
    Figure("grad_norm", "Gradient norm", "grad norm", ".2f"),
    Figure("lr", "Learning rate", "lr", ".2e"),
    Figure("audio_seconds_per_second", "Audio seconds per second", "audio s/s", ",.1f"),
    Figure("peak_share", "MFU: the share of the chip's peak", "MFU", ".1%", from_zero=True),
    Figure("padding_fraction", "Padding fraction", from_zero=True),
]


def all_figures(objective: Objective) -> list[Figure]:
    return [*objective.figures(), *_OF_EVERY_OBJECTIVE]


def figure_cells(metrics: Metrics, objective: Objective) -> list[str]:
    shown = [figure for figure in all_figures(objective) if figure.label and metrics.get(figure.key) is not None]
    return [f"{figure.label} {metrics[figure.key]:{figure.form}}" for figure in shown]


def format_line(metrics: Metrics, objective: Objective) -> str:
    cells = [f"{metrics['split']} {metrics['update']:>7,}", *figure_cells(metrics, objective)]
    if "data_wait_seconds" in metrics:
        cells.append(f"data wait {metrics['data_wait_seconds'] / metrics['seconds']:.0%}")
    if metrics.get("missing_clips"):
        cells.append(f"{metrics['missing_clips']:,} clips not scored")
    if metrics.get("skipped_updates"):
        cells.append(f"skipped {metrics['skipped_updates']}")
    return " | ".join(cells)


class Stopwatch:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[activity] += time.monotonic() - start

    def lap(self) -> dict[str, float]:
        """Returns the seconds since the last lap, and those of them that each activity took."""
        now = time.monotonic()
        times = {f"{name}_seconds": self.seconds[name] for name in ("compile", "data_wait", "save", "validation")}
        times["seconds"] = now - self.started
        self.started = now
        self.seconds.clear()
        return times
