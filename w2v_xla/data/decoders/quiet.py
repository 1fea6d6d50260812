"""Keeps libmpg123 off the console. It prints an "error" at most seeks in a sound MP3, and has no switch in libsndfile.

glibc lets a program assign C's `stderr`. Python writes to the descriptor itself, so its own output is not touched.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_stderr, _nowhere = ctypes.c_void_p(), None
if platform.libc_ver()[0] == "glibc":
    _libc = ctypes.CDLL(None)
    _libc.fopen.restype = ctypes.c_void_p
    _stderr, _nowhere = ctypes.c_void_p.in_dll(_libc, "stderr"), _libc.fopen(os.fsencode(os.devnull), b"we")
_console = _stderr.value
_users: list[None] = []  # It needs no lock, as a race between threads can only let a message through.
os.register_at_fork(after_in_child=_users.clear)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    _users.append(None)
    _stderr.value = _nowhere
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _stderr.value = _console
