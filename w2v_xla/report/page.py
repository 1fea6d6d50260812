"""Renders the page of one run, and chooses between that and the comparison of several."""

import datetime
import html
import json

from w2v_xla.objectives.base import Figure, Metrics, objective_of
from w2v_xla.report.charts import Series, line_chart
from w2v_xla.report.comparison import comparison_page
from w2v_xla.report.runs import Run, curve, read_run
from w2v_xla.report.sections import cell, document, health, table, transcripts
from w2v_xla.training.monitoring.metrics import all_figures, figure_cells

_ACTIVITIES = {"compile": "Compiling", "data_wait": "Waiting for data", "save": "Saving", "validation": "Validating"}


def render_report(*run_dirs: str) -> str:
    runs = list(map(read_run, dict.fromkeys(run_dirs)))
    return comparison_page(runs) if len(runs) > 1 else _page(runs[0])


def _page(run: Run) -> str:
    buckets = [
        (
            f"{b['rows']} x {b['samples']:,}",
            f"{b['seconds']:.2f}",
            f"{b['clips']:,}",
            f"{b['audio_share']:.1%}",
            f"{b['padding_fraction']:.1%}",
        )
        for b in run.summary["buckets"]
    ]
    settings = [(key, json.dumps(value, ensure_ascii=False)) for key, value in run.config.flat().items()]
    body = f"""<p>{html.escape(_headline(run))}</p>
<h2>Health</h2>{health(run)}
<h2>Curves by update</h2><div class="columns">{_charts(run)}</div>
{transcripts(run)}{_corpora(run)}<div class="columns">
<section><h2>Where the time went</h2>{_time_table(run.lines("train"))}</section>
<section><h2>Buckets</h2>{table(("Rows x samples", "Seconds", "Clips", "Of audio", "Padding"), buckets)}</section>
</div>
<h2>Config</h2><div class="config">{table(("Key", "Value"), settings)}</div>"""
    return document(run.name, body)


def _headline(run: Run) -> str:
    summary, data, best = run.summary, run.summary["data"], ""
    if run.best:
        figures = ", ".join(figure_cells(run.best, objective_of(run.config)))
        best = f" The best checkpoint is that of update {run.best_update:,}: {figures}."
    return (
        f"Update {run.lines('train')[-1]['update']:,} of {run.config.train.max_updates:,}. {summary['parameters']:,} "
        f"parameters on {summary['devices']} x {summary['device']}, {summary['precision']}. {data['hours']:,.2f} hours "
        f"of audio from {data['source']}, with {data['padding_fraction']:.1%} padding.{best}"
    )


def _charts(run: Run) -> str:
    charts = []
    for figure in all_figures(objective_of(run.config)):
        series = [Series("train", "train", curve(run.lines("train"), figure.key))]
        series.append(Series("valid", "valid", curve(run.lines("valid"), figure.key), run.best_update))
        if figure.level:
            label, value = figure.level
            series.append(Series(label, "reference", [(0, value), (run.metrics[-1]["update"], value)]))
        charts.append(line_chart(figure.title, series, figure))
    return "".join(charts)


def _corpora(run: Run) -> str:
    sections = []
    if len(corpora := run.summary.get("corpora", [])) > 1:
        rows = [(c["name"], f"{c['hours']:,.2f}", f"{c['share']:.2%}", f"{c['passes']:,.1f}") for c in corpora]
        sections.append(f"<h2>Training corpora</h2>{table(('Corpus', 'Hours', 'Share', 'Passes'), rows)}")
    if validations := [line for line in run.metrics if len(line.get("corpora", ())) > 1]:
        last = validations[-1]
        figures = [figure for figure in objective_of(run.config).figures() if figure.key in last]
        figures_table = table(
            ("Corpus", "Clips", *(figure.title for figure in figures)),
            [(name, f"{of['clips']:,}", *(cell(of, f) for f in figures)) for name, of in last["corpora"].items()],
        )
        charts = "".join(_corpus_chart(name, figures[0], validations) for name in last["corpora"])
        sections.append(f"<h2>Validation by corpus, at update {last['update']:,}</h2>{figures_table}")
        sections.append(f'<div class="columns">{charts}</div>')
    return "".join(sections)


def _corpus_chart(name: str, figure: Figure, validations: list[Metrics]) -> str:
    own = curve(({"update": line["update"], **line["corpora"].get(name, {})} for line in validations), figure.key)
    series = [Series(figure.title, "valid", own), Series("all corpora", "reference", curve(validations, figure.key))]
    return line_chart(name, series, figure)


def _time_table(train: list[Metrics]) -> str:
    total = sum(line["seconds"] for line in train)
    parts = {label: sum(line[f"{name}_seconds"] for line in train) for name, label in _ACTIVITIES.items()}
    parts = {"Training": total - sum(parts.values()), **parts}
    rows = [
        (label, str(datetime.timedelta(seconds=round(part))), f"{part / total:.1%}") for label, part in parts.items()
    ]
    return table(("Activity", "Time", "Share"), rows)
