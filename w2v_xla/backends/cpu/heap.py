"""The C library's allocator, for backends whose tensors live in it."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From malloc.h.


def keep_freed_memory(device: str) -> None:
    """Keeps glibc from handing large blocks back to the system, which each update would then fault in again.

    Call it only in a process that just trains: it cannot be undone, and with ever new shapes the heap would grow.
    """
    if device in ("cpu", "xla") and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)  # A thread's own arena cannot hold a block over 64 MiB.
        mallopt(_M_MXFAST, 0)  # Small freed blocks would keep large ones from merging.
