"""As much of Google Cloud Storage's JSON API as gcsfs needs to list and read a folder, on loopback."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@contextlib.contextmanager
def loopback_gcs(bucket, objects):
    """Serves `objects`, bytes by name. Gives the environment that points gcsfs at it, with no credentials."""

    def described(name):
        return {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(objects[name]))}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            name, query = unquote(url.path.partition(f"/b/{bucket}/o")[2].lstrip("/")), dict(parse_qsl(url.query))
            if not name:
                items = [described(each) for each in sorted(objects) if each.startswith(query.get("prefix", ""))]
                self.answer(200, json.dumps({"kind": "storage#objects", "items": items}).encode())
            elif name not in objects:
                self.answer(404, b'{"error": {"code": 404, "message": "No such object"}}')
            elif query.get("alt") == "media":
                first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
                self.answer(206, objects[name][int(first) : int(last) + 1 if last else None])
            else:
                self.answer(200, json.dumps(described(name)).encode())

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        yield {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "FSSPEC_GS": '{"token": "anon"}',
            # If a client asked for credentials all the same, it would ask here.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
            "NO_GCE_CHECK": "true",
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()
