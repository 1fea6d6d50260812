"""An S3 server on loopback that can be made to fail."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from w2v_xla import storage

FAULTS = ("403", "503", "cut")
_ERRORS = {"403": ("403 Forbidden", "AccessDenied"), "503": ("503 Slow Down", "SlowDown")}


class LoopbackS3:
    """While `fault` is one of FAULTS, requests whose path holds `scope` get it. "cut" ends a download half way."""

    def __init__(self) -> None:
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        for name in ("werkzeug", "botocore", "aiobotocore"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self.fault: str | None = None
        self.scope, self.faults_served = "", 0
        self.latency, self.requests = 0.0, 0  # seconds added to each request, and their count
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # The client's own retries would only make each fault take longer.
            "NO_PROXY": "127.0.0.1",
        }

    def _answer(self, request: dict[str, Any], respond: Callable[..., Any]) -> Any:
        self.requests += 1
        time.sleep(self.latency)
        fault = self.fault if self.scope in request["PATH_INFO"] else None
        if fault is None or (fault == "cut" and request["REQUEST_METHOD"] != "GET"):
            return self.moto(request, respond)
        self.faults_served += 1
        if fault == "cut":
            body = b"".join(self.moto(request, respond))
            return [body[: len(body) // 2]]
        status, code = _ERRORS[fault]
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{status}</Message></Error>".encode()]


@contextlib.contextmanager
def loopback_s3(bucket: str) -> Iterator[LoopbackS3]:
    """Points this process and its children at the server."""
    s3, before = LoopbackS3(), dict(os.environ)
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    os.environ.update(s3.environment)
    try:
        type(storage.filesystem("s3://")).clear_instance_cache()
        storage.filesystem("s3://").mkdir(bucket)
        yield s3
    finally:
        s3.server.shutdown()
        for name in s3.environment:
            os.environ.pop(name)
        os.environ.update({name: before[name] for name in s3.environment if name in before})
