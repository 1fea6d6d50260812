"""Counts a validation clip's errors from its likeliest outputs, which may come in windows."""

from collections.abc import Iterator, Sequence

import jiwer
import numpy as np

from w2v_xla.config import Config
from w2v_xla.data.table import Clip
from w2v_xla.objectives.base import ClipScore, Prediction
from w2v_xla.objectives.ctc.seams import in_shared_silence, join_windows
from w2v_xla.objectives.ctc.text import Alphabet, frames_needed

# A longer clip is scored in windows, unless data.max_samples is higher: attention's memory grows with its square.
LONGEST_WHOLE_SECONDS = 60
WINDOW_SECONDS, CONTEXT_SECONDS = 30, 5


def score_clip(
    clip: Clip, windows: Sequence[Prediction], outputs: np.ndarray, alphabet: Alphabet, config: Config
) -> ClipScore:
    """Scores the clip's outputs [frames]. One that is too short for the model has none, and misses all its words."""
    reference = alphabet.normalised(clip.text, clip.language)
    written = alphabet.text(outputs)
    heard = alphabet.normalised(written, clip.language)
    words = jiwer.process_words(reference, heard)
    letters = jiwer.process_characters(reference, heard) if alphabet.is_of_letters else words
    labels = alphabet.labels(clip.text, clip.language)
    has_loss = len(windows) == 1 and frames_needed(labels) <= config.head_frames(windows[0].samples)
    sums = {
        "words": len(words.references[0]),
        "word_errors": words.substitutions + words.deletions + words.insertions,
        "characters": len(letters.references[0]),
        "character_errors": letters.substitutions + letters.deletions + letters.insertions,
        "clips_with_loss": int(has_loss),
        "clips_without_loss": int(not has_loss),
        "letters_with_loss": len(labels) * has_loss,
    }
    return ClipScore(sums, {"reference": reference, "transcript": heard})


def in_frames(windows: Sequence[Prediction], config: Config) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each window's first frame, and its prediction [frames, ...] without the padding."""
    return ((each.start // config.head_hop, each.outputs[0][: config.head_frames(each.samples)]) for each in windows)


def joined_outputs(windows: Sequence[Prediction], config: Config) -> np.ndarray:
    """Returns the likeliest output of each of the clip's frames."""
    outputs = in_frames(windows, config)
    return np.concatenate([np.zeros(0, int), *join_windows(outputs, in_shared_silence)])
