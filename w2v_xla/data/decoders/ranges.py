"""Downloads clips from an archive on a bucket: each in one request, and many requests at once.

Nothing is judged here. Whatever goes wrong, the clip is opened as any file is, which finds the cause.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import Future

from w2v_xla import storage
from w2v_xla.data.decoders.address import Address, address_of

# A longer clip is not read whole for the sake of a crop.
MAX_BYTES = 8 << 20

_expected: dict[Address, Future[bytes]] = {}
os.register_at_fork(after_in_child=_expected.clear)  # The thread that would finish them stays behind.


def expect(paths: Iterable[str]) -> None:
    """Starts to download those clips that lie in a bucket's archives, and forgets all that were expected before."""
    earlier = dict(_expected)
    _expected.clear()
    for address in map(address_of, filter(storage.is_url, paths)):
        if address not in _expected and (download := earlier.get(address) or _start(address)):
            _expected[address] = download


def download(path: str) -> bytes | None:
    """Returns all the bytes of a short clip in a bucket's archive, or else None."""
    address = address_of(path)
    if address.byte_range and (started := _expected.get(address) or _start(address)):
        with contextlib.suppress(Exception):
            content = started.result()
            return content if len(content) == len(address.byte_range) else None
    return None


def _start(address: Address) -> Future[bytes] | None:
    file, part, _ = address
    if not (part and len(part) <= MAX_BYTES and storage.is_url(file)):
        return None
    client = storage.filesystem(file)
    if not client.async_impl:
        return None
    # fsspec names a client's coroutines with an underscore, and runs them in a thread of its own.
    return asyncio.run_coroutine_threadsafe(client._cat_file(file, start=part.start, end=part.stop), client.loop)
