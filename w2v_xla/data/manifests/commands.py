"""Finds the file that a shell command in a manifest would decode. No command is ever run."""

import posixpath
import re
import shlex
from collections.abc import Iterator

from w2v_xla.data.manifests.base import NoClip

_FLAC_SWITCH = re.compile(r"-[cdsfF]+|--(stdout|decode|silent|totally-silent|force|decode-through-errors)")
_SOX_SWITCH = re.compile(r"-[qRDG]|-V\d?|--(no-dither|guard|ignore-length)")
_SOX_FORMAT = re.compile(r"(-[trbce]|--(?:type|rate|bits|channels|encoding)(?![^=]))=?(.*)")
# Those that change no more than the rate or the channels.
_SOX_EFFECTS = re.compile(r"(?:(?:rate(?: -\w+)* [\d.]+k?|channels 1|dither|remix (?:-|([1-9]\d?))) )*")


class _NotPlain(Exception):
    pass


def plain_call(command: str) -> tuple[str, int | None]:
    """Returns the file and the channel, from 0, of a call of flac, sph2pipe or sox that only converts it."""
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        program, *arguments = words
        read = {"flac": _flac, "sph2pipe": _sph2pipe, "sox": _sox}[posixpath.basename(program)]
        (file,), channel = read(iter(arguments))
        if re.search(r"[`|;&<>]|\$\(", program) or re.search(r"^-|^[|;&<>()]+$|[$`*?]|^\|", file):
            raise _NotPlain
    except (_NotPlain, ValueError, KeyError):
        raise NoClip(
            f"it is the command `{command.strip()[:200]}`, and no command is run. Only a plain call of flac, sph2pipe "
            "or sox on one file is read as that file; save the output of any other, and list that"
        ) from None
    return file, channel


def _flac(arguments: Iterator[str]) -> tuple[list[str], int | None]:
    return [word for word in arguments if not _FLAC_SWITCH.fullmatch(word)], None


def _sph2pipe(arguments: Iterator[str]) -> tuple[list[str], int | None]:
    files, channel = [], None
    for word in arguments:
        if word.startswith("-c"):
            channel = ("1", "2").index(word[2:] or next(arguments, ""))
        elif word == "-f":
            next(arguments, "")
        elif word not in ("-p", "-u", "-a"):
            files.append(word)
    return files, channel


def _sox(arguments: Iterator[str]) -> tuple[list[str], int | None]:
    files: list[str] = []
    for word in arguments:
        if word in ("-", "-p"):  # The output, which the effects follow.
            if effects := _SOX_EFFECTS.fullmatch("".join(f"{word} " for word in arguments)):
                return files, int(effects[1]) - 1 if effects[1] else None
        elif option := _SOX_FORMAT.fullmatch(word):
            value = option[2] or next(arguments, "")
            if not files and (option[1] not in ("-t", "--type") or value == "raw"):
                raise _NotPlain  # Before the input, it overrides what the file says of itself.
        elif not _SOX_SWITCH.fullmatch(word):
            files.append(word)
    raise _NotPlain
