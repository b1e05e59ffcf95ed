import asyncio
import contextlib
import signal
import ssl
import stat
import time
import urllib.request

import grpc
import pytest
import trustme

from tests.raw_grpc import call, channel, pb, refusal, stream
from tests.serving import Server, tokend, wait_until
from tests.transport.http import calling
from tokend_client import AsyncClient, InvalidArgument, ModelNotFound, Tls, Unauthenticated, Unavailable

TOKEN = "s3cret-t0ken"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def test_tls(pem):
    with Server("--tls-cert", pem / "server", "--tls-key", pem / "server.key") as server:
        with server.client(tls=Tls(pem / "ca")) as client:
            assert client.count("a") == 2
        with server.client(retries=0) as client, pytest.raises(Unavailable):
            client.count("a")
        context = ssl.create_default_context(cafile=pem / "ca")
        assert urllib.request.urlopen(f"https://{server.http}/readyz", context=context).status == 200
        assert tokend("count", "-a", server.address, "--tls-ca", pem / "ca", "a").stdout == "2\n"


def test_tls_on_a_unix_socket(pem, tmp_path):
    flags = ["--tls-cert", pem / "server", "--tls-key", pem / "server.key", "--listen", f"unix:{tmp_path}/s"]
    with Server(*flags) as server:
        count = ["count", "a", "-a", server.address, "--tls-ca", pem / "ca", "--tls-server-name"]
        assert tokend(*count, "127.0.0.1").stdout == "2\n"
        assert tokend(*count, "other.test").returncode == 1


def test_mutual_tls_leaves_the_monitor_open(pem):
    flags = ["--tls-cert", pem / "server", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "ca"]
    with Server(*flags, "--monitor", "127.0.0.1:0") as server:
        with server.client(tls=Tls(pem / "ca", pem / "client", pem / "client.key")) as client:
            assert client.count("a") == 2
        for tls in (Tls(pem / "ca"), Tls(pem / "ca", pem / "stranger", pem / "stranger.key")):
            with server.client(tls=tls, retries=0) as client, pytest.raises(Unavailable):
                client.count("a")
        assert server.metric("tokend_requests_total", method="Encode") == 1


def test_unusable_tls_files_stop_start_up(pem):
    for flags in (["--tls-key", pem / "client.key"], []):
        done = tokend("serve", "--tls-cert", pem / "server", *flags)
        assert done.returncode == 1 and "--tls-key" in done.stderr and done.stderr.count("\n") == 1


def test_bearer_token(tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n\r\n".encode())
    with Server("--token-file", tmp_path / "token", "--log-requests") as server:

        async def use(token):
            async with AsyncClient(server.address, token=token) as client:
                calls = [
                    client.count("a"),
                    client.count("a"),
                    client.count("a"),
                    client.decode_stream(),
                    client.info(),
                ]
                return await asyncio.gather(*calls, return_exceptions=True)

        assert not any(isinstance(result, Exception) for result in asyncio.run(use(TOKEN)))
        for wrong in (None, TOKEN[:-1], TOKEN + "x"):
            assert {type(result) for result in asyncio.run(use(wrong))} == {Unauthenticated}
        with channel(server.address) as connection:
            assert connection.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
        assert server.metric("tokend_requests_total", status="UNAUTHENTICATED") >= 15
        assert tokend("count", "-a", server.address, "a", env={"TOKEND_TOKEN": TOKEN}).stdout == "2\n"
    assert TOKEN[:-1] not in server.output


def test_tokens_rotate_and_come_in_either_header(tmp_path):
    def accepted():
        found = []
        for token in ("old", "new"):
            ways = [{"x-api-key": token}, {"authorization": f"Bearer {token}"}]
            ways.append({"x-api-key": token, "authorization": "Bearer other"})
            [status] = {calling.call(server.http, "/v1/models", None, way).status for way in ways}
            with contextlib.suppress(grpc.RpcError):
                call(server, "GetInfo", b"", metadata=[("x-api-key", f" {token} ")])
                found.append(token)
            assert status == (200 if token in found else 401)
        return found

    (file := tmp_path / "tokens").write_text("old\n")
    with Server("--token-file", file) as server:
        assert accepted() == ["old"]
        for reloads, tokens in enumerate([["old", "new"], ["new"]], 1):
            file.write_text("\r\n\r\n".join(tokens))
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda reloads=reloads: server.metric("tokend_reloads_total", result="ok") == reloads)
            assert accepted() == tokens


def test_an_empty_token_is_not_taken_for_none():
    done = tokend("serve", env={"TOKEND_TOKEN": ""})
    assert done.returncode == 1 and "TOKEND_TOKEN" in done.stderr


def test_socket_mode(tmp_path):
    flags = ["--listen", f"unix:{tmp_path}/grpc", "--http", f"unix:{tmp_path}/http", "--socket-mode", "600"]
    with Server(*flags, workers=2):
        modes = {
            path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir() if path.is_socket()
        }
    assert modes.items() >= dict.fromkeys(["grpc", "grpc.0", "grpc.1", "http"], 0o600).items()


def test_only_an_unguarded_public_address_gets_a_warning(demo_server):
    assert not demo_server.logged("listening beyond loopback")
    for env, warnings in (({}, 1), ({"TOKEND_TOKEN": TOKEN}, 0)):
        with Server("--listen", "0.0.0.0:0", env=env) as server:
            assert len(server.logged("listening beyond loopback")) == warnings


def test_logs_carry_ids_and_never_text():
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    with Server("--log-requests", "--log-level", "debug") as server, server.client() as client:
        client.encode("PRIVATE", request_id="first")
        with pytest.raises(ModelNotFound):
            client.encode("PRIVATE", model="PRIVATE", request_id="second")
        with pytest.raises(InvalidArgument):
            client.encode_chat([{"role": "PRIVATE", "content": [{"type": "PRIVATE"}]}])
        call(server, "Encode", pb.EncodeRequest(text="PRIVATE"), metadata=[("traceparent", trace)])
        refusal(server, "Encode", b"\xffPRIVATE")
        with stream(server, "EncodeStream") as (send, replies):
            send(pb.EncodeStreamRequest(requests=[{"encode": {"text": "PRIVATE"}, "request_id": "third\n"}]))
            next(replies)
        assert "PRIVATE" not in server.get("/metrics")[1]
        wait_until(lambda: "third" in server.output)
    by_id = {
        line.get("request_id") or line.get("traceparent"): line["status"] for line in server.logged("request")
    }
    assert by_id.items() >= {"first": "OK", "second": "NOT_FOUND", "third\n": "OK", trace: "OK"}.items()
    assert "PRIVATE" not in server.output
    assert len(server.logs) == server.output.count("\n")


def test_an_idle_client_may_ping_as_often_as_it_likes(demo_server):
    """gRPC's default is to hang up at the third ping."""
    pings = {"keepalive_time_ms": 200, "keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    states = []
    with channel(demo_server.address, **pings) as connection:
        grpc.channel_ready_future(connection).result(10)
        connection.subscribe(states.append)
        time.sleep(4.5)
        connection.unsubscribe(states.append)
    assert states == [grpc.ChannelConnectivity.READY]
