"""Renders the HTML that the page of one run and the page of several have in common."""

import html
from collections.abc import Iterable
from importlib import resources

from w2v_xla.objectives.base import Figure, Metrics, objective_of
from w2v_xla.report.runs import Run

_START = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>"""


def document(title: str, body: str) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text()
    return f"""{_START}{html.escape(title)}</title><style>{style}</style>
<h1>{html.escape(title)}</h1>
{body}
</html>
"""


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in rows)}</table>"


def cell(metrics: Metrics, figure: Figure) -> str:
    return "" if metrics.get(figure.key) is None else f"{metrics[figure.key]:{figure.form}}"


def health(run: Run) -> str:
    train = run.lines("train")
    warnings = [f"Update {line['update']:,}: {warning}" for line in train for warning in line["warnings"]]
    if len(warnings) > 10:
        warnings[5:-5] = [f"... and {len(warnings) - 10:,} more in train.log"]
    counts = {"skipped_updates": "updates were skipped", "bad_files": "files failed", "fallbacks": "CPU fallbacks"}
    warnings += [f"{most:,} {text}." for key, text in counts.items() if (most := max(line[key] for line in train))]
    warnings += objective_of(run.config).warnings(run.summary["data"])
    return "".join(f'<p class="warning">{html.escape(text)}</p>' for text in warnings) or "<p>No warnings.</p>"


def transcripts(run: Run, heading: str = "h2") -> str:
    """Returns a table of example transcripts from the best checkpoint's validation, or else from the last one."""
    validation = run.best or next(reversed(run.lines("valid")), {})
    if not (examples := validation.get("examples")):
        return ""
    rows = [(example["clip"], example["reference"], example["transcript"]) for example in examples]
    return (
        f"<{heading}>Transcripts at update {validation['update']:,}</{heading}>"
        f'<div class="texts">{table(("Clip", "Reference", "Transcript"), rows)}</div>'
    )
