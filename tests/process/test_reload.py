"""SIGHUP and --watch-interval on real servers. The fault suite's `reload` does it under load."""

import json
import os
import signal
import ssl
import subprocess
import sys
import urllib.request

import pytest
import trustme

from harness.volume import project
from tests.serving import Server, wait_until
from tests.tokenizer_files import DEMO, edited_copy, program, reference
from tokend_client import InvalidArgument, Tls, Unauthenticated, Unavailable

FILES = {path.name: path.read_bytes() for path in DEMO.iterdir()}
HI = [{"role": "user", "content": "Hi"}]


def reloads(server, result):
    return server.metric("tokend_reloads_total", result=result)


def swapped(first, second):
    tokenizer = json.loads(FILES["tokenizer.json"])
    vocab = tokenizer["model"]["vocab"]
    vocab[first], vocab[second] = vocab[second], vocab[first]
    return json.dumps(tokenizer).encode()


def secret(authority, token):
    issued = authority.issue_cert("127.0.0.1")
    return {
        "tls.crt": issued.cert_chain_pems[0].bytes(),
        "tls.key": issued.private_key_pem.bytes(),
        "ca.crt": authority.cert_pem.bytes(),
        "token": token,
    }


def tls_flags(folder):
    return ["--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key", "--monitor", "127.0.0.1:0"]


def test_a_new_template_leaves_streams_open_and_a_new_vocabulary_ends_them(tmp_path):
    folder, template = project(tmp_path / "model", FILES), tmp_path / "own.jinja"
    template.write_text("old {{ messages[0].content }}")
    ids = reference("demo").encode("a 🦩 b", add_special_tokens=False).ids
    with (
        Server(folder, "--chat-template", template, "--alias", "lora", workers=2, process_group=0) as server,
        server.client() as client,
    ):
        streams, before = [client.decode_stream([]) for _ in range(2)], set(server.worker_pids())
        [text, _] = client.step_streams(streams, [ids[:4], ids[:4]])
        assert "🦩" not in text
        template.write_text("new {{ messages[0].content }}")
        os.killpg(server.process.pid, signal.SIGHUP)
        wait_until(lambda: server.logged("reloaded"))

        assert len(server.worker_pids()) == 2 and not before & set(server.worker_pids())
        assert client.decode(client.encode_chat(HI, model="lora").ids).strip() == "new Hi"
        assert text + streams[0].step(ids[4:]) + streams[0].finish() == reference("demo").decode(ids)
        [info] = server.samples("tokend_model_info")
        first, second = (line["fingerprint"] for line in server.logged("loaded"))
        assert first != second == info.labels["fingerprint"]

        project(folder, FILES | {"tokenizer.json": swapped("a", "b")})
        assert server.reload()
        with pytest.raises(InvalidArgument, match="another vocabulary"):
            streams[1].step(ids[4:])
        assert client.decode_stream([]).step(reference("demo").encode("a").ids[-1:]) != "a"
        assert (reloads(server, "ok"), server.metric("tokend_worker_restarts_total")) == (2, 0)
        assert not server.logged("a worker died")


def test_files_that_do_not_load_leave_the_old_ones_serving(tmp_path):
    folder, token = project(tmp_path / "model", FILES), tmp_path / "token"
    token.write_text("old")
    broken = {
        "tokenizer.json": FILES | {"tokenizer.json": FILES["tokenizer.json"][:1000]},
        "tokenizer_config.json": FILES | {"tokenizer_config.json": b"{"},
        "template": FILES | {"chat_template.jinja": b"{% for"},
        # The relative path is a well-formed Hub id, too.
        "no longer has a tokenizer": {},
    }
    with (
        Server("model", "--token-file", token, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}) as server,
        server.client(token="old") as client,
    ):
        workers, expected = server.worker_pids(), client.encode_chat(HI).ids
        token.write_text("new")
        for cause, files in broken.items():
            project(folder, files)
            assert not server.reload(), cause
            assert cause in server.logged("the reload failed")[-1]["reason"]
            assert client.encode_chat(HI).ids == expected
        assert (reloads(server, "failed"), server.metric("tokend_reload_failed")) == (len(broken), 1)
        assert server.worker_pids() == workers and server.get("/readyz")[0] == 200

        project(folder, FILES)
        assert server.reload() and server.metric("tokend_reload_failed") == 0
        with pytest.raises(Unauthenticated):
            client.count("a")


