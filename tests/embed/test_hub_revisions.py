"""Cached hf: models must survive upstream commits. The Hub is a local mock."""

import hashlib
import http.server
import json
import sys
import threading
from pathlib import Path

import onnx
import pytest

FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
FETCH_SCRIPT = (
    "import sys; from bwe.embed.formats.hub import fetch_model\n"
    "for name in sys.argv[1:]: print(fetch_model(name))"
)


class VersionedHubHandler(http.server.BaseHTTPRequestHandler):
    def handle_request(self):
        parts = self.path.partition("?")[0].split("/")
        is_listing = parts[1] == "api"
        revision = parts[6 if is_listing else 4]
        commit = self.server.refs.get(revision, revision)
        files = self.server.commits[commit]
        entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        content = json.dumps(entries).encode() if is_listing else files[parts[5]]
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD = handle_request

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), VersionedHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_cached_models_survive_upstream_commits(hub, tmp_path, pretrained_model, run_command):
    def fetch_models(*names, **extra_env):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / "hf"), **extra_env}
        result = run_command(sys.executable, "-c", FETCH_SCRIPT, *names, env=env)
        return [Path(line) for line in result.stdout.decode().splitlines()]

    model = onnx.load(pretrained_model)
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **options)
    graph = (tmp_path / "m.onnx").read_bytes()
    hub.commits = {
        FIRST_COMMIT: {"m.onnx": graph, "weights": b"old"},
        SECOND_COMMIT: {"m.onnx": graph, "n.onnx": graph, "weights": b"new"},
    }
    hub.refs = {"main": FIRST_COMMIT, "v1": FIRST_COMMIT, "v2": SECOND_COMMIT}
    fetch_models("hf:o/r")
    hub.refs["main"] = SECOND_COMMIT
    expected_weights = {
        "hf:o/r/n.onnx": b"new",
        "hf:o/r/m.onnx@v2": b"new",
        "hf:o/r@v2/n.onnx": b"new",
        "hf:o/r@v1": b"old",
        "hf:o/r/m.onnx": b"old",
        "hf:o/r": b"old",
    }
    paths = fetch_models(*expected_weights)
    actual_weights = [path.with_name("weights").read_bytes() for path in paths]
    assert actual_weights == list(expected_weights.values())

    release_directory = tmp_path / "hf/assets/bwe/o/release"  # The layout of release 16ec67e.
    release_directory.mkdir()
    (release_directory / "m.onnx").write_bytes(graph)
    (release_directory / ".fetched").write_text("m.onnx\n")
    names = *expected_weights, f"hf:o/r/m.onnx@{FIRST_COMMIT}", "hf:o/release/m.onnx"
    expected_paths = [*paths, paths[-1], release_directory / "m.onnx"]
    assert fetch_models(*names, HF_HUB_OFFLINE="1") == expected_paths
