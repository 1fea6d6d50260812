"""Decodes with libsndfile, and finds the signs that a header does not give a file's true length."""

import contextlib
import io
import os
from collections.abc import Iterator

import numpy as np
import soundfile

from w2v_xla import storage
from w2v_xla.data.decoders.base import BLOCK_FRAMES, LENGTH_TOLERANCE_SECONDS, BadAudio, Decoder
from w2v_xla.data.decoders.joins import counted_mp3_goes_on
from w2v_xla.data.decoders.quiet import quietly
from w2v_xla.data.decoders.source import Source

_UNRECOGNISED, _SYSTEM_ERROR = 1, 2
_NO_LENGTH = 2**40
# A seek into the last page of an Ogg Vorbis stream lands in the wrong place. No page is longer than this.
_OGG_PAGE_SECONDS = 8
# An MP3 frame borrows bits from those before it, at low rates from further back than the decoder looks.
_MP3_RESERVOIR_SECONDS = 1
# Fewer bytes than this after the last frame are a decoder's rounding, or a short tag.
_SLACK_BYTES = 4_096


class NotForLibsndfile(BadAudio):
    pass


class _Forward(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Stops soundfile from seeking after every read, which restarts a compressed stream's decoder."""
        return False


def open_sndfile(source: Source, kind: type[soundfile.SoundFile] = _Forward) -> soundfile.SoundFile:
    source.seek(0)
    with failing_clearly(source, NotForLibsndfile, "it is not audio that libsndfile reads"):
        if source.descriptor is None:
            return kind(source)
        try:
            return kind(os.dup(source.descriptor))  # Given a descriptor, it reads without calling back into Python.
        except soundfile.LibsndfileError as error:
            if error.code != _UNRECOGNISED or not source.local_name or source.path.lower().endswith(".raw"):
                raise
        # It tells a few kinds by their suffix alone, such as an MP3 that starts in mid-frame.
        return kind(os.fsencode(source.local_name))


@contextlib.contextmanager
def failing_clearly(
    source: Source, verdict: type[BadAudio] = BadAudio, cause: str = "it is truncated or damaged"
) -> Iterator[None]:
    try:
        with quietly():
            yield
    except soundfile.LibsndfileError as error:
        if error.code == _SYSTEM_ERROR:
            raise storage.StorageFault(f"{source.path}: the system could not read it") from None
        source.raise_fault()
        raise verdict(f"{cause} ({error.error_string.rstrip('.')})") from None
    source.raise_fault()


class SndfileDecoder(Decoder):
    def __init__(self, source: Source):
        self.source, self.file = source, open_sndfile(source)
        self.rate, self.channels, self.frames = self.file.samplerate, self.file.channels, self.file.frames
        self.is_stream = self.file.format in ("MP3", "OGG", "FLAC")
        self.has_no_length = self.frames > _NO_LENGTH
        super().__init__()

    def reaches_its_end(self) -> bool:
        """Says whether the audio lasts as long as the header gives."""
        slack = int(LENGTH_TOLERANCE_SECONDS * self.rate) if self.file.format in ("MP3", "OGG") else 1
        try:
            return self.frames == 0 or len(self.read(max(0, self.frames - slack), slack)) > 0
        except BadAudio:
            if self.file.format != "MP3":
                raise
            return False

    def find_its_end(self) -> None:
        """Shortens `frames` to what decodes. It bisects, as a seek is many times faster than decoding."""
        self._reopen()
        reached, beyond = 0, self.frames
        while beyond - reached > BLOCK_FRAMES:
            middle = (reached + beyond) // 2
            try:
                is_there = len(self.read(middle, 1)) > 0
            except BadAudio:
                is_there = False
                self._reopen()
            reached, beyond = (middle, beyond) if is_there else (reached, middle)
        self.frames = reached + len(self.read(reached, beyond - reached))

    def bytes_left_over(self) -> int:
        """Returns the size of what follows the last frame, if it may be audio. Call `reaches_its_end` first."""
        end = self.source.tell()
        left = self.source.size - end
        if isinstance(self.file.name, bytes):
            return 0
        if left < max(_SLACK_BYTES * (self.frames > 0), 1):
            return left if left and self.file.format == "MP3" and counted_mp3_goes_on(self.source, end) else 0
        head, tail = self.source.peek(end, 1 << 17), self.source.peek(self.source.size - 256, 256)
        if self.file.format == "OGG":
            follows = b"OggS" in head
        elif self.file.format == "MP3" and _is_audio(self.source.peek(end, 1 << 22)):
            follows = True
        else:
            # Chunks that libsndfile knew for what they are leave no complaint in its log.
            explained = self.file.format not in ("MP3", "FLAC", "AU") and not any(
                sign in self.file.extra_info for sign in ("***", "should be")
            )
            is_tag = head.startswith(b"ID3") or b"APETAGEX" in tail or not (head + tail).strip(b"\0")
            follows = self.frames == 0 or not (explained or is_tag)
        return left if follows else 0

    def _seek_before(self, frame: int) -> int:
        if not soundfile.SoundFile.seekable(self.file):
            self._reopen()
            return 0
        if self.file.subtype == "VORBIS":
            frame = max(0, min(frame, self.frames - _OGG_PAGE_SECONDS * self.rate))
        elif self.file.format == "MP3":
            frame = max(0, frame - _MP3_RESERVOIR_SECONDS * self.rate)
        # Opus needs the seek to 0 too: without one, a stream cut from a video keeps its encoder's delay.
        if frame or self._position is not None or self.file.subtype == "OPUS" or self.file.tell():
            with failing_clearly(self.source):
                self.file.seek(frame)
        return frame

    def _next(self, count: int) -> np.ndarray:
        with failing_clearly(self.source):
            return self.file.read(count, dtype="float32", always_2d=True)

    def _reopen(self) -> None:
        self.file.close()
        self.file, self._position = open_sndfile(self.source), None

    def close(self) -> None:
        self.file.close()


def _is_audio(content: bytes) -> bool:
    with contextlib.suppress(soundfile.LibsndfileError), quietly(), soundfile.SoundFile(io.BytesIO(content)):
        return True
    return False
