"""Starts the checks, and makes one report of them, with the versions and a verdict."""

import contextlib
import dataclasses
import os
import platform
import re
import socket
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from w2v_xla import storage
from w2v_xla.check.findings import DROPPED, FAILED, Finding, collect
from w2v_xla.config import Config
from w2v_xla.errors import EXIT_INTERRUPTED, W2vError, in_one_line
from w2v_xla.versions import installed_version

_PACKAGES = "w2v_xla torch torch_xla torch_tpu libtpu triton jax numpy soundfile fsspec gcsfs s3fs"
# Only these are shown: others may hold secrets.
_VARIABLES = """PJRT_DEVICE XLA_FLAGS LIBTPU_INIT_ARGS TPU_ACCELERATOR_TYPE TORCH_TPU_TOPOLOGY CUDA_VISIBLE_DEVICES
    GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME"""


def check_machine(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """`config` is what small_config makes of `overrides`."""
    found = _findings(config, overrides)
    versions = {"python": platform.python_version(), **{name: installed_version(name) for name in _PACKAGES.split()}}
    return {
        **_verdict(found),
        "versions": {name: version for name, version in versions.items() if version},
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "environment": {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ},
        "storage": config.run_dir.partition("://")[0] if storage.is_url(config.run_dir) else "folder",
        "settings": [each for each in overrides if not each.startswith("run_dir=")],
        "checks": list(map(dataclasses.asdict, found)),
    }


def _findings(config: Config, overrides: Sequence[str]) -> list[Finding]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A runtime may print as it loads.
            from w2v_xla.backends import resolve_device
            from w2v_xla.backends.launch import launch, local_ranks

        device = resolve_device(config.device)
        if (config.device, device) == ("auto", "cpu") and os.path.exists("/dev/nvidiactl"):
            resolve_device("cuda")  # A GPU that PyTorch does not see is a fault, and this says how to mend it.
        ranks = local_ranks(device)
    except Exception as error:
        return [Finding("devices", FAILED, str(error) if isinstance(error, W2vError) else in_one_line(error))]
    with tempfile.TemporaryDirectory(prefix="w2v-check-") as folder:
        status = launch(["-m", "w2v_xla.check.worker", folder, *overrides], ranks, stdout=2)
        found = collect(Path(folder))
    if status == EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    if status and not any(finding.status == FAILED for finding in found):
        found.append(Finding("process", FAILED, "It ended with an error between the checks. See its output, above."))
    return found


def _verdict(found: list[Finding]) -> dict[str, str]:
    if failed := [finding.name for finding in found if finding.status == FAILED]:
        return {"verdict": "failed", "summary": f"Do not train here yet. These checks failed: {', '.join(failed)}."}
    if any(finding.status == DROPPED for finding in found):
        return {"verdict": "slow", "summary": "Runs are right here, but go without what the self-check has dropped."}
    return {"verdict": "ready", "summary": f"Ready to train on {found[0].detail}."}


def anonymous(value: Any, run_dir: str) -> Any:
    """Returns a report without the names of the run folder, the home folder and this machine."""
    if isinstance(value, dict):
        return {key: anonymous(item, run_dir) for key, item in value.items()}
    if isinstance(value, list):
        return [anonymous(item, run_dir) for item in value]
    if isinstance(value, str):
        place = storage.absolute(run_dir).rpartition("://")[2]
        for private, public in ((place, "RUN_DIR"), (str(Path.home()), "~"), (socket.gethostname(), "HOST")):
            value = re.sub(rf"(?<![\w-]){re.escape(private)}(?![\w-])", public, value)
    return value


def report_lines(report: dict[str, Any]) -> list[str]:
    def line(title: str, status: str, text: str) -> str:
        return textwrap.fill(text, 120, initial_indent=f"{title:<17}{status:<9}", subsequent_indent=" " * 26)

    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    checks = [line(each["name"].capitalize(), each["status"], each["detail"]) for each in report["checks"]]
    return [line("Versions", "", versions), *checks, line("Verdict", report["verdict"], report["summary"])]
