"""From YAML files, presets and key=value overrides to settings by dotted key."""

import json
import re
from collections.abc import Container, Iterable
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from w2v_xla import storage
from w2v_xla.config.build import TEXT_KEYS
from w2v_xla.config.data import SOURCE_KEYS, as_sources
from w2v_xla.config.presets import presets
from w2v_xla.config.schema import flatten, iterate_leaves
from w2v_xla.errors import W2vError

MAX_CONFIG_BYTES = 256 * 1024
MAX_CONFIG_NODES = 5_000
MAX_CONFIG_DEPTH = 16
COMMAND_LINE = "the command line"
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0\d+|\d+(:\d+)+(\.\d*)?)")  # YAML reads 0100 as 64, and 1:30 as 90.


def find_config(name: str) -> str:
    """Finds a file, or else a preset: `tiny`, `tiny.yaml` and `configs/tiny.yaml` work outside a checkout too."""
    if storage.is_file(name):
        return name
    preset = presets().get(name.removeprefix("configs/").removesuffix(".yaml"))
    if preset is None:
        raise W2vError(f"There is no config file {name}. Give a YAML file or a preset: {', '.join(presets())}.")
    return str(preset)


def read_settings(path: str, text_keys: Container[str] = TEXT_KEYS) -> dict[str, Any]:
    """Returns the settings of a YAML file, by dotted key."""
    with storage.open_text(path) as file:
        text = file.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise W2vError(f"{path} is over {MAX_CONFIG_BYTES // 1024} KiB, the limit for a config. Is it the right file?")
    return _parse_settings(text, path, text_keys)


def parse_overrides(overrides: Iterable[str], text_keys: Container[str] = TEXT_KEYS) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise W2vError(f"{override!r} is not a setting. Write key=value, such as train.max_updates=1000.")
        key = key.lstrip("+")  # Hydra's mark for a key that the file lacks.
        if key in text_keys and value != "null" and not re.fullmatch(r"(['\"]).*\1", value, re.S):
            # A path stays as typed, even one that looks like YAML.
            settings[key] = split_list(value, key) if key in SOURCE_KEYS else value
        else:
            settings.update(_parse_settings(f"{json.dumps(key)}: {value}", override, text_keys))
    return settings


def parse_data_arguments(data: str | list[str]) -> list[str]:
    """Return the distinct sources that the values of --data name. Each value is a path, or a list as in [a,b]."""
    return list(dict.fromkeys(path for text in as_sources(data) for path in as_sources(split_list(text, "--data"))))


def split_list(text: str, origin: str) -> str | list[str]:
    """`[a,b]` is a list of paths, unless a file or a folder has that very name."""
    if not text.startswith("[") or storage.is_file(text) or storage.is_folder(text):
        return text
    if not text.endswith("]"):
        if "]" in text:
            return text
        raise W2vError(f"{origin}={text}: the list is not closed. Write it without spaces, or in quotes.")
    try:
        paths = yaml.load(text, Loader=yaml.BaseLoader)  # It reads every value as text.
    except (yaml.YAMLError, RecursionError):
        paths = None
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise W2vError(f"{origin}={text} is not a list of paths. Quote those with odd characters: '[\"a,1\",b]'.")
    return paths


def _parse_settings(text: str, origin: str, text_keys: Container[str]) -> dict[str, Any]:
    """Return the YAML mapping `text` by dotted key. A scalar of `text_keys`, such as 007 or no, stays a string."""
    settings: dict[str, Any] = {}
    leaves = list(iterate_leaves(_parse_mapping(text, origin)))
    literals = flatten(yaml.load(text, Loader=yaml.BaseLoader) or {})
    for key, value in leaves:
        literal = literals.get(key, value)
        if key in settings:
            raise W2vError(f"{origin} sets {key} twice, with a dotted key and within its section. Remove one.")
        if key in text_keys:
            value = literal if isinstance(value, int | float) else value
        elif any(
            isinstance(item, int | float) and _OCTAL_OR_BASE_60.fullmatch(str(item_literal))
            for item, item_literal in (zip(value, literal) if isinstance(value, list) else [(value, literal)])
        ):
            raise W2vError(
                f"{origin}: YAML reads {key}: {literal} as {value}. Write it without leading zeros or colons."
            )
        settings[key] = value
    return settings


def _parse_mapping(text: str, origin: str) -> dict[Any, Any]:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise W2vError(f"{origin} is not a config: it should hold lines of the form `key: value`.")
        _check_expanded_size(root, origin)
        return cast(dict[Any, Any], OmegaConf.to_container(OmegaConf.create(text), resolve=False))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        content = [*text.split("\n"), ""][line]
        problem = "YAML allows no tabs here; use spaces" if "\t" in content else error.problem
        if "\xa0" in text:
            number = text.partition("\xa0")[0].count("\n") + 1
            problem = f"{problem}; line {number} has a no-break space, which YAML does not take for a space"
        raise W2vError(f"{origin}, line {line + 1} ({content.strip()[:80]!r}): {problem}.") from None
    except RecursionError:
        raise W2vError(f"{origin} is nested more than {MAX_CONFIG_DEPTH} deep, the limit for a config.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise W2vError(f"{origin} is not a valid config: {str(error).splitlines()[0]}.") from None


def _check_expanded_size(root: yaml.Node, origin: str) -> None:
    """A few lines of YAML aliases can stand for billions of values, so count before expanding."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen > MAX_CONFIG_NODES or depth > MAX_CONFIG_DEPTH:
            raise W2vError(
                f"{origin} expands to more than {MAX_CONFIG_NODES:,} values or {MAX_CONFIG_DEPTH} levels, "
                "the limit for a config. Check its YAML aliases."
            )
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
