"""Turns a step of the schedule into a batch: reads each row's crop, and collates."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from w2v_xla.batch import Batch, concatenate
from w2v_xla.config import Config
from w2v_xla.data import audio
from w2v_xla.data.collater import Collater, Row
from w2v_xla.data.decoders import ranges
from w2v_xla.data.decoders.base import BadAudio, MissingAudio
from w2v_xla.data.held_out.crops import CropFilter
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.outages import raise_if_outage
from w2v_xla.data.schedule import NO_CLIP, Step
from w2v_xla.data.table import NO_COLUMNS, ClipTable
from w2v_xla.data.transforms import augment, for_model
from w2v_xla.errors import RunFailed, W2vError

_NOTHING = np.zeros(0, dtype=np.float32)
_Crop = tuple[np.ndarray, int, int]  # its samples, the first one's place in the clip, and the clip's length


class Problem(NamedTuple):
    clip: int  # in the mixture
    message: str
    left_out: bool


class LoadedStep(NamedTuple):
    batch: Batch
    problems: list[Problem]


class StepReader:
    """Reads steps. A file that is not audio gives an empty row, so that shapes hold. Failing storage raises."""

    def __init__(self, mixture: Mixture, config: Config, collater: Collater):
        self.mixture, self.config, self.data, self.collater = mixture, config, config.data, collater
        self.gives_columns = Reading.of(config).columns
        self.crop_filter = CropFilter(mixture)

    def expect(self, clips: Iterable[int]) -> None:
        """Starts to download the clips that will be read next."""
        rows = (self.mixture.locate(clip) for clip in clips if clip != NO_CLIP)
        ranges.expect(corpus.path(row) for corpus, row in rows)

    def read(self, step: Step) -> LoadedStep:
        batches = []
        problems: list[Problem] = []
        for clips, row_seeds, spans in step.micro_batches:
            rows = []
            for clip, seed, span in zip(clips, row_seeds, spans or [None] * len(clips)):
                rows.append(self._row(clip, span or (None, step.samples), np.random.default_rng(seed), problems))
            batches.append(self.collater(rows, step.samples))
        return LoadedStep(concatenate(batches), problems)

    def _row(self, clip: int, span: tuple[int | None, int], rng: np.random.Generator, problems: list[Problem]) -> Row:
        (start, samples), place = span, rng.random()
        if clip == NO_CLIP:
            return Row(_NOTHING, rng)
        corpus, row = self.mixture.locate(clip)

        def read(trust_header: bool) -> _Crop:
            with audio.open_clip(corpus, row, self.data.sample_rate, trust_header) as recording:
                first = int(place * (max(0, recording.samples - samples) + 1)) if start is None else start
                return recording.read(first, samples), first, recording.samples

        try:
            waveform, first, actual = self._with_care(read, corpus, row)
            if warning := self._check_length(corpus, row, actual, samples if start is None else None):
                problems.append(Problem(clip, warning, left_out=False))
        except BadAudio as cause:
            problems.append(Problem(clip, f"Left out {corpus.describe(row)}: {cause}.", left_out=True))
            return Row(_NOTHING, rng)
        except (OSError, W2vError, MemoryError):
            raise
        except Exception as error:
            raise RunFailed(f"Reading {corpus.describe(row)} failed: {error!r}") from error
        if not len(waveform):
            return Row(waveform, rng)
        if self.crop_filter.is_held_out(clip, waveform):
            message = f"{corpus.describe(row)} shares sound with a held-out clip. No crop that has it is trained on."
            problems.append(Problem(clip, message, left_out=False))
            return Row(_NOTHING, rng)
        if self.collater.training:
            waveform = augment(waveform, samples, rng, self.config)
        text = corpus.text(row) if start is None else None  # A piece does not have its clip's words.
        columns = corpus.sourced_columns(row, self.data.sample_rate) if self.gives_columns else NO_COLUMNS
        return Row(for_model(waveform, self.config), rng, text, corpus.language(row), columns, first)

    def _with_care(self, read: Callable[[bool], _Crop], corpus: ClipTable, row: int) -> _Crop:
        try:
            return read(True)
        except audio.EndsEarly:
            return read(False)  # The manifest repeats the header's guess.
        except MissingAudio as missing:
            if self.data.skip_missing or row in corpus.unreadable:
                raise
            raise_if_outage(corpus, row, missing, corpus.seen)
        return read(True)  # The storage is there now, but may not have been a moment ago.

    def _check_length(self, corpus: ClipTable, row: int, actual: int, room: int | None) -> str | None:
        """Returns a warning if the clip's length is stale, and raises BadAudio if that parts it from its text."""
        listed = corpus.lengths.item(row)
        if not audio.count_is_stale(listed, actual, self.data.sample_rate):
            return None
        stale, fix = f"is listed with {listed:,} samples but has {actual:,}", "w2v-manifest --check finds all such rows"
        if actual > (room or listed) and self.config.needs_transcripts:
            raise BadAudio(f"it {stale}, and a crop would not match its text. {fix}")
        warning = f"{corpus.describe(row)} {stale}. It is cropped or padded to its bucket; {fix}."
        return None if row in corpus.resized else warning
