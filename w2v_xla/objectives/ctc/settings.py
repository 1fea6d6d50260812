"""The settings of fine-tuning."""

import functools
from dataclasses import dataclass

from w2v_xla.config.setting import Checks, Section, setting

TEXT_RULES = 3


@functools.cache  # It is asked of every letter in a .ltr file.
def is_of_several_letters(symbol: str) -> bool:
    """Tells a label such as `sh` from one letter with its accents, and from a tag such as `<unk>`."""
    import regex  # It takes 25 ms, which every command would wait for.

    return not regex.fullmatch(r"\X|<.+>|\[.+\]", symbol)


@dataclass
class CtcConfig(Section):
    section, needs_transcripts, needs_columns = "ctc", True, True

    freeze_updates: int | None = setting(
        None, "Only the head trains in this many updates at the start.", shown="from `freeze_fraction`"
    )
    freeze_fraction: float = setting(0.0, "The same as a share of `train.max_updates`. 1 trains the head alone.")
    adapters_only: bool = setting(
        False, "Train only the head and [MMS's adapters](fine-tuning.md#adapters).", fixed_by="start"
    )
    final_dropout: float = setting(0.0, "On the head's input.")
    labels: str = setting(
        "letters", "Or `symbols`, such as phones, which the transcripts part with spaces.", fixed_by="weights"
    )
    alphabet: list[str] | None = setting(
        None,
        'What each output after the blank stands for. `" "` parts words.',
        shown="the labels of the training transcripts",
        fixed_by="weights",
    )
    new_head: bool = setting(False, "Start a new head, even if `init_from` has one.")
    favour_blank: bool = setting(
        True,
        "A new head starts with the blank twice as likely as all the symbols. With `false`, as in fairseq, a symbol "
        "can take the blank's place for good.",
        fixed_by=None,
    )
    plain_text: bool = setting(False, "Turns on both of the next two.", fixed_by="start")
    lower_case: bool | None = setting(None, "Train and score in lower case.", shown="`plain_text`", fixed_by="start")
    drop_punctuation: bool | None = setting(
        None,
        "Train and score without punctuation, but for the marks that are part of a word.",
        shown="`plain_text`",
        fixed_by="start",
    )
    keep: str = setting(
        "",
        "Characters that are never dropped. With `<` or `[` among them, such tags are text.",
        shown="none",
        fixed_by="start",
    )
    language: str | None = setting(
        None,
        "A code such as `tr`, whose rules give the lower case.",
        shown="each clip's, from its manifest",
        fixed_by="start",
    )
    text_rules: int = setting(
        TEXT_RULES, "Runs and models of the second release have 2, and keep their text with it.", fixed_by="start"
    )
    best_by: str = setting(
        "wer",
        "The best checkpoint has the lowest `wer`, `cer` or `loss`. Among WERs of 100% or more, the CER decides.",
        fixed_by=None,
    )

    @property
    def symbols(self) -> list[str]:
        """Returns the alphabet. A plan without data has none, and counts on as many symbols as English needs."""
        return self.alphabet or list(" 'abcdefghijklmnopqrstuvwxyz")

    @property
    def lowers(self) -> bool:
        return self.plain_text if self.lower_case is None else self.lower_case

    @property
    def drops_punctuation(self) -> bool:
        return self.plain_text if self.drop_punctuation is None else self.drop_punctuation

    def frozen_updates(self, max_updates: int) -> int:
        if self.freeze_fraction == 1:
            return max_updates
        if self.freeze_updates is not None:
            return self.freeze_updates
        return min(round(self.freeze_fraction * max_updates), max(0, max_updates - 1))

    def scoring_keys(self) -> tuple[str, ...]:
        if self.text_rules == 2:  # A stored run has the hash of these.
            return ("ctc.best_by", "ctc.plain_text")
        return ("ctc.best_by", "ctc.labels", *(key for key in self.dotted_keys("start") if key != "ctc.adapters_only"))

    def check(self) -> None:
        check = Checks("ctc.", self)
        check.at_least(0, "freeze_updates")
        check.within(0, 1, "freeze_fraction")
        check.within(0, 0.99, "final_dropout")
        check.within(2, TEXT_RULES, "text_rules")
        check.one_of("best_by", ("wer", "cer", "loss"))
        check.one_of("labels", ("letters", "symbols"))
        if self.labels == "symbols":
            is_as_written = not (self.lowers or self.drops_punctuation) and self.text_rules == TEXT_RULES
            check.that(is_as_written, "labels", "letters beside ctc.plain_text: symbols are taken as they are written")
        if self.alphabet is not None:
            check.that(bool(self.alphabet) and all(self.alphabet), "alphabet", 'a list of letters, such as [" ", a, b]')
