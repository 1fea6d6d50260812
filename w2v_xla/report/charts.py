"""Draws line charts as inline SVG, so that the page needs no script and no network."""

import html
import math
from typing import NamedTuple

import numpy as np

from w2v_xla.objectives.base import Figure

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 230, 58, 24, 10, 26
_MAX_POINTS = 600


class Series(NamedTuple):
    label: str
    style: str  # a CSS class
    points: list[tuple[float, float]]
    best: int | None = None  # the update whose point is marked


def line_chart(title: str, series: list[Series], figure: Figure) -> str:
    """Returns a <figure> element, or "" if no series has a point."""
    series = [line for line in series if line.points]
    if not series:
        return ""
    xs, ys = zip(*(point for line in series for point in line.points))
    last_x, y_ticks = max(xs) or 1, _ticks(0, max(ys) or 1) if figure.from_zero else _ticks(min(ys), max(ys))

    def x_at(x: float) -> str:
        return f"{_LEFT + x / last_x * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y_at(y: float) -> str:
        return f"{_TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    shapes = []
    for y in y_ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}"/>')
        label = f"{100 * y:.4g}%" if figure.form.endswith("%") else f"{y:.4g}"
        shapes.append(f'<text x="{_LEFT - 6}" y="{y_at(y)}" dy="4" text-anchor="end">{label}</text>')
    for x in _ticks(0, last_x):
        if x <= last_x and x == int(x):
            shapes.append(f'<text x="{x_at(x)}" y="{_HEIGHT - 8}" text-anchor="middle">{x:,.0f}</text>')
    rings = []
    for _, style, points, best in series:
        rings += [
            f'<circle class="best {style}" cx="{x_at(x)}" cy="{y_at(y)}" r="6">'
            f"<title>best: update {x:,}</title></circle>"
            for x, y in points
            if x == best
        ]
        points = _downsampled(points)
        shapes.append(f'<polyline class="{style}" points="{" ".join(f"{x_at(x)},{y_at(y)}" for x, y in points)}"/>')
        if len(points) < 30 and style != "reference":
            shapes += [f'<circle class="{style}" cx="{x_at(x)}" cy="{y_at(y)}" r="2"/>' for x, y in points]
    legend = "".join(f'<span class="key {line.style}">{html.escape(line.label)}</span>' for line in series)
    legend += '<span class="key">&#9675; best</span>' * bool(rings)
    shapes += rings
    return (
        f"<figure><figcaption><b>{html.escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)}">{"".join(shapes)}</svg>'
        "</figure>"
    )


def _ticks(low: float, high: float) -> list[float]:
    """Returns round values, evenly spaced, that span `low` to `high`."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5.01)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _downsampled(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keeps only the lowest and highest point of each stretch of a long curve, so that spikes stay visible."""
    if len(points) <= _MAX_POINTS:
        return points
    values = np.array(points)[:, 1]
    stretches = np.array_split(np.arange(len(points)), _MAX_POINTS // 2)
    kept = {int(stretch[pick(values[stretch])]) for stretch in stretches for pick in (np.argmin, np.argmax)}
    return [points[index] for index in sorted(kept)]
