import http.server
import os
import signal
import socket
import threading
from pathlib import Path

import grpc
import pytest

from tests.raw_grpc import call, channel, method, pb, stream
from tests.serving import Server, tokend, wait_until
from tests.tokenizer_files import HUB, edited_copy, folder, reference
from tokend.process.host import available_cpus

ANY_PORT = {"TOKEND_LISTEN": "127.0.0.1:0", "TOKEND_HTTP": "127.0.0.1:0"}


def one_line_failure(*arguments, env=None):
    done = tokend("serve", *arguments, env=ANY_PORT | (env or {}))
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_demo_says_what_it_is(demo_server):
    assert "fit no real model" in demo_server.output


def test_a_hub_model():
    library = reference("smollm2")
    with Server(f"{HUB['smollm2']}@main") as server, server.client(model=HUB["smollm2"]) as client:
        assert client.encode("Hello world").ids == library.encode("Hello world").ids
        assert client.info().models[0].has_chat_template


def test_requests_read_no_files(tmp_path):
    edited_copy(tmp_path)
    with Server(f"mine={tmp_path}", f"bert={folder('bert')}") as server, server.client() as client:
        for path in tmp_path.iterdir():
            path.unlink()
        os.kill(server.worker_pids()[0], signal.SIGKILL)
        assert client.encode_chat([{"role": "user", "content": "Hi"}]).ids[0] == 2
        assert client.encode("Hello", model="bert").ids == [101, 7592, 102]


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "GatedRepo", "accept its licence"),
        (404, "RepoNotFound", "check the spelling"),
        (404, "RevisionNotFound", "name a branch"),
        (404, "EntryNotFound", "has no tokenizer.json"),
    ],
)
def test_hub_refusals(tmp_path, status, code, advice):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        try:
            assert advice in one_line_failure("some/model", env=env)
        finally:
            hub.shutdown()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["/no/such/folder"], "does not exist"),
        (["~no-such-user/model"], "does not exist"),
        (["demo", "demo"], "NAME=SOURCE"),
        (["--listen", "50051"], "host:port"),
        (["--listen", "127.0..1:0"], "host name"),
        (["--listen", "unix:/a%20b"], "without %"),
        (["--listen", "unix:/no/such/folder/socket"], "cannot listen"),
        (["--chat-template", "other=x.jinja"], "choose from: demo"),
    ],
)
def test_bad_arguments(arguments, advice):
    assert advice in one_line_failure(*arguments)


def test_variables_stand_in_for_flags(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    env = {
        "TOKEND_MODELS": "a=demo,b=demo",
        "TOKEND_LISTEN": f"127.0.0.1:0 unix:{tmp_path}/s",
        "TOKEND_MAX_REQUEST_BYTES": "2MiB",
        "TOKEND_ENGINE": "library",
        "TOKEND_ESCAPE_CONTENT": "true",
        "TOKEND_CHAT_TEMPLATE": f"b={tmp_path}/t.jinja",
    }
    with Server(env=env) as server, server.client() as client:
        info, chat = client.info(), [{"role": "user", "content": "<eos>"}]
        assert [(model.name, model.engine) for model in info.models] == [("a", "library"), ("b", "library")]
        assert (info.limits["max-request-bytes"], len(server.addresses)) == (2 << 20, 2)
        assert client.encode_chat(chat, model="b", return_text=True).text == "<eos>!"
        assert 1 not in client.encode_chat(chat).ids
        assert 1 in client.encode_chat(chat, escape_content=False).ids


def test_held_addresses_are_refused(tmp_path):
    with Server("--listen", "127.0.0.1:0", "--listen", f"unix:{tmp_path}/s") as first:
        for flag, address in (
            ("--listen", first.address),
            ("--listen", first.addresses[1]),
            ("--http", first.http),
        ):
            assert "in use by another server" in one_line_failure(flag, address)
        with channel(first.addresses[1]) as connection:
            assert method(connection, "Encode")(pb.EncodeRequest()).ids == [2]
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{tmp_path}/other")
        other.listen()
        assert "in use by another server" in one_line_failure("--listen", f"unix:{tmp_path}/other")
    (tmp_path / "file").write_text("precious")
    assert "not a socket" in one_line_failure("--listen", f"unix:{tmp_path}/file")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "other"]


def test_a_killed_supervisor_leaves_no_orphan_and_its_addresses_can_be_reused(tmp_path):
    with Server("--listen", "127.0.0.1:0", "--listen", f"unix:{tmp_path}/s", workers=2) as first:
        with first.client() as client:
            client.count("a")
        workers = first.worker_pids()
        os.kill(workers[0], signal.SIGSTOP)
        first.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))
    assert (tmp_path / "s").is_socket()
    with Server("--listen", first.addresses[1], "--listen", first.address, "--http", first.http) as second:
        assert call(second, "Encode", pb.EncodeRequest()).ids == [2]


def test_dead_workers_come_back_with_back_off_and_metrics_hold():
    with Server(workers=2) as server, server.client() as client:
        for kill in range(1, 5):
            client.count("a")
            newest = max(server.worker_pids(), key=lambda pid: os.stat(f"/proc/{pid}").st_ctime_ns)
            os.kill(newest, signal.SIGKILL)
            wait_until(lambda kill=kill: len(server.logged("a worker died")) == kill)
            wait_until(lambda: server.get("/readyz")[0] == 200)
        delays = [line["restart_in"] for line in server.logged("a worker died")]
        assert max(delays) > min(delays)
        assert server.metric("tokend_worker_restarts_total") == 4
        assert server.metric("tokend_live_workers") == 2
        assert server.metric("tokend_requests_total", method="Encode", status="OK") == 4
        assert server.metric("tokend_request_duration_seconds_bucket", method="Encode", le="+Inf") == 4
        assert server.metric("tokend_tokens_total", direction="encode") == 8


def test_sigterm_finishes_accepted_work():
    text = "the river and the water " * 100_000
    with (
        Server("--engine", "library", "--drain-delay", 0.5) as server,
        channel(server.address) as connection,
        stream(server, "EncodeStream") as (send, replies),
    ):
        server.process.terminate()
        wait_until(lambda: server.get("/readyz")[0] == 503)
        assert server.get("/healthz")[0] == 200
        unary = [method(connection, "Encode").future(pb.EncodeRequest(text=text)) for _ in range(3)]
        send(pb.EncodeStreamRequest(requests=[{"encode": {"text": text}}]))
        expected = reference("demo").encode(text).ids
        assert [future.result().ids for future in unary] == [expected] * 3
        assert next(replies).responses[0].encode.ids == expected
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(replies)
        assert server.process.wait(30) == 0


def test_plain_clients_spread_over_a_unix_socket(tmp_path):
    with Server("--listen", f"unix:{tmp_path}/s", workers=3) as server:
        seen = set()
        wait_until(lambda: seen.add(call(server, "GetInfo", pb.GetInfoRequest()).worker) or len(seen) == 3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "25000 100000"}, 0.25),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "75000", "cpu/cpu.cfs_period_us": "100000"}, 0.75),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cpus):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert available_cpus(tmp_path, tmp_path / "membership") == (cpus or len(os.sched_getaffinity(0)))
