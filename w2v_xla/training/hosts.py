"""What a run on several machines settles first: which of them writes, and that all see what it writes."""

import logging
import os
import socket
import time
import uuid

from w2v_xla import storage
from w2v_xla.backends.peers import Peers
from w2v_xla.errors import RunStopped, W2vError, first_few

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5.0  # A mounted bucket or a network file system may show a new file late.


class NotShared(RunStopped):
    exit_status = W2vError.exit_status


def name_the_writer(peers: Peers) -> None:
    """Logs which machine writes the logs, once on each. On a pod the first process need not be on gcloud's worker 0."""
    writer = peers.gather(_this_machine())[0]
    if peers.count > 1 and (peers.index == 0 or os.environ.get("LOCAL_RANK", "0") == "0"):
        log.setLevel(logging.INFO)  # The other processes are otherwise silent but for errors.
        here = "this process" if peers.index == 0 else "another process, so this one prints only errors"
        log.info(f"Logs        written on {writer}, by {here}")


def require_shared(run_dir: str, peers: Peers) -> None:
    """Refuses a run_dir that not all processes see, which would otherwise show at a sharded save or at a resume."""
    if peers.count == 1:
        return
    mark = storage.join(run_dir, f".shared-{peers.gather(uuid.uuid4().hex)[0]}")
    if peers.index == 0:
        storage.write_bytes(mark, b"")
    try:
        peers.any(False)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not (is_seen := _is_listed(run_dir, mark)) and time.monotonic() < deadline:
            time.sleep(0.5)
        machines = peers.gather((_this_machine(), is_seen))
    finally:
        if peers.index == 0:
            storage.remove(mark)
    if blind := sorted({machine for machine, is_seen in machines if not is_seen}):
        raise NotShared(
            f"What {machines[0][0]} writes to {run_dir} cannot be seen by a process on {first_few(blind)}, so this run "
            "could not be resumed. Put run_dir on storage that all machines share, such as gs://."
        )


def _is_listed(run_dir: str, path: str) -> bool:
    """Listing the folder makes NFS drop what it remembers of it."""
    storage.list_names(run_dir)
    return storage.is_file(path)


def _this_machine() -> str:
    worker = os.environ.get("TPU_WORKER_ID")
    return socket.gethostname() + (f" (worker {worker})" if worker else "")
