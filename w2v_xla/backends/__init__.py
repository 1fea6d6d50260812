"""A Backend is a device, with its kernels, its Compiler and its Peers: cpu/, cuda/, xla/ and torch_tpu/.

tests/test_kernels.py holds each device's form of a kernel to the plain one in model/kernels.py.
"""

from w2v_xla.backends.base import Backend
from w2v_xla.backends.select import open_backend, resolve_device

__all__ = ["Backend", "open_backend", "resolve_device"]
