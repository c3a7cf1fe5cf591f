"""Downloading hf:OWNER/REPO models from a local mock of the Hugging Face Hub."""

import hashlib
import http.server
import json
import threading

import onnx
import pytest

from bwe.audio import write_audio
from bwe.data.ark import read_embeddings
from bwe.models.load import load_extractor


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def handle_request(self):
        self.server.request_count += 1
        parts = self.path.partition("?")[0].split("/")
        is_listing = parts[1] == "api"
        files = self.server.repos.get("/".join(parts[3:5] if is_listing else parts[1:3]))
        if files is None:
            return self.send_error(404)
        entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        content = json.dumps(entries).encode() if is_listing else files["/".join(parts[5:])]
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return self.wfile.write(content) if self.command == "GET" else None

    do_GET = do_HEAD = handle_request

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.repos, server.request_count = {}, 0
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_downloads_model_and_external_weights_once(
    hub, tmp_path, pretrained_model, speech, run_command, expect_error
):
    save_options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(pretrained_model), tmp_path / "m.onnx", **save_options)
    files = {f"onnx/{name}": (tmp_path / name).read_bytes() for name in ("m.onnx", "weights")}
    hub.repos = {
        "lab/one": files | {"README.md": b""},
        "lab/two": files | {"small.onnx": b""},
        "lab/torch": {"avg_model.pt": b""},
    }
    write_audio(tmp_path / "a.wav", speech)

    def run_embed(name, runner=run_command):
        return runner("bwe", "embed", "--system", name, "a.wav", "v", cwd=tmp_path, env=hub.env)

    assert "specify one, as in hf:lab/two/onnx/m.onnx" in run_embed("hf:lab/two", expect_error)
    assert "Export a checkpoint" in run_embed("hf:lab/torch", expect_error)
    assert "hf:lab/none: cannot be fetched" in run_embed("hf:lab/none", expect_error)
    for name in ("hf:lab/one", "hf:lab/two/onnx/m.onnx"):
        run_embed(name)
        embeddings = read_embeddings(tmp_path / "v/xvector.scp")[1]
        assert embeddings[0] == pytest.approx(load_extractor(pretrained_model)(speech), abs=1e-6)
    request_count = hub.request_count
    run_embed("hf:lab/one")
    assert hub.request_count == request_count
