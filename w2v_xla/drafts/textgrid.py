"""Writes Praat's TextGrid in its long form, with a tier of utterances and one of words."""

from collections.abc import Iterable

from w2v_xla.drafts.draft import Draft

Interval = tuple[float, float, str]


def textgrid(draft: Draft) -> str:
    tiers: dict[str, list[Interval]] = {}
    for owner, _, utterances in draft.tiers():
        tiers[f"utterances{owner}"] = [(each.start, each.end, each.text) for each in utterances]
        tiers[f"words{owner}"] = [(word.start, word.end, word.word) for each in utterances for word in each.words]
    seconds = max([draft.seconds, *(each.end for _, each in draft.utterances)])
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *_bounds(0, seconds, 0), "tiers? <exists>"]
    lines += [f"size = {len(tiers)}", "item []:"]
    for number, (name, spoken) in enumerate(tiers.items(), start=1):
        intervals = list(_with_gaps(spoken, seconds))
        lines += [f"    item [{number}]:", '        class = "IntervalTier"', f"        name = {_quoted(name)}"]
        lines += [*_bounds(0, seconds, 8), f"        intervals: size = {len(intervals)}"]
        for place, (start, end, text) in enumerate(intervals, start=1):
            lines += [f"        intervals [{place}]:", *_bounds(start, end, 12), f"            text = {_quoted(text)}"]
    return "\n".join([*lines, ""])


def _with_gaps(intervals: list[Interval], seconds: float) -> Iterable[Interval]:
    """Praat wants a tier to cover all the time, so an empty interval stands for each pause."""
    done = 0.0
    for start, end, text in [*intervals, (seconds, seconds, "")]:
        if round(start, 6) > round(done, 6):
            yield done, start, ""
        if text:
            yield start, end, text
        done = end


def _bounds(start: float, end: float, indent: int) -> list[str]:
    return [
        f"{' ' * indent}{name} = {f'{x:.6f}'.rstrip('0').rstrip('.')}" for name, x in (("xmin", start), ("xmax", end))
    ]


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
