"""`tokend serve --upstream`, in front of a mock engine."""

import asyncio
import json
import shutil
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.serving import Server, tokend, wait_until
from tests.tokenizer_files import DEMO
from tests.transport.http.calling import CHAT, COMPLETION, call, connect, error_of, post, request
from tests.upstream.mock_engine import MockEngine
from tokend_client import AsyncClient, TokendError

TEMPLATE = "{{ style }}: {{ messages[-1].content }}"
FINGERPRINT = "/inference/v1/render_fingerprint"
QUICK = ("--upstream-poll-interval", "0.05")
# Only the engine can render it.
AUDIO = {
    "messages": [{"role": "user", "content": [{"type": "audio_url", "audio_url": {"url": "data:,SOUND"}}]}]
}
OF_AUDIO = {"token_ids": [7, 8, 9], "sampling_params": {}, "new_field": 1}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "request_id": "same", **fields}


def count(server, outcome):
    return server.metric("tokend_upstream_requests_total", outcome=outcome)


def answering(word, status, reply):
    return lambda request: (status, reply) if word.encode() in request.data else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(DEMO, tmp_path_factory.mktemp("models") / "local")


def start_renderer(folder, parent, style, temperature):
    """The engine's own copy has generation defaults, which its fingerprint does not show."""
    copy = shutil.copytree(folder, parent / "copy")
    (copy / "generation_config.json").write_text(json.dumps({"temperature": temperature, "top_k": 20}))
    (parent / "template.txt").write_text(TEMPLATE)
    return Server(
        f"served={copy}",
        *("--alias", "lora", "--max-model-len", "600", "--tool-call-parser", "hermes"),
        *("--chat-template", parent / "template.txt"),
        *("--default-chat-template-kwargs", json.dumps({"style": style})),
    )


@pytest.fixture(scope="module")
def renderer(folder, tmp_path_factory):
    with start_renderer(folder, tmp_path_factory.mktemp("engine"), "brief", 0.6) as server:
        yield server


@pytest.fixture
def engine(renderer):
    with MockEngine(renderer) as engine:
        yield engine


@pytest.fixture(scope="module")
def pair(folder, renderer):
    flags = ("--upstream-check-rate", "0", "--upstream-calls", "4", "--upstream-poll-interval", "600")
    env = {"TOKEND_UPSTREAM_TOKEN": "engine-key"}
    with (
        MockEngine(renderer) as engine,
        Server(folder, "--upstream", engine.url + "/v1", *flags, env=env) as server,
    ):
        wait_until(lambda: server.metric("tokend_upstream_up"))
        yield engine, server


@pytest.fixture
def shared(pair):
    engine, _ = pair
    engine.seen, engine.is_down, engine.intercept = [], False, answering("SOUND", 200, OF_AUDIO)
    return pair


def test_it_takes_the_engines_settings_and_answers_alone(shared, renderer):
    engine, server = shared
    tools = [{"type": "function", "function": {"name": "f"}}]
    for body in (
        chat("Hi", model="lora", seed=7),
        chat("Hi", model="served", tools=tools, tool_choice="required"),
    ):
        reply = post(server.http, CHAT, **body)
        assert reply == post(renderer.http, CHAT, **body)
        assert reply["sampling_params"]["temperature"] == 0.6
    assert "600" in error_of(call(server.http, COMPLETION, {"prompt": "é" * 900}))["message"]
    assert error_of(call(server.http, CHAT, chat("Hi", temperature=-5)))["param"] == "temperature"
    assert call(server.http, FINGERPRINT).value == call(renderer.http, FINGERPRINT).value
    assert not engine.seen


def test_the_engines_reply_and_errors_come_back_unchanged(shared):
    engine, server = shared
    headers = {"x-request-id": "r1", "authorization": "Bearer caller-key", "cookie": "a=b"}
    assert call(server.http, CHAT, AUDIO, headers).value == OF_AUDIO
    [sent] = engine.seen
    assert (sent.path, sent.data) == (CHAT, json.dumps(AUDIO).encode())
    assert [sent.headers[name] for name in headers] == ["r1", "Bearer engine-key", None]

    engine.intercept = answering("SOUND", 422, {"detail": "no audio"})
    reply = call(server.http, CHAT, AUDIO | {"model": "local"})
    assert (reply.status, reply.value) == (422, {"detail": "no audio"})
    assert engine.seen[-1].body["model"] == "served"

    engine.intercept = answering("OUTPUT", 200, {"choices": []})
    assert post(server.http, "/v1/chat/completions/derender", generate_response="OUTPUT") == {"choices": []}


