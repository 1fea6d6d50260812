"""The checkpoints of a run folder: finding the newest, and removing those that are not kept."""

import logging

from w2v_xla import storage
from w2v_xla.backends.peers import Peers
from w2v_xla.checkpoint.contents import Checkpoint, Progress
from w2v_xla.checkpoint.format import INDEX, PARTS, DamagedCheckpoint, read_checkpoint
from w2v_xla.config.training import CheckpointConfig
from w2v_xla.errors import W2vError

log = logging.getLogger(__name__)


def checkpoint_path(run_dir: str, update: int) -> str:
    return storage.join(run_dir, f"checkpoints/{update:09}")


def saved_updates(run_dir: str) -> list[int]:
    """Returns the updates that have a checkpoint, ascending. A folder without its index is an unfinished save."""
    names = storage.list_names(storage.join(run_dir, "checkpoints"))
    updates = [int(name) for name in names if name.isdecimal()]
    return sorted(u for u in updates if storage.is_file(storage.join(checkpoint_path(run_dir, u), INDEX)))


def newest_checkpoint(run_dir: str, parts: tuple[str, ...] = PARTS, peers: Peers | None = None) -> Checkpoint | None:
    """Returns the newest whole checkpoint, or None if the run has never saved. `peers` share the checking of files."""
    peers, updates = peers or Peers(), saved_updates(run_dir)
    if any(seen != updates for seen in peers.gather(updates)):
        raise W2vError(
            f"The processes of this run see different checkpoints in {run_dir}. Put run_dir on storage that all "
            "machines share, such as gs://."
        )
    for update in reversed(updates):
        checkpoint, damage = None, None
        try:
            checkpoint = read_checkpoint(checkpoint_path(run_dir, update), parts, slice(peers.index, None, peers.count))
            if (stated := checkpoint.progress.update) != update:
                damage = f"{checkpoint.path} is damaged: its {INDEX} gives update {stated:,}."
        except DamagedCheckpoint as error:
            damage = str(error)
        if not (damage := next(filter(None, peers.gather(damage)), None)):
            return checkpoint
        log.warning(f"{damage} Trying the one before.")
    if updates:
        raise W2vError(
            f"Every checkpoint in {run_dir} is damaged. Restore one, or use another run_dir to start afresh."
        )
    return None


def prune_checkpoints(run_dir: str, config: CheckpointConfig, progress: Progress) -> None:
    """Removes old checkpoints. Any after `progress` are damaged, and the run writes over them when it gets there."""
    updates = [update for update in saved_updates(run_dir) if update <= progress.update]
    kept = {*progress.kept, progress.best_update if config.keep_best else None}
    for update in updates[: -config.keep_last]:
        if not is_milestone(update, config) and update not in kept:
            path = checkpoint_path(run_dir, update)
            storage.remove(storage.join(path, INDEX))  # First, so that a half-removed folder is no checkpoint.
            storage.remove(path)


def remove_unfinished(run_dir: str) -> None:
    folder = storage.join(run_dir, "checkpoints")
    for name in storage.list_names(folder):
        path = storage.join(folder, name)
        if name.endswith(".partial") and name.removesuffix(".partial").isdecimal():
            storage.remove(path)


def is_milestone(update: int, config: CheckpointConfig) -> bool:
    return update in config.keep_updates or is_multiple(update, config.keep_every_updates)


def is_multiple(update: int, period: int) -> bool:
    """A period of 0 means never."""
    return period > 0 and update % period == 0
