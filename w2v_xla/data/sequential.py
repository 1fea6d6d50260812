"""Reads many clips of a table in order, for the commands that decode a whole corpus."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from w2v_xla.data import audio
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.table import ClipTable


def group_rows(lengths: np.ndarray, samples: int) -> list[range]:
    """Return ranges of consecutive rows whose `lengths` add up to about `samples` each."""
    groups = (lengths.cumsum() - lengths) // samples
    edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(lengths)]
    return [range(first, stop) for first, stop in itertools.pairwise(edges) if stop > first]


def map_clips[Result](
    function: Callable[[audio.Recording, int], Result],
    table: ClipTable,
    rows: Iterable[int],
    sample_rate: int,
    retry: RetryPolicy,
) -> Iterator[tuple[int, Result | BadAudio]]:
    """Yield each row with `function(recording, row)` or its file's error. Consecutive rows share an open recording."""
    with contextlib.ExitStack() as stack:
        opened: dict[str, audio.Recording] = {}

        def apply(row: int) -> Result:
            path = table.path(row)
            try:
                if path not in opened:
                    opened.clear()
                    stack.close()
                    opened[path] = stack.enter_context(audio.open_recording(path, sample_rate))
                return function(opened[path], row)
            except Exception as error:
                error.add_note(f"It occurred while reading {table.describe(row)}.")
                opened.clear()
                stack.close()
                raise

        for row in rows:
            yield row, retry.read(table, row, functools.partial(apply, row))
