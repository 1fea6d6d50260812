"""Which checkpoint validation has found best."""

import logging

from w2v_xla.checkpoint.contents import Progress
from w2v_xla.config import Config, differences
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)


def note_score(progress: Progress, score: float | None, validation: Validation) -> None:
    """Records the validation score of the weights at `progress.update`."""
    if score is None:
        return
    progress.validation = validation.fingerprint()
    if progress.update == 0:  # No checkpoint holds these weights.
        progress.start_loss = score
    elif progress.best_loss is None or score < progress.best_loss:
        progress.best_update, progress.best_loss = progress.update, score


def compare_with_start(progress: Progress, config: Config) -> None:
    """Logs, at the end of a run, whether it has improved on the model that it started from."""
    if progress.start_loss is None or progress.best_loss is None:
        return
    best = f"{progress.best_loss:.3f}, at update {progress.best_update:,}"
    if progress.best_loss < progress.start_loss:
        log.info(f"Validation began at {progress.start_loss:.3f}. The best is {best}.")
    else:
        log.warning(
            f"No validation has improved on {config.init_from}, which scored {progress.start_loss:.3f}. The best is "
            f"{best}. Keep that model, or try again in a new run_dir with a lower optimizer.lr or more audio."
        )


def forget_incomparable_best(progress: Progress, before: Config, validation: Validation) -> None:
    """Forgets the best score if validation has changed since the resumed checkpoint, whose config is `before`."""
    if progress.validation != validation.fingerprint():
        progress.start_loss = None
    if progress.best_update is None or _is_same_validation(progress, before, validation):
        return
    log.info(
        "The validation clips or their settings have changed, so the search for the best model starts again. "
        f"The best so far was update {progress.best_update:,}, and its checkpoint stays."
    )
    progress.kept = sorted({*progress.kept, progress.best_update})
    progress.best_update = progress.best_loss = None


def _is_same_validation(progress: Progress, before: Config, validation: Validation) -> bool:
    if progress.validation is not None:
        return progress.validation == validation.fingerprint()
    # The first release kept no record of it, and scored a single crop of a clip that was longer than its bucket.
    config = validation.config
    place = ("data.valid",) if config.data.valid else ("data.valid", "data.train")
    changed = differences(before, config).keys() & {*place, *config.scoring_settings()}
    return not changed and config.data.fit == "pad" and len(validation.pieces.clips) == validation.clips
