"""Finds where a run left off, and tells a run that has never saved from one whose checkpoints are out of sight."""

import json
import logging
import os
import re

from w2v_xla import storage
from w2v_xla.backends.peers import Peers
from w2v_xla.checkpoint.contents import Checkpoint
from w2v_xla.checkpoint.format import INDEX
from w2v_xla.checkpoint.series import newest_checkpoint, saved_updates
from w2v_xla.errors import W2vError
from w2v_xla.training.run_folder import LAST_SAVED, LOG, SUMMARY, read_metrics

log = logging.getLogger(__name__)

_LOGGED_SAVE = re.compile(rb"INFO (Finished at|Interrupted, and saved at|Resuming after) update [1-9]")


def find_checkpoint(run_dir: str, peers: Peers) -> Checkpoint | None:
    """Returns the checkpoint to continue from. It returns None only where starting at update 0 destroys nothing."""
    last_saved = _read(run_dir, LAST_SAVED).strip()
    checkpoint = newest_checkpoint(run_dir, peers=peers)
    if checkpoint is None and (evidence := _evidence_of_a_save(run_dir, bool(last_saved))):
        raise W2vError(
            f"{run_dir} has no checkpoint to continue from, but {evidence}. Nothing was changed. Mount or restore "
            f"{storage.join(run_dir, 'checkpoints')}, or set another run_dir to start afresh."
        )
    if checkpoint and last_saved.isdigit() and int(last_saved) > max(saved_updates(run_dir)):
        log.warning(
            f"{run_dir} had a checkpoint of update {int(last_saved):,}, which is gone or has lost its {INDEX}. "
            f"The updates after {checkpoint.progress.update:,} will be done again."
        )
    return checkpoint


def _evidence_of_a_save(run_dir: str, marked: bool) -> str | None:
    folder = storage.join(run_dir, "checkpoints")
    if not storage.is_url(run_dir):
        if os.path.islink(folder) and not storage.is_folder(folder):
            return f"its checkpoints/ is a link to {os.readlink(folder)}, which is not there"
        # Here a folder gets its number only once it is whole.
        if numbered := [name for name in storage.list_names(folder) if name.isdecimal()]:
            return f"checkpoints/{numbered[-1]} has lost its {INDEX}"
    # The first release left no mark. But a second save begins only when the first has ended.
    saves_begun = sum(bool(line.get("save_seconds")) for line in read_metrics(run_dir))
    if marked or saves_begun > 1 or _LOGGED_SAVE.search(_read(run_dir, LOG)):
        return "its run has saved before"
    return None


def stored_hours(run_dir: str) -> float | None:
    try:
        return float(json.loads(_read(run_dir, SUMMARY))["data"]["hours"])
    except (ValueError, KeyError, TypeError):
        return None


def _read(run_dir: str, name: str) -> bytes:
    path = storage.join(run_dir, name)
    return storage.read_bytes(path) if storage.is_file(path) else b""
