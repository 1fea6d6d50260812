"""Renders the page of a recogniser's errors."""

import html
import urllib.parse
from collections import Counter
from collections.abc import Sequence
from typing import Any

import regex

from w2v_xla import storage
from w2v_xla.data.decoders.address import address_of
from w2v_xla.data.held_out.contamination import describe_contamination
from w2v_xla.errors import printable
from w2v_xla.report.errors.counts import Interval, Row, confusions, differences, grouped, rate
from w2v_xla.report.sections import document, table

_CLIPS, _PAIRS, _GROUPS, _MOST_CHARACTERS = 50, 20, 200, 2_000
_LONG_WORD = 20  # Where words are this long the script has no spaces, and is compared by its characters.


def errors_page(title: str, results: dict[str, Any], rows: Sequence[Row], interval: Interval | None) -> str:
    found = confusions(rows, results["settings"].get("ctc.labels", "letters") == "letters")
    warnings = [*describe_contamination(results["trained_on"]), *results["missing"][:10]]
    missing = "".join(f'<p class="warning">{html.escape(line)}</p>' for line in warnings)
    body = f"""<p>{html.escape(_headline(results, interval))}</p>{missing}
<div class="columns">{_rates(rows, "speaker")}{_rates(rows, "corpus")}
{_confused("Letters", found.letters, "")}
{_confused("Tone marks and accents, on the right letter", found.marks, "◌")}</div>
<h2>The most doubtful transcripts</h2>
<p>Doubt is how much less likely the model finds a transcript than what it hears, in nats a letter. Wrong transcripts
come first. <del>This</del> is only in the transcript, and <ins>this</ins> only heard.</p>
{"".join(map(_clip, rows[:_CLIPS]))}"""
    return printable(document(title, body))


def interval_text(interval: Interval) -> str:
    return f"95% interval of the WER {interval.low:.2%} to {interval.high:.2%}, by resampling {interval.drawn}"


def _headline(results: dict[str, Any], interval: Interval | None) -> str:
    decoding = f"with the language model {results['lm']}" if "lm" in results else "greedily"
    split = "" if results["split"] == "all" else f" of the {results['split']} split"
    return (
        f"WER {_percent(results['wer'])} and CER {_percent(results['cer'])}, on {results['words']:,} words in "
        f"{results['clips']:,} clips{split}, decoded {decoding} in {results['precision']}. "
        + (f"{interval_text(interval)}. " if interval else "")
        + (f"These figures lack {results['missing_clips']:,} clips." if results["missing_clips"] else "")
    )


def _percent(value: float | None) -> str:
    return "none" if value is None else f"{value:.2%}"


def _rates(rows: Sequence[Row], key: str) -> str:
    if list(groups := grouped(rows, key)) == [""]:
        return f"<section><h2>By {key}</h2><p>The manifest names no {key}.</p></section>"
    rates = {name: rate(own, "word_errors", "reference_words") for name, own in groups.items()}
    lines = [
        (
            name or "not named",
            f"{len(groups[name]):,}",
            f"{sum(row['reference_words'] for row in groups[name]):,}",
            _percent(rates[name]),
            _percent(rate(groups[name], "character_errors", "characters")),
        )
        for name in sorted(groups, key=lambda name: -(rates[name] or 0))[:_GROUPS]
    ]
    heading = f"By {key}" + f": the worst {_GROUPS} of {len(groups):,}" * (len(groups) > _GROUPS)
    return f"<section><h2>{heading}</h2>{table((key.capitalize(), 'Clips', 'Words', 'WER', 'CER'), lines)}</section>"


def _confused(heading: str, pairs: Counter[tuple[str, str]], carrier: str) -> str:
    def shown(text: str) -> str:
        return {"": "nothing", " ": "space"}.get(text, carrier + text)

    said = Counter[str]()
    for (first, _), count in pairs.items():
        said[first] += count
    lines = [
        (shown(first), shown(second), f"{count:,}", f"{count / said[first]:.1%}" if first or carrier else "")
        for (first, second), count in (+pairs).most_common()
        if first != second
    ]
    content = table(("Written", "Heard", "Times", "Of those written"), lines[:_PAIRS]) if lines else "<p>No errors.</p>"
    return f"<section><h2>{heading}</h2>{content}</section>" if any(said) or lines else ""


def _clip(row: Row) -> str:
    texts = row["reference"][:_MOST_CHARACTERS], row["heard"][:_MOST_CHARACTERS]
    has_spaces = max(map(len, " ".join(texts).split()), default=0) < _LONG_WORD
    said, heard = (text.split() if has_spaces else regex.findall(r"\X", text) for text in texts)
    lines, gap = {"del": list[str](), "ins": list[str]()}, " " * has_spaces
    for ours, theirs in differences(said, heard):
        runs = {"del": said[ours.start : ours.stop], "ins": heard[theirs.start : theirs.stop]}
        for tag, run in runs.items():
            text = html.escape(gap.join(run))
            lines[tag] += [text if runs["del"] == runs["ins"] else f"<{tag}>{text}</{tag}>"] * bool(run)
    start, end, path = row["offset"], row["offset"] + row["duration"], row["audio_filepath"]
    facts = [f"{path}, {start:.2f} to {end:.2f} s", row.get("speaker"), f"doubt {row['doubt']:.2f}"]
    player = ""
    if not storage.is_url(path) and address_of(path).file == path:
        link = urllib.parse.quote(path, errors="surrogateescape")
        player = f'<audio controls preload="none" src="file://{link}#t={start:.2f},{end:.2f}"></audio>'
    return f"""<article class="clip">
<header><span>{html.escape(" · ".join(filter(None, facts)))}</span>{player}</header>
<b>Transcript</b><p dir="auto">{gap.join(lines["del"])}</p>
<b>Heard</b><p dir="auto">{gap.join(lines["ins"])}</p></article>"""
