"""Renders the page that compares several runs."""

import html
import json
import logging

from w2v_xla.objectives.base import Figure, objective_of
from w2v_xla.report.charts import Series, line_chart
from w2v_xla.report.runs import Run, curve
from w2v_xla.report.sections import cell, document, health, table, transcripts
from w2v_xla.training.monitoring.metrics import all_figures

log = logging.getLogger(__name__)

_COLOURS = 8  # in style.css


def comparison_page(runs: list[Run]) -> str:
    # Each objective has its own titles, so that losses of two kinds never share a chart.
    owners: dict[Figure, list[int]] = {}
    for place, run in enumerate(runs):
        for figure in all_figures(objective_of(run.config)):
            owners.setdefault(figure._replace(level=None), []).append(place)
    charts = (_chart(figure, split, runs, places) for figure, places in owners.items() for split in ("valid", "train"))
    each = (f"<h2>{html.escape(run.name)}</h2>{health(run)}{transcripts(run, 'h3')}" for run in runs)
    groups, warning = _group_comparable_runs(runs), ""
    if len(groups) > 1:
        names = " | ".join(", ".join(runs[index].name for index in group) for group in groups)
        message = (
            "These groups of runs differ in objective, validation set or scoring settings, so their validation scores "
            f"and curves are not comparable: {names}. Score them with w2v-eval on the same --data."
        )
        log.warning(message)
        warning = f'<p class="warning">{html.escape(message)}</p>'
    body = f"""<h2>Best checkpoints</h2>{warning}{"".join(_best_table(runs, group, owners) for group in groups)}
<h2>Curves by update</h2><div class="columns">{"".join(charts)}</div>
<h2>Settings that differ</h2><div class="config">{_differences(runs)}</div>
{"".join(each)}"""
    return document(", ".join(run.name for run in runs), body)


def _chart(figure: Figure, split: str, runs: list[Run], places: list[int]) -> str:
    series = []
    for place in places:
        run = runs[place]
        best = run.best_update if split == "valid" else None
        series.append(Series(run.name, f"run-{place % _COLOURS}", curve(run.lines(split), figure.key), best))
    return line_chart(figure.title + ", in validation" * (split == "valid"), series, figure)


def _group_comparable_runs(runs: list[Run]) -> list[list[int]]:
    """Return the indices of `runs`, in groups whose validation scores are comparable."""
    groups: list[list[int]] = []
    for index, run in enumerate(runs):
        if group := next((group for group in groups if all(_are_comparable(run, runs[i]) for i in group)), None):
            group.append(index)
        else:
            groups.append([index])
    return groups


def _are_comparable(first: Run, second: Run) -> bool:
    def describe_validation(run: Run) -> object:
        settings = run.config.scoring_settings() | {"ctc.best_by": None}
        return run.config.objective, settings, *(run.lines("valid")[-1].get(key) for key in ("clips", "words"))

    if not first.lines("valid") or not second.lines("valid"):
        return True  # There are no two scores to compare.
    # The fingerprint includes ctc.best_by, which changes no score. Without equal values, the counts must suffice.
    is_same_set = first.validation_fingerprint == second.validation_fingerprint
    is_same_set |= first.config.ctc.best_by != second.config.ctc.best_by
    return is_same_set and describe_validation(first) == describe_validation(second)


def _best_table(runs: list[Run], indices: list[int], owners: dict[Figure, list[int]]) -> str:
    figures = [
        figure
        for figure, owner_indices in owners.items()
        if figure.label and any(figure.key in (runs[index].best or {}) for index in indices if index in owner_indices)
    ]
    rows = []
    for place in indices:
        run = runs[place]
        best = run.best or {}
        counts = [f"{run.lines('train')[-1]['update']:,}"]
        counts += [f"{best[key]:,}" if best else "" for key in ("update", "clips")]
        rows.append((run.name, *counts, *(cell(best, figure) if place in owners[figure] else "" for figure in figures)))
    return table(("Run", "Updates", "Best at", "Validation clips", *(figure.title for figure in figures)), rows)


def _differences(runs: list[Run]) -> str:
    settings = [run.config.flat() for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)  # Only some objectives and stacks have some keys.
    rows = [
        (key, *(json.dumps(own[key], ensure_ascii=False) if key in own else "" for own in settings)) for key in keys
    ]
    return table(("Key", *(run.name for run in runs)), (row for row in rows if len(set(row[1:])) > 1))
