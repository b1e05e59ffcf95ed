"""Calls a server's HTTP address, through a client or byte by byte."""

import contextlib
import http.client
import json
import socket
from types import SimpleNamespace

COMPLETION, CHAT = "/v1/completions/render", "/v1/chat/completions/render"
HI = [{"role": "user", "content": "Hi"}]


def connect(address, tls=None, receive_buffer=None):
    is_unix = address.startswith("unix:")
    host, _, port = address.rpartition(":")
    sock = socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET)
    try:
        sock.settimeout(30)
        if receive_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        sock.connect(address.removeprefix("unix:") if is_unix else (host, int(port)))
        return tls.wrap_socket(sock, server_hostname=host) if tls else sock
    except OSError:
        sock.close()
        raise


def head(path, headers, method="POST"):
    lines = [
        f"{method} {path} HTTP/1.1",
        "host: test",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def request(path, body=None, headers=None):
    if body is None:
        return head(path, headers or {}, "GET")
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return (
        head(path, {"content-length": len(body), "content-type": "application/json", **(headers or {})})
        + body
    )


def read_reply(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    body = reply.read()
    value = json.loads(body) if reply.headers["content-type"] == "application/json" else body.decode()
    return SimpleNamespace(status=reply.status, headers=reply.headers, value=value)


def call(address, path, body=None, headers=None, tls=None):
    with connect(address, tls) as sock:
        sock.sendall(request(path, body, headers))
        return read_reply(sock)


def post(address, path, **fields):
    reply = call(address, path, fields)
    assert reply.status == 200, reply.value
    return reply.value


def error_of(reply, status=400):
    assert reply.status == status, reply.value
    error = reply.value["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
    return error


def read_to_end(sock):
    parts = []
    with contextlib.suppress(ConnectionResetError):
        while part := sock.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)
