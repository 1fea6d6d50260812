"""The config of the small runs, under the user's settings."""

from collections.abc import Sequence
from pathlib import Path

from w2v_xla.config import Config
from w2v_xla.config.data import SYNTHETIC
from w2v_xla.config.files import parse_overrides
from w2v_xla.config.loading import load_config
from w2v_xla.errors import W2vError

UPDATES, FIRST_SAVE = 8, 4
_FIXED = {
    "data.train": SYNTHETIC,
    "train.max_updates": UPDATES,
    "train.log_every": 1,
    "train.validate_every": 0,
    "train.on_recompile": "warn",
    "checkpoint.every_updates": FIRST_SAVE,
}
_NOT_FOR_USERS = ("objective", "init_from", "data.valid", "train.batch_seconds", "train.wandb_project", "checkpoint.")


def small_config(overrides: Sequence[str]) -> Config:
    if refused := [key for key in parse_overrides(overrides) if key.startswith((*_FIXED, *_NOT_FOR_USERS))]:
        raise W2vError(f"w2v-check makes small runs of its own, on built-in audio. Leave out {', '.join(refused)}.")
    fixed = [f"{key}={value}" for key, value in _FIXED.items()]
    config = load_config(Path(__file__).with_name("small.yaml"), [*overrides, *fixed, "train.batch_seconds=1000"])
    if config.train.device_batch_seconds is None:
        raise W2vError("w2v-check needs a number for train.device_batch_seconds. Give one, or leave it out.")
    return config
