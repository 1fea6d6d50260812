"""Keeps a second run out of a run folder: by the kernel's lock, or where there is none, by a lease that is renewed.

A run writes its lease and then lists the others, so of two that start together at least one sees the other. A lease
that nobody renews is removed. If its run was only stalled, that run finds its lease gone and writes nothing more.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from w2v_xla import storage
from w2v_xla.errors import RunFailed, W2vError

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = 5.0

# Raises RunFailed if the folder is no longer ours. With True it asks the storage; with False it costs nothing.
OwnershipCheck = Callable[[bool], None]


@contextlib.contextmanager
def exclusive(run_dir: str, timeout_seconds: float) -> Iterator[OwnershipCheck]:
    with contextlib.ExitStack() as held:
        if not storage.is_url(run_dir) and held.enter_context(_locked(run_dir)):
            yield lambda ask: None
        else:
            lease = Lease(run_dir, timeout_seconds)
            held.callback(lease.release)
            lease.acquire()
            yield lease.check


@contextlib.contextmanager
def _locked(run_dir: str) -> Iterator[bool]:
    """Yields False where the file system has no locks. The kernel drops one when its process dies; forks have none."""
    os.makedirs(run_dir, exist_ok=True)
    with open(os.path.join(run_dir, ".lock"), "ab+", buffering=0) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise _taken(run_dir, file.read().decode(errors="replace")) from None
            locked = False
        file.truncate(0)
        file.write(_this_process().encode())
        yield locked


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _taken(run_dir: str, owner: str) -> W2vError:
    return W2vError(f"Another run ({owner}) is writing to {run_dir}. Stop it, or set another run_dir.")


class Lease:
    def __init__(self, run_dir: str, timeout_seconds: float):
        self.run_dir, self.folder, self.name = run_dir, storage.join(run_dir, ".lock.d"), uuid.uuid4().hex
        self.timeout, self.period = timeout_seconds, min(_RENEWAL_SECONDS, timeout_seconds / 4)
        self.holds = self.lost = self.written = False
        self.released = threading.Event()
        self.renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        first_seen: dict[str, tuple[dict[str, Any], float]] = {}
        self._write()
        while others := self._others():
            for name, lease in others.items():
                if name not in first_seen:
                    first_seen[name] = lease, time.monotonic() + self._time_to_watch(lease)
                first, deadline = first_seen[name]
                if lease != first:
                    if lease.get("holds") or name < self.name:
                        raise _taken(self.run_dir, str(lease.get("owner")))
                    del first_seen[name]  # It started with us, and is about to give way.
                elif time.monotonic() >= deadline:
                    storage.remove(storage.join(self.folder, name))
            if not self._others():
                break
            time.sleep(self.period / 4)
            self._write()
        self.holds = True
        self._write()
        self.renewer.start()

    def check(self, ask: bool) -> None:
        if ask and not self.lost:
            is_there = storage.is_file(storage.join(self.folder, self.name))
            self.lost = not is_there or any(lease.get("holds") for lease in self._others().values())
        if self.lost:
            raise RunFailed(
                f"Another run has taken over {self.run_dir}, as this one was silent for {self.timeout:g} s "
                "(train.peer_timeout_seconds). This one has stopped, and has left the folder to it."
            )

    def release(self) -> None:
        self.released.set()
        if self.renewer.is_alive():
            self.renewer.join()
        if self.written:
            with contextlib.suppress(OSError):  # Then it runs out.
                storage.remove(storage.join(self.folder, self.name))

    def _keep_renewing(self) -> None:
        while not self.lost and not self.released.wait(self.period):
            with contextlib.suppress(OSError, RunFailed):
                self.check(True)
                self._write()

    def _write(self) -> None:
        lease = {"owner": _this_process(), "pid": os.getpid(), "machine": _this_machine(), "holds": self.holds}
        lease |= {"time": time.time(), "timeout": self.timeout}
        storage.write_bytes(storage.join(self.folder, self.name), json.dumps(lease).encode())
        self.written = True

    def _others(self) -> dict[str, dict[str, Any]]:
        leases: dict[str, dict[str, Any]] = {}
        for name in storage.list_names(self.folder):
            if name != self.name and len(name) == len(self.name):
                try:
                    leases[name] = dict(json.loads(storage.read_bytes(storage.join(self.folder, name))))
                except FileNotFoundError:
                    continue
                except (ValueError, TypeError):
                    leases[name] = {}
        return leases

    def _time_to_watch(self, lease: dict[str, Any]) -> float:
        """Clocks may differ, so even a lease that looks old gets the time of a few renewals."""
        if lease.get("machine") and lease["machine"] == _this_machine() and not _is_running(lease["pid"]):
            return 0
        timeout = lease.get("timeout", self.timeout)
        left = min(timeout, lease.get("time", 0) + timeout - time.time())
        seconds = max(left, 3 * min(_RENEWAL_SECONDS, timeout / 4))
        log.info(f"{lease.get('owner', 'A run')} has leased {self.run_dir}. Watching it for up to {seconds:.0f} s.")
        return seconds


def _this_machine() -> str | None:
    """Returns a name that is the same for two processes only if each can see the other's process ID."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
