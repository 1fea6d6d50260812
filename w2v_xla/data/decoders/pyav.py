"""Decodes with FFmpeg, through PyAV. No header is trusted: a file is decoded once to count and index its frames."""

import bisect
import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np

from w2v_xla.data.decoders import joins
from w2v_xla.data.decoders.base import BadAudio, Decoder
from w2v_xla.data.decoders.containers import stated_extent
from w2v_xla.data.decoders.source import Source

# Containers that hold their audio. FFmpeg also knows playlists, which would have it open other files and addresses.
_FORMATS = (
    "mov,matroska,aac,ac3,eac3,amr,ape,asf,avi,flv,mpeg,mpegts,rm,wv,tta,shn,dts,"
    "mp3,ogg,flac,wav,w64,aiff,caf,au,nistsphere"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_SEEK_POINT_SECONDS = 2
_MAX_BAD_PACKETS = 0.01


class SeekPoint(NamedTuple):
    frame: int
    timestamp: int
    packet: int  # Its checksum. In files joined end to end, a timestamp may name more than one place.


class Part(NamedTuple):
    """Describes one of the files that were joined, or else the only one."""

    content: range
    ignores_length: bool  # of a WAV's header, which was not brought up to date


class Index(NamedTuple):
    rate: int
    channels: int
    frames: int
    points: list[SeekPoint]  # one every few seconds
    parts: Sequence[Part]
    starts: list[int]  # the first frame of each part


class PyavDecoder(Decoder):
    def __init__(self, source: Source, parts: Sequence[Part] = ()):
        self.source = self.open_part = source
        self.container: Any = None
        self.packets = self.bad_packets = 0
        index = source.remembered(("index", *parts), source.size, lambda: self._make_index(parts))
        self.rate, self.channels, self.frames, self.points, self.parts, self.starts = index
        super().__init__()

    def _make_index(self, parts: Sequence[Part]) -> Index:
        if not parts:
            extents = [(content, stated_extent(self.source, content.start)) for content in joins.split(self.source)]
            parts = [Part(content, not (extent and extent.is_closed)) for content, extent in extents]
        frames, forms, starts = 0, set(), []
        points: list[SeekPoint] = []
        with self._failing_clearly():
            for part in parts:
                starts.append(frames)
                for frame in self._decoded(self._open(part)):
                    forms.add((frame.sample_rate, len(frame.layout.channels)))
                    if frames >= (len(points) + 1) * _SEEK_POINT_SECONDS * frame.sample_rate and frame.pts is not None:
                        points.append(SeekPoint(frames, frame.pts, zlib.crc32(self.packet)))
                    frames += frame.samples
        has_empty_part = len({*starts, frames}) <= len(starts)
        if has_empty_part or self.bad_packets > 2 + _MAX_BAD_PACKETS * self.packets:
            raise BadAudio(f"it is damaged: {self.bad_packets:,} of its {self.packets:,} packets do not decode")
        if len(forms) > 1:
            raise BadAudio("its rate or its number of channels changes part way; encode it again")
        return Index(*forms.pop(), frames, points, parts, starts)

    def _open(self, part: Part) -> Any:
        self.close()
        self.open_part.raise_fault()
        self.open_part = self.source.part(part.content)
        options = _OPTIONS | {"ignore_length": str(int(part.ignores_length))}
        self.container = container = av.open(self.open_part, "r", options=options)
        if not container.streams.audio:
            raise BadAudio("it has no sound track")
        return container

    def _decoded(self, container: Any) -> Iterator[Any]:
        for packet in container.demux(audio=0):
            self.packet, self.packets = packet, self.packets + 1
            try:
                yield from packet.decode()
            except av.FFmpegError:
                self.bad_packets += 1

    def _decoded_from(self, first: int) -> Iterator[Any]:
        for part in self.parts[first:]:
            yield from self._decoded(self._open(part))

    def _seek_before(self, frame: int) -> int:
        self.pending = np.zeros((0, self.channels), np.float32)
        point = bisect.bisect_right(self.points, frame, key=lambda point: point.frame) - 1
        part = bisect.bisect_right(self.starts, frame) - 1
        with self._failing_clearly():
            if point > 0 and self.points[point - 1].frame >= self.starts[part]:
                container, (position, timestamp, packet) = self._open(self.parts[part]), self.points[point]
                with contextlib.suppress(av.FFmpegError):
                    # From the seek point before, as a decoder takes a moment to settle.
                    container.seek(self.points[point - 1].timestamp, stream=container.streams.audio[0])
                    rest = self._decoded(container)
                    first = next((each for each in rest if (each.pts or 0) >= timestamp), None)
                    if first is not None and (first.pts, zlib.crc32(self.packet)) == (timestamp, packet):
                        self.pending = _as_floats(first)
                        self.stream: Iterator[Any] = itertools.chain(rest, self._decoded_from(part + 1))
                        return position
            self.stream = self._decoded_from(part)
        return self.starts[part]

    def _next(self, count: int) -> np.ndarray:
        parts, held = [self.pending], len(self.pending)
        with self._failing_clearly():
            while held < count and (frame := next(self.stream, None)) is not None:
                parts.append(_as_floats(frame))
                held += frame.samples
        frames, self.pending = np.split(np.concatenate(parts), [count])
        return frames

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self.open_part.raise_fault()
            raise BadAudio(f"it is not audio that FFmpeg reads, or is damaged ({error.strerror})") from None
        self.open_part.raise_fault()

    def close(self) -> None:
        if self.container is not None:
            self.container.close()
            self.container = None


def _as_floats(frame: Any) -> np.ndarray:
    """Returns [samples, channels], with full scale at 1."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    full_scale = 2.0 ** (8 * values.itemsize - 1)
    return (values / full_scale - (values.dtype.kind == "u")).astype(np.float32)