def test_a_forwarded_request_in_a_stream_fails_alone(shared):
    _, server = shared

    async def together():
        async with AsyncClient(server.address) as client:
            calls = [client.render(body) for body in (AUDIO, chat("Hi"), AUDIO | {"fit_tokens": 9})]
            return await asyncio.gather(*calls, return_exceptions=True)

    forwarded, local, refused = asyncio.run(together())
    assert list(forwarded.ids) == [7, 8, 9] and local.ids and isinstance(refused, TokendError)


def test_a_large_body_is_forwarded_whole(shared):
    engine, server = shared
    body = AUDIO | {"padding": "x" * (3 << 20)}
    assert post(server.http, CHAT, **body) == OF_AUDIO and engine.seen[0].body == body


def test_render_over_grpc_is_forwarded(shared):
    engine, server = shared
    with server.client() as client:
        assert list(client.render(AUDIO).ids) == [7, 8, 9]
        assert engine.seen[-1].body["mm_payload"] == "none"
        assert client.render(chat("Hi")).ids and len(engine.seen) == 1
        engine.intercept = answering("SOUND", 400, {"error": {"message": "no audio here"}})
        with pytest.raises(TokendError, match="no audio here"):
            client.render(AUDIO)


def test_an_engine_that_cannot_count_renders_instead(shared):
    engine, server = shared
    engine.intercept = lambda request: (200, OF_AUDIO) if request.path.endswith("/render") else (404, {})
    body = {"input": "Hi", "chat_template_kwargs": {"chat_template": "Only the engine may trust this."}}
    counted = post(server.http, "/v1/responses/input_tokens", **body)
    assert counted == {"object": "response.input_tokens", "input_tokens": 3}


def test_what_the_engine_would_overlook_is_never_forwarded(shared):
    engine, server = shared
    with server.client() as client:
        pin = client.info().models[0].fingerprint
    for own in ({"escape_content": True}, {"fit_tokens": 50}, {"fingerprint": pin}):
        assert "audio" in error_of(call(server.http, CHAT, AUDIO | own))["message"]
    error_of(call(server.http, CHAT, b'{"messages": ['))
    error_of(call(server.http, CHAT, AUDIO | {"model": "absent"}), 404)
    assert not engine.seen


def test_local_requests_carry_on_while_the_engine_is_unavailable(shared):
    engine, server = shared
    for status, cause in [(307, "redirects"), (401, "TOKEND_UPSTREAM_TOKEN")]:
        engine.intercept = answering("SOUND", status, {})
        assert cause in error_of(call(server.http, CHAT, AUDIO), 503)["message"]
    assert {request.path for request in engine.seen} == {CHAT}
    engine.is_down = True
    error_of(call(server.http, CHAT, AUDIO), 503)
    assert post(server.http, CHAT, **chat("Hi")) and server.get("/readyz")[0] == 200


def test_a_slow_engine_holds_a_bounded_number_of_calls_and_no_caller_holds_all(shared):
    engine, server = shared
    release = threading.Event()
    engine.intercept = lambda request: release.wait(30) and (200, OF_AUDIO)
    try:
        with server.client() as client, ThreadPoolExecutor(2) as pool:
            waiting = [pool.submit(client.render, AUDIO) for _ in range(2)]
            wait_until(lambda: len(engine.seen) == 2)
            with connect(server.http) as first, connect(server.http) as second:
                for each in (first, second):
                    each.sendall(request(CHAT, AUDIO))
                wait_until(lambda: len(engine.seen) == 4)
                assert "--upstream-calls" in error_of(call(server.http, CHAT, AUDIO), 503)["message"]
                assert post(server.http, CHAT, **chat("Hi"))
            # Callers that leave give their places back.
            wait_until(lambda: server.metric("tokend_requests_total", status="CANCELLED") == 2)
            with connect(server.http) as third:
                third.sendall(request(CHAT, AUDIO))
                wait_until(lambda: len(engine.seen) == 5)
            release.set()
            assert all(each.result().ids for each in waiting)
    finally:
        release.set()


