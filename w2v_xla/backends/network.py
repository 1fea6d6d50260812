"""Brings the processes of a run together, also where a machine's own name leads to loopback."""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from w2v_xla.backends.peers import TIMEOUT
from w2v_xla.errors import RunFailed, W2vError, in_one_line

log = logging.getLogger(__name__)

_FIX = "set GLOO_SOCKET_IFNAME on each machine to the interface by which the others reach it (ip addr lists them)"


@contextlib.contextmanager
def join_processes(collectives: str, init_method: str = "env://") -> Iterator[None]:
    """Joins the group, around the making of Peers. `collectives` is its backend; hosts always talk over gloo."""
    if "GLOO_SOCKET_IFNAME" not in os.environ and _spans_machines() and not _reachable(socket.gethostname()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface = _outward_interface()
        log.info(f"The name {socket.gethostname()} gives no address for other machines, so gloo uses {interface}.")
    try:
        dist.init_process_group(collectives, init_method=init_method, timeout=TIMEOUT)
        yield
    except RuntimeError as error:
        raise RunFailed(
            f"The processes of this run cannot connect ({in_one_line(error)}). Check MASTER_ADDR, MASTER_PORT and the "
            f"firewall, and {_FIX}."
        ) from None


def _spans_machines() -> bool:
    """A pod under torch_xla sets none of these variables."""
    size, first = os.environ.get("WORLD_SIZE"), os.environ.get("MASTER_ADDR", "")
    is_all_here = size is not None and size == os.environ.get("LOCAL_WORLD_SIZE")
    return not is_all_here and first not in ("localhost", "::1") and not first.startswith("127.")


def _reachable(host: str) -> str | None:
    """Returns a host's first address, which is the one that gloo would tell the others, unless that is loopback."""
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def _outward_interface() -> str:
    """Returns the interface towards the first machine, or on that machine the default route's or the only one."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    first = _reachable(os.environ.get("MASTER_ADDR") or "localhost") or ""
    target = int.from_bytes(socket.inet_aton(first), sys.byteorder) if "." in first else 0
    leading = [(int(row[7], 16).bit_count(), row[0]) for row in routes if target & int(row[7], 16) == int(row[1], 16)]
    if len(choices := {name for bits, name in leading if bits == max(leading)[0]} or {row[0] for row in routes}) == 1:
        return choices.pop()
    raise W2vError(f"The name {socket.gethostname()} gives no address for other machines. To go on, {_FIX}.")
