"""Replicas on loopback addresses of their own, a DNS name for them, and the shipped proxy."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

from dnslib import QTYPE, RR, A
from dnslib.server import DNSLogger, DNSServer

from tests.serving import Server, wait_until
from tests.tokenizer_files import program

DEPLOY = Path(__file__).parents[2] / "deploy"
NAME = "tokend.test"


def free_ports(count):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(name, *arguments, port, env=None):
    with subprocess.Popen([program(name), *arguments], env=os.environ | (env or {})) as process:
        try:
            wait_until(lambda: process.poll() is not None or listening(port))
            assert process.poll() is None
            yield
        finally:
            process.kill()


class Pool(contextlib.ExitStack):
    """As in a cluster, replicas have the same ports and differ in address. NAME resolves to `members`."""

    def __init__(self):
        super().__init__()
        self.members = []
        self._ports = dict(zip(("listen", "http", "monitor"), free_ports(3), strict=True))
        self._last_host = 10
        dns = DNSServer(self, "127.0.0.1", 0, logger=DNSLogger(logf=lambda _: None))
        dns.start_thread()
        self.callback(dns.server.server_close)
        self.callback(dns.stop)
        self._nameserver = f"127.0.0.1:{dns.server.server_address[1]}"

    def resolve(self, request, _handler):
        reply = request.reply()
        if request.q.qname == NAME and request.q.qtype == QTYPE.A:
            hosts = [member.address.partition(":")[0] for member in self.members]
            reply.add_answer(*(RR(NAME, rdata=A(host)) for host in hosts))
        return reply

    def start_replica(self, *arguments, workers=1):
        self._last_host += 1
        addresses = [f"--{flag}=127.0.0.{self._last_host}:{port}" for flag, port in self._ports.items()]
        return self.enter_context(Server(*arguments, *addresses, workers=workers))

    @property
    def dns_target(self):
        return f"dns://{self._nameserver}/{NAME}:{self._ports['listen']}"

    @contextlib.contextmanager
    def haproxy(self):
        """Gives its gRPC and HTTP addresses."""
        grpc_port, http_port = free_ports(2)
        settings = {
            "PROXY_GRPC": f"127.0.0.1:{grpc_port}",
            "PROXY_HTTP": f"127.0.0.1:{http_port}",
            "POOL_NAMESERVER": self._nameserver,
            "POOL_NAME": NAME,
            "POOL_GRPC_PORT": str(self._ports["listen"]),
            "POOL_HTTP_PORT": str(self._ports["http"]),
            "POOL_MONITOR_PORT": str(self._ports["monitor"]),
        }
        with running("haproxy", "-db", "-f", DEPLOY / "haproxy.cfg", port=grpc_port, env=settings):
            yield settings["PROXY_GRPC"], settings["PROXY_HTTP"]
