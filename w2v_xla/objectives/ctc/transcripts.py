"""Which clips can be trained on or scored, and what their transcripts hold."""

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from w2v_xla.config import Config
from w2v_xla.data.manifests.provenance import require_references
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError, first_few
from w2v_xla.objectives.ctc.markup import SpeechMarkup
from w2v_xla.objectives.ctc.normaliser import has_dotless_i, normalised
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet, frames_needed, named, spelt

log = logging.getLogger(__name__)


def require_transcripts(mixture: Mixture) -> None:
    for table in mixture.tables:
        if not table.has_text.any():
            raise W2vError(
                f"{table.source} has no transcripts, and CTC needs them. Put a .txt or an .eaf beside each "
                "recording, or a .wrd beside a .tsv manifest; docs/manifests.md has the other ways."
            )


def untrainable_clips(mixture: Mixture, config: Config) -> dict[int, str]:
    """Returns the clips that CTC cannot train on, each with its cause."""
    require_transcripts(mixture)
    rate, longest, shortest = config.data.sample_rate, config.data.max_samples, config.shortest_clip
    alphabet, causes, mismatches = Alphabet(config.ctc), {}, _find_mismatches(mixture, config.ctc)
    for clip, row in _rows(mixture):
        spelling, frames = alphabet.spelling(row.text, row.language), config.head_frames(row.length)
        lasts = f"it lasts {row.length / rate:g} s"
        if clip in mismatches:
            causes[clip] = mismatches[clip]
        elif not spelling:
            causes[clip] = "its transcript has no word" if row.text else "it has no transcript"
        elif row.length > longest:
            causes[clip] = f"{lasts}, over {longest / rate:g} s. Cut it with its text, or raise data.max_samples"
        elif row.length < shortest:
            causes[clip] = f"{lasts}, under {shortest / rate:g} s (data.min_samples)"
        elif frames < (needed := frames_needed(spelling)):
            causes[clip] = f"it is too short for its text, which needs {needed:,} frames where it has {frames:,}"
    return causes


def unscorable_clips(mixture: Mixture, config: CtcConfig) -> dict[int, str]:
    """Return the clips that have no reference, each with the reason. Every score of transcripts goes through this."""
    require_transcripts(mixture)
    for table in mixture.tables:
        require_references(table)
    untranscribed = {clip: "it has no transcript" for clip, row in _rows(mixture) if row.text is None}
    return untranscribed | _find_mismatches(mixture, config)


def _find_mismatches(mixture: Mixture, config: CtcConfig) -> dict[int, str]:
    """Return the clips whose markup hides speech, each with the reason."""

    def get_texts() -> Iterator[tuple[int, str]]:
        for table, start in zip(mixture.tables, mixture.starts):
            for row in () if table.is_legacy else np.flatnonzero(mixture.lengths[start : start + len(table)]).tolist():
                yield start + row, table.text(row) or ""

    markup = SpeechMarkup(config, lambda: (text for _, text in get_texts()))
    return {clip: reason for clip, text in get_texts() if (reason := markup.find_mismatch(text))}


def count_symbols(mixture: Mixture, alphabet: Alphabet) -> Counter[str]:
    counts: Counter[str] = Counter()
    for _, row in _rows(mixture):
        counts.update(alphabet.split(alphabet.normalised(row.text, row.language)))
    return counts


def report_dropped(mixture: Mixture, config: CtcConfig, which: str) -> None:
    dropped: Counter[str] = Counter()
    for _, row in _rows(mixture):
        normalised(row.text, config, row.language, dropped)
    counts = [(len(found) > 1, f"{named(found)} x {count:,}") for found, count in dropped.most_common()]
    if characters := [count for is_tag, count in counts if not is_tag]:
        log.info(f"Dropped from the {which} transcripts: {', '.join(characters)}. ctc.keep=CHARACTERS keeps any.")
    if tags := [count for is_tag, count in counts if is_tag]:
        log.info(f"Tags dropped from the {which} transcripts: {first_few(tags, 50)}. 'ctc.keep=<>[]' makes them text.")


def language_for_case(mixture: Mixture, config: CtcConfig) -> str | None:
    """Returns the language that all the clips have, if it has a lower case of its own. A doubt is an error."""
    if not config.lowers or config.language or config.text_rules == 2:
        return config.language
    unnamed = [(clip, row.text or "") for clip, row in _rows(mixture) if row.language is None]
    turkish = next((clip for clip, text in unnamed if "\u0130" in text or "\u0131" in text), None)
    if turkish is not None and any("I" in text for _, text in unnamed):
        raise W2vError(
            f"{mixture.describe(turkish)} has Turkish's \u0130 or \u0131, and its manifest names no language, so the "
            "lower case of I is in doubt. Set ctc.language=tr, or the code of the text's own language."
        )
    languages = {row.language for _, row in _rows(mixture)}
    return min(filter(None, languages)) if all(map(has_dotless_i, languages)) else None


def unknown_symbols(mixture: Mixture, alphabet: Alphabet) -> tuple[float, str]:
    """Returns the share of the text that the alphabet cannot write, and a description with a clip that has some."""
    counts = count_symbols(mixture, alphabet)
    if not (unknown := [symbol for symbol, _ in counts.most_common() if symbol not in alphabet.outputs]):
        return 0, ""
    clip = next(n for n, row in _rows(mixture) if unknown[0] in alphabet.spelling(row.text, row.language))
    share = sum(counts[symbol] for symbol in unknown) / counts.total()
    return (
        share,
        f"{spelt(unknown)}; they are {100 * share:.3g}% of the text, and the first is in {mixture.describe(clip)}",
    )


def _rows(mixture: Mixture) -> Iterator[tuple[int, Clip]]:
    return ((clip, mixture.row(clip)) for clip in np.flatnonzero(mixture.lengths).tolist())
