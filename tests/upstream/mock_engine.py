"""An engine on loopback. A tokend with vLLM's flags writes its replies, and a test may replace any."""

import http.client
import json
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        engine, data = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        if engine.is_down:
            self.close_connection = True
            return
        request = SimpleNamespace(
            path=self.path, headers=self.headers, data=data, body=json.loads(data or "{}")
        )
        engine.seen.append(request)
        status, reply = engine.intercept(request) or engine.render(request)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.send_header("location", f"{engine.url}/elsewhere")
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass


class MockEngine(ThreadingHTTPServer):
    def __init__(self, renderer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.renderer, self.seen, self.is_down = renderer, [], False
        # Gives a status and a reply, or None.
        self.intercept = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def render(self, request):
        with closing(http.client.HTTPConnection(self.renderer.http, timeout=30)) as connection:
            connection.request("POST" if request.data else "GET", request.path, request.data or None)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def requests_with(self, word):
        return [request for request in self.seen if word.encode() in request.data]

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.is_down = True
        self.shutdown()
        self.server_close()
