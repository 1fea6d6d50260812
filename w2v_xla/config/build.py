"""From settings by dotted key to a checked Config."""

import os
import typing
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from w2v_xla.config.data import SOURCE_KEYS
from w2v_xla.config.limits import check_limits
from w2v_xla.config.parts import PARTS
from w2v_xla.config.schema import Config, schema_with, with_settings
from w2v_xla.config.setting import BadSetting, declarations, suggest_key
from w2v_xla.errors import W2vError

DEFAULTS = Config().flat()
TEXT_KEYS = {key for key, field in declarations(Config).items() if field.type in (str, str | None)} | set(SOURCE_KEYS)


def refuse_placeholders(settings: Mapping[str, Any], origin: str) -> None:
    """Refuses placeholders in what a user wrote. In a checkpoint or W2V_DATA, such text is a name and stays text."""
    for key, value in settings.items():
        if "${" in str(value) or value == "???":
            raise W2vError(f"{origin}: {key} is {value!r}. Placeholders are not filled in; write the value.")


def build_config(*layers: tuple[str, Mapping[str, Any]], stored: bool = False) -> Config:
    """Applies (origin, settings) pairs in order over the defaults. Errors name the origin and the key.

    Settings that a run `stored` are not held to the limits.
    """
    schema = _schema({key: (origin, value) for origin, settings in layers for key, value in settings.items()})
    tree, fields = OmegaConf.structured(schema), declarations(schema)
    origins: dict[str, str] = {}
    texts: dict[str, Any] = {}  # OmegaConf would interpret these.
    for origin, settings in layers:
        for key, value in settings.items():
            if key not in fields:
                if value is None and key in schema.__dataclass_fields__:  # A section with nothing under it.
                    continue
                raise W2vError(f"{origin}: unknown key {key}. {suggest_key(key, fields)}")
            origins[key], value, kind = origin, _plain(value), fields[key].type
            texts.pop(key, None)
            if key in SOURCE_KEYS:
                texts[key] = _sources(value, key, origin)
            elif kind == list[str] | None:
                texts[key] = _texts(value, key, origin)
            elif kind in (str, str | None) and isinstance(value, str):
                texts[key] = value
            else:
                refuse_placeholders({key: value}, origin)
                try:
                    if _is_lossy_conversion(value, kind):
                        raise ValueError
                    OmegaConf.update(tree, key, _whole_number(key, value), merge=False)
                except (OmegaConfBaseException, ValueError, OverflowError):
                    expected = _expected(kind, schema().flat()[key])
                    raise W2vError(f"{origin}: {key} must be {expected}; got {value!r}.") from None
    config = with_settings(cast(Config, OmegaConf.to_object(tree)), texts)
    config.stated_keys = frozenset(origins)
    try:
        config.check()
        if not stored:
            check_limits(config)
    except BadSetting as error:
        raise W2vError(f"{origins.get(error.key, layers[-1][0])}: {error}.") from None
    return config


def _schema(settings: Mapping[str, tuple[str, Any]]) -> type[Config]:
    """Return the class that has the sections of the chosen parts. `settings` maps each key to (origin, value)."""
    sections = []
    for key, choices in PARTS.items():
        origin, name = settings.get(key, ("", DEFAULTS[key]))
        if (part := choices.get(str(name).strip().lower())) is None:  # Before its section's keys are found unknown.
            raise W2vError(
                f"{origin}: {key} must be one of {', '.join(choices)}; got {name!r}, which is not installed. If it is "
                "your own, register it before the config is read, as docs/development.md describes."
            )
        sections.append(part.settings)
    return schema_with(*sections)


def checked_copy(config: Config, settings: Mapping[str, Any] | None = None, origin: str = "The config") -> Config:
    """Returns a copy with these `settings`, and with every value as a checkpoint will store and read it."""
    copy = build_config((origin, {**config.flat(), **(settings or {})}))
    copy.stated_keys, copy.recipe_notes = config.stated_keys, config.recipe_notes
    return copy


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _sources(value: Any, key: str, origin: str) -> Any:
    if not isinstance(value, list):
        if not isinstance(value, str | None):
            raise W2vError(f"{origin}: {key} must be a path or a list of paths; got {value!r}.")
        return value
    if odd := [item for item in value if not isinstance(item, str)]:  # Such as 007, or Norwegian's no.
        raise W2vError(f"{origin}: {key} must be a list of paths, and one was read as {odd[0]!r}. Put it in quotes.")
    return value


def _texts(value: Any, key: str, origin: str) -> list[str] | None:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise W2vError(f'{origin}: {key} must be a list of quoted letters, such as [" ", "a"]; got {value!r}.')
    return value


def _is_lossy_conversion(value: Any, kind: Any) -> bool:
    """Return whether OmegaConf would accept `value` for the type `kind` although that changes its meaning."""
    if value is None:
        return False
    if kind in (bool, bool | None):  # Any other number would become true.
        return str(value).lower() not in ("true", "false", "yes", "no", "y", "n", "on", "off", "0", "1")
    if isinstance(value, list):  # Containers would pass into a list of numbers.
        return not all(isinstance(item, int | float | str) for item in value)
    return kind in (str, str | None)  # The caller has handled strings.


def _whole_number(key: str, value: Any) -> Any:
    """Lets 4e5 stand for 400000."""
    return int(value) if key not in TEXT_KEYS and isinstance(value, float) and value.is_integer() else value


def _expected(kind: Any, default: Any) -> str:
    if kind in (str, str | None):
        return "text"
    kinds = {bool: "true or false", int: "a whole number", float: "a number", list: "a list of numbers"}
    if default is None:
        kind = typing.get_args(kind)[0]
        return f"{kinds[typing.get_origin(kind) or kind]}, or null"
    return f"{kinds[type(default)]} (the default is {default})"
