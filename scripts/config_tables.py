"""Writes the tables of docs/configuration.md from the schema: python -m scripts.config_tables docs/configuration.md"""

import json
import re
import sys
from pathlib import Path

from w2v_xla.config import limits
from w2v_xla.config.parts import PARTS
from w2v_xla.config.schema import schema_with
from w2v_xla.config.setting import declarations

_TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?:\|.*\n)*")


def with_tables(manual: str) -> str:
    """Fills in the table under each mark, which names a section, `top level` or `limits`."""

    def filled(mark: re.Match[str]) -> str:
        rows = _limit_rows() if mark[2] == "limits" else _key_rows("" if mark[2] == "top level" else mark[2])
        rule = "|---" * len(rows[0]) + "|\n"
        header, *body = (f"| {' | '.join(cells)} |\n" for cells in rows)
        return "".join([mark[1], header, rule, *body])

    return _TABLE.sub(filled, manual)


def _key_rows(section: str) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("Key", "Default", "Meaning")]
    config = schema_with(*(part.settings for choices in PARTS.values() for part in choices.values()))()
    for key, field in declarations(config).items():
        if key.rpartition(".")[0] == section:
            meaning, shown, limit = (field.metadata[part] for part in ("meaning", "shown", "limit"))
            default = shown or "`" + json.dumps(config.flat()[key]).strip('"') + "`"
            rows.append((f"`{field.name}`", default, meaning + (f" At most {limit:,}." if limit else "")))
    return rows


def _limit_rows() -> list[tuple[str, ...]]:
    largest = {
        "Parameters": limits.MAX_PARAMETERS,
        "Each number of `model.conv_feature_layers`": limits.MAX_CONV_SIZE,
        "Micro-batches in an update": limits.MAX_MICRO_BATCHES,
        "Clips in an update": limits.MAX_CLIPS_IN_AN_UPDATE,
        "A whole number with no limit of its own": limits.MAX_COUNT,
    }
    return [("What", "At most"), *((what, f"{limit:,}") for what, limit in largest.items())]


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(with_tables(page.read_text()))
