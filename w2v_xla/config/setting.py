"""Declares keys, with all that the manual says of them, in sections, and checks their values."""

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from w2v_xla.config.groups import MASKED_VALIDATION_KEYS
from w2v_xla.errors import W2vError, nearest

# A Section's key is dictated by a model's weights, or settled when a run starts, or when it ends, or never.
FixedBy = Literal["weights", "start", "end", None]


def setting[Value](
    default: Value,
    meaning: str,
    *,
    shown: str | None = None,
    limit: int | None = None,
    fixed_by: FixedBy = "end",
    is_inherited: bool = False,
    in_repr: bool = True,
) -> Value:
    """Returns a dataclass field. `meaning` is Markdown, for docs/configuration.md.

    `shown` stands there for a default that is worked out later. A value over `limit` is taken for a slip.
    If `is_inherited`, a value of None is replaced by that of the model in `init_from`.
    """
    metadata = {"meaning": meaning, "shown": shown, "limit": limit, "fixed_by": fixed_by, "is_inherited": is_inherited}
    start: dict[str, Any] = {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    return dataclasses.field(**start, repr=in_repr, metadata=metadata)


def declarations(section: Any, prefix: str = "") -> dict[str, dataclasses.Field]:
    """Returns the field of each key under a dataclass, by dotted key."""
    found: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(section):
        key = prefix + field.name
        found |= declarations(field.type, f"{key}.") if dataclasses.is_dataclass(field.type) else {key: field}
    return found


def suggest_key(key: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest known key. A shared section alone does not make two keys alike."""
    known, name = list(known), key.rpartition(".")[2]
    like = nearest(name.lower(), {each.rpartition(".")[2] for each in known}, cutoff=0.75)
    close = nearest(key, [each for each in known if each.rpartition(".")[2] == like], cutoff=0)
    return f"The nearest valid one is {close}." if close else "docs/configuration.md lists the keys."


class UnknownKeyError(W2vError, AttributeError):
    pass


class StrictConfig:
    """A base for config dataclasses that rejects assignment to an undeclared attribute, which nothing would read."""

    section: ClassVar[str] = ""  # its name in a config

    if not TYPE_CHECKING:  # A visible __setattr__ would make type checkers accept any attribute.

        def __setattr__(self, name, value):
            if name not in vars(self) and all(name != field.name for field in dataclasses.fields(self)):
                prefix = self.section and f"{self.section}."
                suggestion = suggest_key(prefix + name, declarations(self, prefix))
                raise UnknownKeyError(f"The config has no key {prefix}{name}. {suggestion}")
            super().__setattr__(name, value)


@dataclasses.dataclass
class Section(StrictConfig):
    """An objective, a front end or a stack declares its settings in a subclass, as fields made by `setting`."""

    # An objective that reads transcripts gets whole clips with their text. The others get crops, and save the memory.
    needs_transcripts: ClassVar[bool] = False
    needs_columns: ClassVar[bool] = False  # Its collater's rows then have their manifest's further fields.

    @property
    def head_stride(self) -> int:
        """Returns how many of a stack's frames make one of a recogniser's."""
        return 1

    def dotted_keys(self, *fixed_by: FixedBy) -> tuple[str, ...]:
        """Returns all of its keys, or those that are fixed in one of these ways."""
        fields = declarations(self, f"{self.section}.").items()
        return tuple(key for key, field in fields if not fixed_by or field.metadata["fixed_by"] in fixed_by)

    def scoring_keys(self) -> tuple[str, ...]:
        """Returns the keys beside the architecture on which an objective's validation score depends."""
        return (*MASKED_VALIDATION_KEYS, *self.dotted_keys())

    def check(self) -> None:
        """Raises BadSetting for a value that is out of range."""


class BadSetting(W2vError):
    def __init__(self, key: str, problem: str):
        super().__init__(f"{key} {problem}")
        self.key = key


class Checks:
    def __init__(self, prefix: str, section: object):
        self.prefix, self.section = prefix, section

    def that(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise BadSetting(self.prefix + name, f"must be {rule}; got {getattr(self.section, name)!r}")

    def within(self, low: float, high: float, *names: str) -> None:
        for name in names:
            value = getattr(self.section, name)
            rule = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            self.that(value is None or (low <= value <= high and value != math.inf), name, rule)

    def at_least(self, low: float, *names: str) -> None:
        self.within(low, math.inf, *names)

    def positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self.section, name)
            self.that(value is None or 0 < value < math.inf, name, "a number above 0")

    def one_of(self, name: str, choices: tuple[str, ...]) -> None:
        """A choice in capitals is taken as meant, and put right in the section."""
        meant = str(getattr(self.section, name)).strip().lower()
        close = nearest(meant, choices, cutoff=0.7)
        self.that(meant in choices, name, f"one of {', '.join(choices)}" + (f" (nearest: {close})" if close else ""))
        setattr(self.section, name, meant)
