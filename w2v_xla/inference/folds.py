"""Assigns a probe's clips to cross-validation folds, so that no speaker or recording is in two folds."""

import posixpath
import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from w2v_xla.data.manifests.sidecars import name_key
from w2v_xla.data.mixture import Mixture
from w2v_xla.errors import W2vError
from w2v_xla.inference.labels import Label, get_recording_path

FOLD_COUNT = 5
# The paths of LibriSpeech, MLS and Speech Commands contain the speaker.
_SPEAKER_IN_PATH = re.compile(r"/(?:(\d+)-\d+-\d+|(\d+)/\d+/\2_\d+_\d+|([0-9a-f]+)_nohash_\d+)\.\w+$")


def group_clips(mixture: Mixture, labels: dict[int, Label]) -> tuple[str, np.ndarray]:
    """Return the name of the strictest grouping that the classes allow, and the group [clips] of each labelled clip."""
    classes = [label.class_name for label in labels.values()]
    recordings = [get_recording_path(mixture, clip) for clip in labels]
    speakers = [
        _get_speaker(label.speaker or str(mixture.row(clip).columns.get("speaker", "")), recording)
        for (clip, label), recording in zip(labels.items(), recordings)
    ]
    groupings: list[tuple[str, Sequence[Sequence[Hashable]]]]
    if not all(speakers):  # Many corpora have a directory for each speaker.
        directories = [posixpath.basename(posixpath.dirname(path)) for path in recordings]
        known = [speaker or clip for clip, speaker in enumerate(speakers)]
        groupings = [("directory", [known, directories]), ("recording", [known, recordings])]
    elif len(set(zip(speakers, classes))) == len(set(speakers)) == len(set(classes)):  # The label is the speaker.
        groupings = [("recording", [recordings]), ("clip", [range(len(classes))])]
    else:
        groupings = [("speaker", [speakers, recordings]), ("speaker", [speakers])]
    for name, key_columns in groupings:
        groups = merge_groups(*key_columns)
        group_counts = Counter(class_name for class_name, _ in set(zip(classes, groups.tolist())))
        # A guess at the speakers must not leave any class without training clips.
        if sum(count > 1 for count in group_counts.values()) >= max(2, len(group_counts) * (name == "directory")):
            return name, groups
    raise W2vError(
        f"A probe needs at least two classes with two or more {name}s each. The labels match {len(classes):,} clips of "
        f"the scored split of {', '.join(mixture.sources)}, in {len(set(classes)):,} classes. Label more clips, or "
        "choose others with --split or --data."
    )


def merge_copies(groups: np.ndarray, clips: Sequence[int], copies: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return `groups` [clips] with one group for the two `clips` of each pair in `copies`."""
    positions = {clip: position for position, clip in enumerate(clips)}
    groups = groups.copy()
    for first, second in copies:
        if first in positions and second in positions:
            groups[groups == groups[positions[first]]] = groups[positions[second]]
    return groups


def merge_groups(*key_columns: Sequence[Hashable]) -> np.ndarray:
    """Return a group number [clips], which is equal for clips that are connected by equal keys in any column."""
    parents = list(range(len(key_columns[0])))

    def find_root(clip: int) -> int:
        while parents[clip] != clip:
            parents[clip] = parents[parents[clip]]
            clip = parents[clip]
        return clip

    for keys in key_columns:
        first_clips: dict[Hashable, int] = {}
        for clip, key in enumerate(keys):
            parents[find_root(clip)] = find_root(first_clips.setdefault(key, clip))
    return np.array([find_root(clip) for clip in range(len(parents))], int)


def assign_folds(targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a fold [clips] that is the same within each of `groups` [clips], stratified by `targets` [clips]."""
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    shuffled = [members[index] for index in np.random.default_rng(0).permutation(len(members))]
    class_sizes, folds = np.bincount(targets), np.zeros(len(targets), int)
    class_counts = np.zeros((FOLD_COUNT, len(class_sizes)))
    for clips in sorted(shuffled, key=len, reverse=True):  # Each group goes to the fold that has least of its classes.
        added = np.bincount(targets[clips], minlength=len(class_sizes))
        folds[clips] = fold = np.lexsort((class_counts.sum(1), class_counts @ (added / class_sizes**2)))[0]
        class_counts[fold] += added
    return folds


def _get_speaker(stated_speaker: str, recording: str) -> str:
    match = _SPEAKER_IN_PATH.search(recording)
    return name_key(stated_speaker or ("".join(match.groups("")) if match else ""))
