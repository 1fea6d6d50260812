"""Fetching from the Hugging Face Hub, with its real client and a server on loopback."""

import http.server
import json
import shutil
import threading

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from tests.helpers import weights_of
from w2v_xla import W2vError, convert_model, load_model

COMMIT = "a" * 40
FILES = ("config.json", "preprocessor_config.json", "README.md", "tokenizer.json", "model.safetensors")
ERROR_CODES = {"gated": "GatedRepo", "missing": "RepoNotFound"}


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the metadata of owner/model, and the status 401 for the names in ERROR_CODES."""

    def do_GET(self):
        error_code = next((code for name, code in ERROR_CODES.items() if f"/owner/{name}" in self.path), None)
        tree = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in FILES]
        body = json.dumps(tree if "/tree/" in self.path else {"id": "owner/model", "sha": COMMIT}).encode()
        self.send_response(401 if error_code else 200)
        self.send_header("X-Error-Code", error_code or "")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def loopback_hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


@pytest.mark.parametrize(("name", "cause"), [("gated", "GatedRepoError"), ("missing", "RepositoryNotFoundError")])
def test_hub_error_names_its_cause(name, cause):
    with pytest.raises(W2vError, match=f"owner/{name}.*{cause}"):
        load_model(f"owner/{name}")


@pytest.mark.parametrize("weights_file", ["model.safetensors", "pytorch_model.bin"])
def test_offline_model_loads_without_optional_files(weights_file, trained_run, tmp_path, monkeypatch):
    convert_model(trained_run, tmp_path / "export", "hf")
    torch.save(
        safetensors.torch.load_file(tmp_path / "export/model.safetensors"), tmp_path / "export/pytorch_model.bin"
    )
    snapshot = tmp_path / huggingface_hub.snapshot_download("owner/model", allow_patterns=["no-file"])
    snapshot.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(tmp_path / "export" / name, snapshot)
    with pytest.raises(W2vError, match=r"\.safetensors"):
        load_model("owner/model")
    shutil.copy(tmp_path / "export" / weights_file, snapshot)
    torch.testing.assert_close(weights_of("owner/model"), weights_of(tmp_path / "export"), rtol=0, atol=0)
