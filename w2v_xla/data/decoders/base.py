"""Defines what a decoder gives, and what can be wrong with a file."""

import abc

import numpy as np

BLOCK_FRAMES = 1 << 18
# Tools disagree by some tens of milliseconds on the length of a compressed stream.
LENGTH_TOLERANCE_SECONDS = 0.1


class BadAudio(Exception):
    """A file cannot be used. The message is the cause, without the file's name."""


class MissingAudio(BadAudio):
    """A file is not there, or may not be opened. That can be the storage's doing: see data/outages.py."""

    def __init__(self, cause: str, refused: bool = False):
        super().__init__(cause)
        self.refused = refused


class PartialHeader(BadAudio):
    """A file's header covers only its start, and the rest cannot be read."""


class Decoder(abc.ABC):
    """Decodes a file. A read that follows or overlaps the last needs no seek, so a pass decodes the file once."""

    rate: int
    channels: int
    frames: int

    def __init__(self) -> None:
        self._position: int | None = None
        self._recent = np.zeros((0, self.channels), np.float32)  # the frames just before it

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns float32 [frames, channels]: `count` frames from `start`, or fewer where the stream ends."""
        count, kept = min(count, self.frames - start), self._recent[:0]
        if count <= 0:
            return kept
        if self._position is not None and 0 <= self._position - start <= len(self._recent):
            kept = self._recent[len(self._recent) - (self._position - start) :]
        else:
            position = self._seek_before(start)
            while position < start:
                if not (skipped := len(self._next(min(start - position, BLOCK_FRAMES)))):
                    self._position = None
                    return kept
                position += skipped
        if len(kept) < count:
            fresh = self._next(count - len(kept))
            kept = np.concatenate([kept, fresh]) if len(kept) else fresh
        self._recent, self._position = kept, start + len(kept)
        return kept[:count]

    @abc.abstractmethod
    def _seek_before(self, frame: int) -> int:
        """Moves to `frame` or to an earlier one, which it returns."""

    @abc.abstractmethod
    def _next(self, count: int) -> np.ndarray:
        """Returns the next frames [count, channels], or fewer at the end."""

    @abc.abstractmethod
    def close(self) -> None: ...
