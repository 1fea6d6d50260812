"""Takes a command's clips through the model, and shows how far it has come."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from w2v_xla.drafts.inputs import Input
from w2v_xla.inference.alignment.align import WrongText
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.windows import UnreadableAudio, Window, joined_emissions
from w2v_xla.progress import Progress

# From a clip, its consecutive pieces of log-probabilities [frames, symbols] and its seconds.
type Work[Outcome] = Callable[[Input, Iterator[np.ndarray], float], Outcome]


def listen[Outcome](
    model: PretrainedModel, inputs: Sequence[Input], work: Work[Outcome], title: str
) -> Iterator[Outcome | UnreadableAudio | WrongText]:
    """Yields each clip's outcome, or what is wrong with it."""
    an_hour = 3600 * model.config.data.sample_rate
    listed = [each.table.lengths.item(each.clip) for each in inputs]
    known, unknown = sum(max(0, length) for length in listed), sum(length <= 0 for length in listed)
    opened, opened_samples = 0, 0

    def counted(windows: Iterator[Window], is_listed: bool) -> Iterator[Window]:
        """A file that has not been opened is taken to be as long as the mean of those that have."""
        nonlocal opened, opened_samples
        done = 0
        for window in windows:
            if not is_listed and not window.start:
                opened, opened_samples = opened + 1, opened_samples + window.recording_samples
            end, total = window.start + len(window.waveform), known + unknown * opened_samples / max(1, opened)
            progress.advance((end - done) / an_hour, total / an_hour)
            done = end
            yield window

    with contextlib.closing(Progress(title, known / an_hour)) as progress:
        recordings = model._run(model._clip(each.table, each.clip) for each in inputs)
        for each, length, windows in zip(inputs, listed, recordings, strict=True):
            try:
                first = next(windows)
                emissions = joined_emissions(counted(itertools.chain([first], windows), length > 0), model.config)
                yield work(each, emissions, first.recording_samples / model.config.data.sample_rate)
            except (UnreadableAudio, WrongText) as fault:
                yield fault