def test_the_supervisor_works_on_while_a_load_hangs(tmp_path):
    token = tmp_path / "token"
    token.write_text("old")
    with Server("--token-file", token) as server, server.client(token="old") as client:
        token.unlink()
        os.mkfifo(token)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.logged("reloading"))
        os.kill(server.worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: server.logged("a worker died"))
        assert client.count("a") == 2
        assert server.stop() == 0 and server.logged("stopped") and not server.logged("reloaded")


def test_a_sighup_during_start_up_follows_it(tmp_path):
    edited_copy(tmp_path)
    hang_up_on_load = (
        "import os, signal, sys; from tokend.cli.main import main; sent = []\n"
        "def hook(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('tokenizer.json') and not sent:\n"
        "        sent.append(os.kill(os.getpid(), signal.SIGHUP))\n"
        "sys.addaudithook(hook); main()"
    )
    with Server(tmp_path, command=[sys.executable, "-c", hang_up_on_load]) as server:
        wait_until(lambda: server.logged("reloaded"))


@pytest.mark.parametrize("grpc_server", ["nghttp2", "grpcio"])
def test_swapped_volumes_are_noticed(tmp_path, grpc_server):
    old, new = trustme.CA(), trustme.CA()
    folder, model = project(tmp_path / "tls", secret(old, b"one")), project(tmp_path / "model", FILES)
    old.cert_pem.write_to_path(tmp_path / "old")
    flags = [*tls_flags(folder), "--token-file", folder / "token", "--grpc-server", grpc_server]
    with Server(model, *flags, "--watch-interval", 0.1) as server:
        project(folder, secret(new, b"two") | {"tls.key": secret(old, b"")["tls.key"]})
        [failure] = wait_until(lambda: server.logged("the reload failed"))
        assert "the key must match" in failure["reason"]
        with server.client(tls=Tls(tmp_path / "old"), token="one") as client:
            assert client.count("a") == 2

        project(folder, secret(new, b"two"))
        wait_until(lambda: server.logged("reloaded"))
        assert len(server.logged("loaded")) == 1, "the model's files are as they were"
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        assert urllib.request.urlopen(f"https://{server.http}/readyz", context=context).status == 200
        with server.client(tls=Tls(tmp_path / "old"), retries=0) as client, pytest.raises(Unavailable):
            client.count("a")

        with server.client(tls=Tls(folder / "ca.crt"), token="two") as client:
            assert client.count("a") == 2
            project(model, FILES | {"config.json": b'{"max_position_embeddings": 77}'})
            wait_until(lambda: len(server.logged("reloaded")) == 2)
            assert client.info().models[0].fingerprint != server.logged("loaded")[0]["fingerprint"]
        assert len(server.logged("reloading")) == 3


def test_a_key_that_only_grpcio_refuses_fails_the_reload(tmp_path):
    folder = project(tmp_path / "tls", secret(trustme.CA(), b""))
    issue = [program("openssl"), "req", "-x509", "-newkey", "ed448", "-nodes", "-subj", "/CN=a"]
    with Server(*tls_flags(folder), "--grpc-server", "grpcio") as server:
        subprocess.run([*issue, "-keyout", "tls.key", "-out", "tls.crt"], cwd=folder, check=True)
        assert not server.reload()
        assert "grpcio cannot use" in server.logged("the reload failed")[0]["reason"]
