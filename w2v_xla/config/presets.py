"""Finds the presets. --help names them, so this imports nothing slow."""

from pathlib import Path


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
