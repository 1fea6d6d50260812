"""Parses a clip's name: `file`, `archive.tar:start:size` or `table.parquet#row=7`, then perhaps `#channel=0`."""

import re
from typing import NamedTuple

_BYTE_RANGE = re.compile(r"(.+\.(?:zip|tar)):(\d+):(\d+)", re.IGNORECASE)
_ROW = re.compile(r"(.+)#row=(\d+)")
_CHANNEL = re.compile(r"(.+)#channel=(\d+)")


class Address(NamedTuple):
    file: str
    byte_range: range | None = None
    row: int | None = None


def address_of(path: str) -> Address:
    path = split_channel(path)[0]
    if match := _BYTE_RANGE.fullmatch(path):
        return Address(match[1], byte_range=range(int(match[2]), int(match[2]) + int(match[3])))
    if match := _ROW.fullmatch(path):
        return Address(match[1], row=int(match[2]))
    return Address(path)


def split_channel(path: str) -> tuple[str, int | None]:
    """Returns the recording, and its channel counted from 0. None is all of them."""
    match = "#" in path and _CHANNEL.fullmatch(path)
    return (match[1], int(match[2])) if match else (path, None)


def on_channel(path: str, channel: int | None) -> str:
    return path if channel is None else f"{path}#channel={channel}"


def in_archive(archive: str, start: int, size: int) -> str:
    return f"{archive}:{start}:{size}"


def in_parquet(file: str, row: int) -> str:
    return f"{file}#row={row}"
