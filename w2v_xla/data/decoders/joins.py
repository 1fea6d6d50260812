"""Finds the files within one that was made by joining several end to end."""

import re

from w2v_xla.data.decoders.containers import SIGNATURE, stated_extent
from w2v_xla.data.decoders.source import Source

_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_SIGNATURE_OR_SYNC = re.compile(SIGNATURE.pattern + b"|" + _MP3_SYNC.pattern, re.DOTALL)
_MPEG_1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
# More than a decoder leaves unread as padding, and than chance lines up.
_MP3_FRAMES_IN_A_ROW = 5

_BLOCK_BYTES = 1 << 20
# This is more than a decoder reads ahead, and than a usual FLAC frame or Ogg page.
_NEAR_BYTES = 1 << 14
# The shares of a file at which its numbering is looked at. They are uneven, so that equal parts cannot hide.
_PROBES = (0.01, 0.05, 0.17, 0.36, 0.53, 0.78, 0.94, 0.99)


def split(source: Source) -> list[range]:
    """Returns the bytes of each file within. MP3s that follow each other count as one, as they decode as one."""
    starts = [0]
    while (following := _next_file(source, starts[-1])) is not None:
        starts.append(following)
    return [range(start, end) for start, end in zip(starts, [*starts[1:], source.size])]


def is_joined(source: Source) -> bool:
    return _next_file(source, 0) is not None


def may_be_joined(source: Source, decoded_to: int) -> bool:
    """Says, without reading all of a FLAC, Ogg or MP3 file, whether another may follow its last sample."""
    head, body = _stream_at(source, 0)
    near = range(max(body, decoded_to - _NEAR_BYTES), decoded_to + _NEAR_BYTES)
    if _search(source, near, _pattern_after(head)) is not None:
        return True
    # A seek to the last sample can land in a later file of the same length. Then the numbering starts again somewhere.
    numbers = []
    if head.startswith((b"fLaC", b"OggS")):
        mark = b"OggS" if head.startswith(b"OggS") else source.peek(body, 3)
        for share in _PROBES:
            _, found, rest = source.peek(body + int(share * (source.size - body)), 2 * _NEAR_BYTES).partition(mark)
            if found and len(rest) >= 18:
                # A page's number is little-endian. A frame's is coded as in UTF-8, which sorts as its bytes do.
                numbers.append(rest[14:18][::-1] if mark == b"OggS" else rest[1:8])
    return numbers != sorted(numbers)


def counted_mp3_goes_on(source: Source, decoded_to: int) -> bool:
    """Says whether more frames follow all those that an MP3's header has counted."""
    is_counted = re.search(rb"Xing|Info", _stream_at(source, 0)[0])
    return bool(is_counted) and _search(source, range(decoded_to, decoded_to + _NEAR_BYTES), _MP3_SYNC) is not None


def _next_file(source: Source, start: int) -> int | None:
    if extent := stated_extent(source, start):
        body, pattern = extent.end, _SIGNATURE_OR_SYNC
    else:
        head, body = _stream_at(source, start)
        if not (head.startswith((b"fLaC", b"OggS")) or _MP3_SYNC.match(head)):
            return None
        pattern = _pattern_after(head)
    rest = range(max(body, start + 1), source.size)  # A damaged header may state no size at all.
    return source.remembered(start, len(rest), lambda: _search(source, rest, pattern))


def _pattern_after(head: bytes) -> re.Pattern[bytes]:
    return SIGNATURE if _MP3_SYNC.match(head) else _SIGNATURE_OR_SYNC


def _stream_at(source: Source, position: int) -> tuple[bytes, int]:
    """Returns a stream's first bytes, after any ID3 tags, and the place where its own headers end."""
    while len(head := source.peek(position, 64)) >= 10 and head.startswith(b"ID3"):
        position += 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1]))
    if head.startswith(b"fLaC"):
        position += 4
        while any(block := source.peek(position, 4)):
            position += 4 + int.from_bytes(block[1:], "big")
            if block[0] & 0x80:  # This block of metadata is the last.
                break
    elif head.startswith(b"OggS"):  # Each track has a first page, and these stand together.
        while len(page := source.peek(position, 27 + 255)) > 27 and page.startswith(b"OggS\0\2"):
            position += 27 + page[26] + sum(page[27 : 27 + page[26]])
    else:
        position += 1
    return head, position


def _search(source: Source, within: range, pattern: re.Pattern[bytes]) -> int | None:
    for start in range(within.start, min(within.stop, source.size), _BLOCK_BYTES):
        block = source.peek(start, min(_BLOCK_BYTES, within.stop - start) + 32)  # A mark may straddle two blocks.
        for match in pattern.finditer(block):
            if not _MP3_SYNC.match(match[0]) or _has_mp3_frames(source, start + match.start()):
                return start + match.start()
    source.raise_fault()
    return None


def _has_mp3_frames(source: Source, position: int) -> bool:
    """Says whether several frames stand in a row there, each where the size of the last one leads."""
    for _ in range(_MP3_FRAMES_IN_A_ROW):
        if len(header := source.peek(position, 3)) < 3 or not _MP3_SYNC.match(header):
            return False
        divisor = {3: 1, 2: 2, 0: 4}[header[1] >> 3 & 3]  # MPEG 1, 2 and 2.5
        kbps = (_MPEG_1_KBPS if divisor == 1 else _MPEG_2_KBPS)[header[2] >> 4]
        rate = (44_100, 48_000, 32_000, 0)[header[2] >> 2 & 3] // divisor
        if not kbps or not rate:
            return False
        position += (144_000 if divisor == 1 else 72_000) * kbps // rate + (header[2] >> 1 & 1)
    return True
