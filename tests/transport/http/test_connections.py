"""Limits, slow callers, access and shutdown."""

import contextlib
import gzip
import http.client
import json
import os
import random
import resource
import select
import signal
import ssl
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from pathlib import Path

import pytest
import trustme

from tests.serving import Server, wait_until
from tests.transport.http.calling import CHAT, call, connect, error_of, head, read_reply, read_to_end, request

MIB = 1 << 20
SHORT = {"prompt": "a"}
# Its reply is more than the kernel's socket buffers take.
WIDE = {"prompt": "1" * 900_000, "return_token_strs": True}
TOKEN, SECRET = "s3cret-t0ken", "confidential"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@contextlib.contextmanager
def serving(*arguments, **settings):
    with Server(*arguments, **settings) as server:
        yield server
    assert not [line for line in server.logs if line["level"] == "error"]
    assert "Warning" not in server.output


@pytest.fixture(scope="module")
def small():
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    flags = ["--max-request-bytes", "1MiB", "--max-inflight-bytes", "2MiB"]
    with serving(*flags, preexec_fn=few_descriptors) as server:
        yield server


@pytest.fixture(scope="module")
def impatient():
    with serving("--http-timeout", 0.6) as server:
        yield server


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server")

    def context(issuer=authority):
        tls = ssl.create_default_context(cafile=folder / "ca")
        if issuer:
            issuer.issue_cert("caller").configure_cert(tls)
        return tls

    flags = [
        "--tls-cert",
        folder / "server",
        "--tls-key",
        folder / "server",
        "--tls-client-ca",
        folder / "ca",
    ]
    return [*flags, "--monitor", "127.0.0.1:0"], context


@pytest.fixture(scope="module")
def guarded(pki):
    with serving(*pki[0], "--http-timeout", 1, "--log-requests", env={"TOKEND_TOKEN": TOKEN}) as server:
        yield server


def held(server):
    return server.metric("tokend_inflight_bytes")


def chunked(body):
    pieces = [body[start : start + 50_000] for start in range(0, len(body), 50_000)]
    framed = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
    return head("/tokenize", {"transfer-encoding": "chunked"}) + framed


def exchange(server, data):
    with connect(server.http) as sock:
        sock.sendall(data)
        return read_reply(sock)


def padded(size):
    return json.dumps(SHORT).encode().ljust(size)


def test_the_size_limit_however_the_body_comes(small):
    for encode in (
        lambda body: request("/tokenize", body),
        chunked,
        lambda body: request("/tokenize", gzip.compress(body), {"content-encoding": "gzip"}),
        lambda body: request("/tokenize", zlib.compress(body), {"content-encoding": "deflate"}),
    ):
        assert exchange(small, encode(padded(MIB))).value["count"] == 2
        for size in (MIB + 1, 12 * MIB):
            assert "--max-request-bytes" in error_of(exchange(small, encode(padded(size))), 413)["message"]
    wait_until(lambda: held(small) == 0)


def test_a_declared_size_is_refused_before_the_body(small):
    with connect(small.http) as sock:
        sock.sendall(head("/tokenize", {"content-length": 1 << 40, "expect": "100-continue"}))
        assert sock.recv(1000).startswith(b"HTTP/1.1 413")


def test_bad_compression(small):
    good = gzip.compress(padded(100))
    for body in (b"plain", good[:-4], good + b"more"):
        reply = call(small.http, "/tokenize", body, {"content-encoding": "gzip"})
        assert "gzip" in error_of(reply)["message"]
    assert "gzip" in error_of(call(small.http, "/tokenize", good, {"content-encoding": "br"}), 415)["message"]


@pytest.mark.parametrize("seed", range(5))
def test_gzip_of_several_members(small, seed):
    rng, body = random.Random(seed), json.dumps({"prompt": "1" * 900_000}).encode()
    cuts = sorted(rng.choice([0, 256 << 10, rng.randrange(len(body))]) for _ in range(4**seed))
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    data = b"".join(gzip.compress(piece, rng.choice([1, 9])) for piece in pieces)
    assert call(small.http, "/tokenize", data, {"content-encoding": "gzip"}).value["count"] == 900_001


def test_a_body_in_tiny_chunks(small):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in padded(200_000))
    data = head("/tokenize", {"transfer-encoding": "chunked"}) + chunks + b"0\r\n\r\n"
    assert exchange(small, data).value["count"] == 2


def test_a_trailing_slash_and_the_date(small):
    for reply in (call(small.http, "/tokenize/", SHORT), call(small.http, "/healthz/?a=b")):
        assert reply.status == 200
        assert abs(parsedate_to_datetime(reply.headers["date"]).timestamp() - time.time()) < 60


@pytest.mark.parametrize(("version", "first"), [(b"1.1", b"100"), (b"1.0", b"200")])
def test_only_http_1_1_is_told_to_continue(small, version, first):
    with connect(small.http) as sock:
        sock.sendall(request("/tokenize", SHORT, {"expect": "100-continue"}).replace(b"1.1", version, 1))
        assert sock.recv(12) == b"HTTP/1.1 " + first


