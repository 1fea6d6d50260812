"""Linear probes: how well each frozen layer tells the user's classes apart, beside an untrained model."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from w2v_xla.data.held_out.contamination import find_copies
from w2v_xla.data.mixture import Mixture
from w2v_xla.errors import W2vError, printable
from w2v_xla.inference.folds import assign_folds, group_clips, merge_copies
from w2v_xla.inference.labels import ClipLabels
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.windows import UnreadableAudio, joined_features

log = logging.getLogger(__name__)


def probe_layers(
    trained: PretrainedModel, untrained: PretrainedModel, mixture: Mixture, labels: ClipLabels
) -> dict[str, Any]:
    """Cross-validate a probe on each layer of both models, over the clips of `mixture` that have `labels`."""
    group_clips(mixture, labels.by_clip)  # Rejects unusable labels before any inference.
    clips = [clip for clip in labels.by_clip if mixture.lengths[clip]]
    unreadable = sorted(labels.by_clip.keys() - set(clips))
    missing = [printable(f"Left out {mixture.describe(clip)}: it cannot be read.") for clip in unreadable]
    pooled, probed = [], {}
    means = [list(_means_over_time(model, mixture, clips)) for model in (trained, untrained)]
    for clip, *pair in zip(clips, *means, strict=True):
        if errors := [mean for mean in pair if isinstance(mean, str)]:
            missing.append(printable(f"Left out {errors[0]}"))
            log.warning(missing[-1])
        else:
            pooled.append(pair)
            probed[clip] = labels.by_clip[clip]
    grouping, groups = group_clips(mixture, probed)
    if grouping != "speaker":
        log.info(
            f"The folds are by {grouping}, as the label is the speaker or not every speaker is known. To name the "
            "speakers, add a speaker column to the manifest or a third column to the labels file."
        )
    names, targets = np.unique([label.class_name for label in probed.values()], return_inverse=True)
    folds = assign_folds(targets, merge_copies(groups, list(probed), find_copies(mixture, trained.config)))
    if len(np.unique(folds)) < 2:
        raise W2vError(f"The labelled clips of {', '.join(mixture.sources)} all share sound. Label other recordings.")
    features = np.array(pooled)  # [clips, 2, layers, width]
    return {
        "clips": len(targets),
        "unlabelled_clips": len(mixture) - len(labels.by_clip),
        "unmatched_labels": labels.unmatched_row_count,
        "missing": missing,
        "classes": len(names),
        "folds": len(np.unique(folds)),
        "folds_by": grouping,
        "majority_accuracy": np.bincount(targets).max() / len(targets),
        "layers": [
            {
                "layer": layer,
                "accuracy": held_out_accuracy(features[:, 0, layer], targets, folds),
                "random_accuracy": held_out_accuracy(features[:, 1, layer], targets, folds),
            }
            for layer in range(features.shape[2])
        ],
    }


def held_out_accuracy(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> float:
    """Cross-validate a ridge regression from `features` [clips, width] onto one-hot `targets`, over `folds` [clips]."""
    features, width, correct = features.astype(np.float64), features.shape[1], 0
    for fold in np.unique(folds):
        fit, held_out = folds != fold, folds == fold
        x = (features - features[fit].mean(0)) / (features[fit].std(0) + 1e-8)
        y = np.equal.outer(targets[fit], np.arange(targets.max() + 1))
        weights = np.linalg.solve(x[fit].T @ x[fit] + 0.1 * width * np.eye(width), x[fit].T @ (y - y.mean(0)))
        correct += int(((x[held_out] @ weights + y.mean(0)).argmax(1) == targets[held_out]).sum())
    return correct / len(targets)


def _means_over_time(model: PretrainedModel, mixture: Mixture, clips: list[int]) -> Iterator[np.ndarray | str]:
    """Yields each clip's mean features [layers, width], or a sentence that says why it has none."""
    sounds = (model._clip(*mixture.locate(clip)) for clip in clips)
    recordings = model._run(sounds, range(model.config.model.encoder_layers + 1))
    for clip, windows in zip(tqdm(clips, "Probing", unit=" clips", disable=None, leave=False), recordings, strict=True):
        total, frames = 0.0, 0
        try:
            for piece in joined_features(windows, model.config):
                total, frames = total + piece.sum(0, dtype=np.float64), frames + len(piece)
        except UnreadableAudio as error:
            yield str(error)
        else:
            too_short = f"{mixture.describe(clip)}: it is shorter than one frame."
            yield np.asarray(total / frames, np.float32) if frames else too_short
