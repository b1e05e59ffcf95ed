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
from tests.text.loading import test_hub
from tests.text.loading.test_hub import hub  # noqa: F401
from tests.tokenizer_files import DEMO, edited_copy, program, reference
from tests.vision_models import FAMILIES, vision_model
from tokend_client import Client, InvalidArgument, Tls, Unauthenticated, Unavailable

FILES = {path.name: path.read_bytes() for path in DEMO.iterdir()}
OTHER_RENDERER = b'{"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}'
UNSTREAMABLE = {
    "type": "Sequence",
    "decoders": [{"type": "Fuse"}, {"type": "Replace", "pattern": {"String": "ab"}, "content": "c"}],
}
HI = [{"role": "user", "content": "Hi"}]
# A server whose workers die as they start, if the template names them: before they listen, or just after.
FRAGILE = """
import os
from tokend.cli.main import main
from tokend.process import child

def run_worker(plan, worker, real=child.run_worker):
    template = plan.catalog.models[0].chat_templates["default"]
    if f"early {worker}" in template:
        os._exit(1)
    if f"late {worker}" in template:
        plan.catalog.worker_table.set_warm = lambda *_: os._exit(1)
    if f"never {worker}" in template:
        plan.catalog.worker_table.set_warm = lambda *_: None
    real(plan, worker)

child.run_worker = run_worker
main()
"""


def reloads(server, result):
    return server.metric("tokend_reloads_total", result=result)


def swapped(first, second):
    tokenizer = json.loads(FILES["tokenizer.json"])
    vocab = tokenizer["model"]["vocab"]
    vocab[first], vocab[second] = vocab[second], vocab[first]
    return json.dumps(tokenizer).encode()


def with_decoder(decoder):
    return json.dumps(json.loads(FILES["tokenizer.json"]) | {"decoder": decoder}).encode()


def refusing(condition):
    return (
        b"{%% if %b %%}{{ raise_exception('no') }}{%% endif %%}" % condition.encode()
        + FILES["chat_template.jinja"]
    )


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
        "not valid Jinja": FILES | {"chat_template.jinja": b"{% for"},
        "chats work": FILES | {"chat_template.jinja": b""},
        "would be refused": FILES | {"chat_template.jinja": FILES["chat_template.jinja"].splitlines()[0]},
        "chats with tools work": FILES | {"chat_template.jinja": refusing("tools")},
        "a system message work": FILES | {"chat_template.jinja": refusing("messages[0].role == 'system'")},
        "request bodies work": FILES | {"config.json": OTHER_RENDERER},
        "decode streams work": FILES | {"tokenizer.json": with_decoder(UNSTREAMABLE)},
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


def test_a_reload_does_not_take_images_away(tmp_path):
    folder = vision_model(tmp_path / "model", next(iter(FAMILIES)))
    with Server(folder) as server:
        (folder / "preprocessor_config.json").unlink()
        assert not server.reload()
        assert "images work" in server.logged("the reload failed")[0]["reason"]


@pytest.mark.parametrize(
    ("fate", "kept"), [("early 0, early 1", 2), ("early 1", 1), ("late 1", 0), ("never 0", 1)]
)
def test_new_workers_that_do_not_start_leave_the_old_files_serving(tmp_path, fate, kept):
    """An old worker is replaced, from the old files, only if a new one has taken its socket."""

    def each_workers_prompt():
        for worker in range(2):
            with Client(f"{server.address}.{worker}", connections=1, token="old", retries=0) as client:
                yield client.decode(client.encode_chat(HI).ids).strip()

    template, token = tmp_path / "own.jinja", tmp_path / "token"
    template.write_text("old {{ messages[0].content }}")
    token.write_text("old")
    flags = ["--chat-template", template, "--token-file", token, "--listen", f"unix:{tmp_path}/s"]
    flags += ["--worker-timeout", 1.5] * ("never" in fate)
    with Server(*flags, workers=2, command=[sys.executable, "-c", FRAGILE]) as server:
        before = set(server.worker_pids())
        template.write_text(fate + " {{ messages[0].content }}")
        token.write_text("new")
        assert not server.reload()
        assert "keeps dying" in server.logged("the reload failed")[0]["reason"]
        wait_until(lambda: len(server.worker_pids()) == 2 and len(before & set(server.worker_pids())) == kept)
        assert list(each_workers_prompt()) == ["old Hi"] * 2

        for pid in server.worker_pids():
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not before & set(server.worker_pids()) and len(server.worker_pids()) == 2)
        template.write_text("new {{ messages[0].content }}")
        token.write_text("old")
        assert server.reload() and list(each_workers_prompt()) == ["new Hi"] * 2


def test_only_models_whose_bytes_changed_are_built_again(tmp_path):
    def rebuilt():
        before = len(server.logged("loaded"))
        assert server.reload()
        return [line["model"] for line in server.logged("loaded")[before:]]

    first, second = project(tmp_path / "first", FILES), edited_copy(tmp_path / "second")
    with Server(first, second) as server:
        project(first, FILES)
        assert rebuilt() == []
        # With the size and the time that it had.
        was = (path := second / "tokenizer_config.json").stat()
        path.write_bytes(path.read_bytes().replace(b" ", b"\t", 1))
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
        assert rebuilt() == ["second"]
        project(first, FILES | {"model.safetensors": b""})
        assert rebuilt() == ["first"]


def test_a_hub_model_is_built_again_when_its_revision_has_moved(hub, monkeypatch):  # noqa: F811
    with Server(test_hub.REPO, env=hub.env) as server, server.client() as client:
        assert server.reload() and len(server.logged("loaded")) == 1
        monkeypatch.setattr(test_hub, "COMMIT", "1" * 40)
        hub.files["chat_template.jinja"] = b"new {{ messages[0].content }}"
        assert server.reload()
        assert client.decode(client.encode_chat(HI).ids).strip() == "new Hi"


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


@pytest.mark.parametrize(("guard", "is_warned"), [(None, True), ("client-ca", False), ("token", False)])
def test_tls_alone_lets_anyone_call(tmp_path, guard, is_warned):
    folder = project(tmp_path / "tls", secret(trustme.CA(), b"one"))
    guards = {
        "client-ca": ["--tls-client-ca", folder / "ca.crt"],
        "token": ["--token-file", folder / "token"],
    }
    # Only workers listen on a gRPC port, and this server ends before it has one.
    no_workers = (
        "import sys; from tokend.cli.main import main\n"
        "sys.addaudithook(lambda event, _: event == 'os.fork' and sys.exit(7)); main()"
    )
    flags = ["--listen", "0.0.0.0:0", "--http", "127.0.0.1:0", *tls_flags(folder), *guards.get(guard, [])]
    done = subprocess.run(
        [sys.executable, "-c", no_workers, "serve", *flags], capture_output=True, timeout=60
    )
    assert (done.returncode, b"anyone who can connect can call" in done.stderr) == (7, is_warned)


def test_a_key_that_only_grpcio_refuses_fails_the_reload(tmp_path):
    folder = project(tmp_path / "tls", secret(trustme.CA(), b""))
    issue = [program("openssl"), "req", "-x509", "-newkey", "ed448", "-nodes", "-subj", "/CN=a"]
    with Server(*tls_flags(folder), "--grpc-server", "grpcio") as server:
        subprocess.run([*issue, "-keyout", "tls.key", "-out", "tls.crt"], cwd=folder, check=True)
        assert not server.reload()
        assert "grpcio cannot use" in server.logged("the reload failed")[0]["reason"]