def test_an_unread_reply_is_counted_until_it_is_read(small):
    with connect(small.http, receive_buffer=65536) as sock:
        sock.sendall(request("/tokenize", WIDE))
        wait_until(lambda: held(small) > 4 * MIB)
        assert len(read_reply(sock).value["tokens"]) == 900_001
        wait_until(lambda: held(small) == 0)


def test_headers_are_bounded(small):
    assert call(small.http, "/tokenize", padded(200_000), {"x": "a" * 60_000}).status == 200
    for data in (
        request("/healthz", None, {"x": "a" * 70_000}),
        request("/healthz", None, {f"x{n}": "" for n in range(300)}),
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 70_000,
        chunked(b"{}")[:-2] + b"trailer: " + b"a" * 70_000,
    ):
        with connect(small.http) as sock:
            sock.sendall(data[:200])
            time.sleep(0.05)
            sock.sendall(data[200:])
            assert "headers" in error_of(read_reply(sock), 431)["message"]
    assert "HTTP/1.1" in error_of(exchange(small, b"\x16\x03\x01 hello\r\n\r\n"))["message"]


def test_pipelined_requests_and_offers_of_http2(small):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    requests = [request("/tokenize", {"prompt": "1" * n}, offer if n % 2 else {}) for n in range(1, 6)]
    with connect(small.http) as sock:
        sock.sendall(b"".join(requests) + request("/healthz", None, {"connection": "close"}))
        counts = [reply.partition(b",")[0] for reply in read_to_end(sock).split(b'"count":')[1:]]
    assert counts == [b"2", b"3", b"4", b"5", b"6"]
    with connect(small.http) as sock:
        sock.sendall(request("/healthz") * 500)
        assert read_to_end(sock).count(b"200 OK") < 500


def test_idle_connections_make_room_for_new_ones(small):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(small.http)) for _ in range(100)]
        assert call(small.http, "/healthz").status == 200
        closed = select.select(idle, [], [], 0)[0]
        assert len(closed) >= 100 - 64 and idle[0] in closed and idle[-1] not in closed