def test_a_mismatch_makes_every_worker_forward_until_its_cause_is_gone(folder, engine):
    def altered(request):
        status, reply = engine.render(request)
        if b"SECRET" in request.data:
            reply["token_ids"][2] += 1
        return status, reply

    with Server(folder, "--upstream", engine.url, *QUICK, workers=2) as server:
        post(server.http, "/v1/messages/render", **chat("agreed", max_tokens=9))
        wait_until(lambda: count(server, "checked") == 1)
        assert engine.requests_with("agreed")[0].body["model"] == "served"
        engine.intercept = answering("faulty", 400, {})
        post(server.http, "/tokenize", prompt="faulty")
        wait_until(lambda: count(server, "refused") == 1)
        assert count(server, "mismatched") == 0

        engine.intercept = altered
        post(server.http, CHAT, **chat("SECRET"))
        [line] = wait_until(lambda: server.logged("the engine's answer differs"))
        assert line["differences"] == ["token_ids[2]"] and "SECRET" not in server.output
        wait_until(lambda: server.metric("tokend_upstream_forwarding") == 1)
        # It outlives the worker that found it.
        assert server.reload()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: post(server.http, CHAT, **chat("later")), range(12)))
        assert len(engine.requests_with("later")) == 12 and count(server, "local") == 3

        engine.intercept = lambda request: None
        wait_until(lambda: server.logged("the engine now agrees"))
        post(server.http, CHAT, **chat("Hi"))
        assert (count(server, "local"), count(server, "mismatched")) == (4, 1)


def test_it_waits_for_its_engine_and_follows_a_restart_under_load(folder, engine, renderer, tmp_path):
    engine.is_down = True
    body = chat("Hi", model="served")
    with (
        Server(folder, "--upstream", engine.url, "--upstream-check-rate", "0", *QUICK) as server,
        start_renderer(folder, tmp_path, "verbose", 0.2) as restarted,
    ):
        assert server.get("/readyz")[0] == 503
        error_of(call(server.http, CHAT, chat("Hi")), 503)
        engine.is_down = False
        wait_until(lambda: server.logged("reloaded"))
        assert server.get("/readyz")[0] == 200
        old, new = (post(each.http, CHAT, **body) for each in (renderer, restarted))
        assert post(server.http, CHAT, **body) == old != new

        engine.renderer, replies = restarted, []
        while len(server.logged("reloaded")) < 2:
            is_noticed = len(server.logged("reloading")) == 2
            replies.append(reply := post(server.http, CHAT, **body))
            assert reply == new or (reply == old and not is_noticed)
        forwarded = count(server, "forwarded")
        assert post(server.http, CHAT, **body) == new and count(server, "forwarded") == forwarded


def test_only_the_bodies_that_an_unmatched_flag_changes_are_forwarded(folder, engine):
    def stricter(request):
        if b"media_io_kwargs" in request.data or b"mm_processor_kwargs" in request.data:
            return 400, {"error": {"message": "not trusted"}}
        status, reply = engine.render(request)
        if request.path == FINGERPRINT:
            reply["manifest"]["flags"]["exclude_tools_when_tool_choice_none"] = True
        return status, reply

    engine.intercept = stricter
    with Server(folder, "--upstream", engine.url, "--upstream-check-rate", "0") as server:
        post(server.http, CHAT, **chat('A text about "tool_choice": "none".'))
        post(server.http, CHAT, **chat("declined", tool_choice="none"))
        assert call(server.http, CHAT, chat("Hi", mm_processor_kwargs={"a": 1})).status == 400
        assert not engine.requests_with("A text") and engine.requests_with("declined")
        assert count(server, "forwarded") == 2


def test_other_files_are_not_answered_from(folder, engine, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "merges.txt").write_text("a b")
    with Server(other, "--upstream", engine.url) as server:
        assert "merges.txt" in server.logged("all of this model's bodies")[0]["reason"]
        assert post(server.http, "/tokenize", prompt="mine")["tokens"] and engine.requests_with("mine")
        assert call(server.http, FINGERPRINT).value == call(engine.renderer.http, FINGERPRINT).value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-model-len", "500"], "--max-model-len contradicts the engine, which has 600"),
        (["--upstream", "http://user:hunter2@127.0.0.1:1"], "with no user, password or query"),
    ],
)
def test_a_wrong_flag_stops_start_up(folder, engine, flags, message):
    addresses = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    done = tokend("serve", folder, "--upstream", engine.url, *flags, *addresses)
    assert done.returncode and message in done.stderr and "hunter2" not in done.stderr


def test_tls_with_a_client_certificate(folder, renderer, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("tokend").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    with MockEngine(renderer, context) as engine:
        with Server(folder, "--upstream", engine.url, "--upstream-tls-cert", own) as server:
            assert server.get("/readyz")[0] == 503 and "TLS with the engine failed" in server.output
        with Server(
            folder, "--upstream", engine.url, "--upstream-tls-cert", own, "--upstream-tls-ca", ca
        ) as server:
            assert server.get("/readyz")[0] == 200
