"""Loading from a mock Hub on loopback. Each load is a process, as the Hub client reads its settings once."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.serving import Server
from tests.text.loading.tekken_files import tekken_json
from tests.tokenizer_files import DEMO

REPO, COMMIT = "org/model", "c0ffee" + "0" * 34
FILES = {path.name: path.read_bytes() for path in DEMO.iterdir()} | {
    "additional_chat_templates/tool_use.jinja": b"tools",
    "config.json": b'{"model_type": "llama", "max_position_embeddings": 2048}',
    "model.safetensors": b"weights",
}
WHOLE = {"templates": ["default", "tool_use"], "max_length": 2048, "warnings": []}
# The Hub client would retry for half a minute.
NO_BACKOFF = "import time; time.sleep = lambda seconds: None"
SERVE = f"{NO_BACKOFF}; import runpy; runpy.run_module('tokend', run_name='__main__')"
LOAD = f"""
{NO_BACKOFF}
import json
from tokend.errors import StartupError
from tokend.text.loading import load_model
try:
    m = load_model({REPO!r}, "library")
    print(json.dumps(dict(templates=sorted(m.chat_templates), max_length=m.max_length, warnings=m.warnings)))
except StartupError as error:
    print(json.dumps(str(error)))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.seen.append(path)
        status, body = self.answer(path)
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, path):
        files = self.server.files
        for part, status in self.server.failing.items():
            if part in path:
                return status, b""
        if path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            return 200, json.dumps(tree).encode()
        name = path.partition("/resolve/")[2].partition("/")[2]
        return (200, files[name]) if name in files else (404, b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.failing, server.seen = dict(FILES), {}, []
        server.snapshot = tmp_path / "hub/models--org--model/snapshots" / COMMIT
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load(hub, offline=False):
    """What was loaded, or the error's message."""
    env = os.environ | hub.env | {"HF_HUB_OFFLINE": str(int(offline))}
    return json.loads(subprocess.check_output([sys.executable, "-c", LOAD], env=env, timeout=90))


@pytest.mark.parametrize("status", [429, 503])
def test_no_start_without_the_list_of_files(hub, status):
    hub.failing = {"/api/": status}
    with pytest.raises(RuntimeError, match=f"(?s)did not start.*could not be fetched whole.*{status}"):
        Server(REPO, env=hub.env, command=[sys.executable, "-c", SERVE]).stop()


def test_a_cache_with_only_the_tokenizer_is_refused_until_it_is_filled(hub):
    hub.failing = {"/api/": 503}
    assert "could not be fetched whole" in load(hub)
    assert [path.name for path in hub.snapshot.iterdir()] == ["tokenizer.json"]
    assert "start once without HF_HUB_OFFLINE" in load(hub, offline=True)
    hub.failing = {}
    with Server(REPO, env=hub.env) as server, server.client() as client:
        assert client.encode_chat([{"role": "user", "content": "Hi"}]).ids
    assert not any("safetensors" in path for path in hub.seen)


def test_a_whole_cache_serves_without_the_hub(hub):
    assert load(hub) == WHOLE
    hub.failing = {"/": 503}
    assert load(hub) == WHOLE
    hub.seen.clear()
    assert load(hub, offline=True) == WHOLE and not hub.seen


def test_a_file_that_is_listed_but_withheld_is_not_absent(hub):
    hub.failing = {"chat_template.jinja": 403}
    assert "could not be fetched whole" in load(hub)
    assert "lacks chat_template.jinja" in load(hub, offline=True)
    # The list is cached by now.
    hub.failing = {"/api/": 429}
    assert load(hub) == WHOLE


def test_an_offline_cache_without_the_model_config_stops_start_up(hub):
    load(hub)
    (hub.snapshot / "config.json").unlink()
    assert "lacks config.json" in load(hub, offline=True)


def test_files_that_the_repository_does_not_have(hub):
    hub.files = {"config.json": b"{}"}
    assert "has no tokenizer.json on the Hub" in load(hub)
    hub.files = {"tokenizer.json": FILES["tokenizer.json"], "tekken.json": b"{}"}
    loaded = load(hub)
    assert not loaded["templates"] and "--tokenizer-mode mistral" in loaded["warnings"][0]


def test_the_files_that_only_an_engine_reads_are_fetched_but_not_needed(hub):
    hub.files |= {"generation_config.json": b"{}", "merges.txt": b"a b", "onnx/other.jinja": b""}
    assert load(hub) == WHOLE
    assert (hub.snapshot / "merges.txt").exists() and not (hub.snapshot / "onnx").exists()
    (hub.snapshot / "generation_config.json").unlink()
    assert load(hub, offline=True) == WHOLE
    assert load(hub) == WHOLE and (hub.snapshot / "generation_config.json").exists()


@pytest.mark.parametrize("others", [{}, FILES])
def test_a_repository_in_mistrals_format(hub, others):
    params = b'{"max_position_embeddings": 99}'
    hub.files = others | {"tekken.json": tekken_json().encode(), "params.json": params}
    hub.files["consolidated.safetensors"] = b"weights"
    assert load(hub)["max_length"] == load(hub, offline=True)["max_length"] == 99
    (hub.snapshot / "params.json").unlink()
    assert "lacks params.json" in load(hub, offline=True)