def test_slow_callers_time_out(impatient):
    def wait_for_the_end(first, dribble):
        with connect(impatient.http) as sock:
            sock.sendall(first)
            for _ in range(200 if dribble else 0):
                if select.select([sock], [], [], 0.05)[0]:
                    break
                sock.sendall(dribble)
            assert select.select([sock], [], [], 0 if dribble else 10)[0]
            return read_to_end(sock)

    cases = [
        (b"", b""),
        (b"", b"\r\n"),
        (request("/healthz"), b""),
        (b"POST /tokenize HTTP/1.1\r\nx: ", b"a"),
        (head("/tokenize", {"content-length": 10_000}), b" "),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        silent, blank, answered, *dribbled = pool.map(wait_for_the_end, *zip(*cases, strict=True))
    assert silent == blank == b"" and answered.endswith(b"ok\n")
    assert all(reply.startswith(b"HTTP/1.1 408") and b"--http-timeout" in reply for reply in dribbled)
    wait_until(lambda: held(impatient) == 0)


def test_a_caller_who_never_reads_is_dropped(impatient, guarded, pki):
    for server, tls in ((impatient, None), (guarded, pki[1]())):
        with connect(server.http, tls, receive_buffer=4096) as sock:
            sock.sendall(request("/tokenize", WIDE, BEARER))
            wait_until(lambda server=server: held(server) > 4 * MIB)
            wait_until(lambda server=server: held(server) == 0)
            with pytest.raises((OSError, http.client.IncompleteRead)):
                read_reply(sock)


def test_queued_work_outlasts_the_timeout_and_ends_with_its_caller():
    with serving("--http-timeout", 0.4, "--batch-wait-ms", 1500, "--batch-bytes", "8MiB") as server:
        with connect(server.http) as stays, connect(server.http) as leaves:
            stays.sendall(request("/tokenize", SHORT))
            leaves.sendall(request("/tokenize", {"prompt": "a" * 200_000}))
            wait_until(lambda: server.metric("tokend_queued_bytes", lane="long"))
            leaves.close()
            wait_until(lambda: server.metric("tokend_requests_total", status="CANCELLED") == 1)
            assert server.metric("tokend_queued_bytes", lane="long") == 0
            assert read_reply(stays).status == 200
        assert (held(server), server.metric("tokend_text_bytes_total")) == (0, 1)


def test_the_token_guards_all_but_health_and_metrics(guarded, pki):
    tls = pki[1]()
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer é"}):
        for path, body in (("/tokenize", SHORT), ("/v1/models", None)):
            reply = call(guarded.http, path, body, headers, tls)
            assert "Bearer" in error_of(reply, 401)["message"] and reply.headers["www-authenticate"]
    assert call(guarded.http, "/tokenize", SHORT, BEARER, tls).value["count"] == 2
    for path in ("/metrics", "/healthz", "/readyz", "/health"):
        assert call(guarded.http, path, tls=tls).status == call(guarded.monitor, path).status == 200
    assert call(guarded.monitor, "/tokenize", SHORT, BEARER).status == 404


def test_mutual_tls_and_a_handshake_that_never_ends(guarded, pki):
    with connect(guarded.http) as silent:
        for tls in (None, pki[1](issuer=None), pki[1](issuer=trustme.CA())):
            with pytest.raises((OSError, http.client.HTTPException)):
                call(guarded.http, "/healthz", tls=tls)
        assert read_to_end(silent) == b""


def test_logs_have_the_callers_ids_and_none_of_its_text(guarded, pki):
    tls = pki[1]()
    call(guarded.http, f"/{SECRET}?{SECRET}", tls=tls)
    call(guarded.http, CHAT, {"model": SECRET}, BEARER, tls)
    call(guarded.http, "/tokenize", SECRET.encode(), {"authorization": f"Bearer {SECRET}"}, tls)
    with connect(guarded.http, tls) as sock:
        sock.sendall(f"{SECRET}\r\n\r\n".encode())
        assert read_reply(sock).status == 400
    call(
        guarded.http,
        "/tokenize",
        {"prompt": SECRET},
        BEARER | {"x-request-id": "r1", "traceparent": "t1"},
        tls,
    )
    [line] = wait_until(lambda: [line for line in guarded.logs if line.get("request_id") == "r1"])
    assert (line["method"], line["traceparent"], line["status"]) == ("/tokenize", "t1", "OK")
    assert SECRET not in guarded.output and TOKEN not in guarded.output


def test_a_drain_finishes_requests_and_tells_an_idle_caller_in_its_next_reply(pki):
    tls, data = pki[1](), request("/tokenize", SHORT)
    with (
        serving(*pki[0], "--drain-timeout", 100) as server,
        connect(server.http, tls) as idle,
        connect(server.http, tls) as sending,
        connect(server.http, tls, receive_buffer=65536) as reading,
    ):
        sending.sendall(data[:-1])
        reading.sendall(request("/tokenize", WIDE))
        wait_until(lambda: held(server) > 4 * MIB)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(1)
        assert len(read_reply(reading).value["tokens"]) == 900_001
        time.sleep(2)
        for sock, rest in ((sending, data[-1:]), (idle, data), (reading, data)):
            sock.sendall(rest)
            reply = read_reply(sock)
            assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert server.process.wait(20) == 0


def test_a_drain_answers_every_pipelined_request_and_outlasts_a_silent_caller():
    flags = ["--batch-wait-ms", 1000, "--drain-timeout", 100]
    with serving(*flags) as server, connect(server.http) as sock, connect(server.http) as silent:
        sock.sendall(request("/tokenize", SHORT) * 10)
        server.process.send_signal(signal.SIGTERM)
        replies = read_to_end(sock)
        assert (replies.count(b"200 OK"), replies.count(b"connection: close")) == (10, 1)
        assert read_to_end(silent) == b"" and server.process.wait(20) == 0


def test_workers_leave_a_shared_unix_socket_without_dropping_a_request(tmp_path_factory):
    path = Path(tmp_path_factory.mktemp("s"), "http")
    done = threading.Event()

    def keep_calling():
        statuses = []
        while not done.is_set():
            with connect(f"unix:{path}") as sock:
                for _ in range(20):
                    sock.sendall(request("/tokenize", SHORT))
                    statuses.append((reply := read_reply(sock)).status)
                    if reply.headers["connection"] == "close":
                        break
                    time.sleep(0.002)
        return statuses

    with serving("--http", f"unix:{path}", workers=2) as server, ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            for pid in server.worker_pids():
                os.kill(pid, signal.SIGTERM)
                wait_until(lambda pid=pid: pid not in server.worker_pids())
                wait_until(lambda: call(server.http, "/readyz").status == 200)
        finally:
            done.set()
        assert {status for caller in callers for status in caller.result()} == {200}
    assert not path.exists()


def test_each_reply_echoes_its_own_request_id(demo_server):
    sent = [("/tokenize", SHORT), ("/tokenize", b"{"), ("/absent", None), ("/healthz", None)]
    with connect(demo_server.http) as sock:
        sock.sendall(
            b"".join(request(*each, {"X-Request-Id": f"id {n}"}) for n, each in enumerate(sent))
            + request("/tokenize", SHORT, {"connection": "close"})
        )
        replies = read_to_end(sock).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"400", b"404", b"200", b"200"]
    assert all(b"\r\nx-request-id: id %d\r\n" % n in reply for n, reply in enumerate(replies[:-1]))
    assert b"x-request-id" not in replies[-1]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n "])
def test_a_request_id_with_a_line_break_is_refused(demo_server, line_break):
    reply = call(demo_server.http, "/tokenize", SHORT, {"x-request-id": f"a{line_break}other: b"})
    assert reply.status == 400 and not {"other", "x-request-id"} & set(reply.headers)
