"""The flags of every command that calls a running server."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from tokend.cli.option_types import FILE, Command, read_token
from tokend_client import Client, Tls

_FLAGS = [
    click.option(
        "--address", "-a", default="127.0.0.1:50051", metavar="ADDR", help="The server's gRPC address."
    ),
    click.option(
        "--model", "-m", metavar="NAME", show_default="the server's first", help="The model to use."
    ),
    click.option(
        "--timeout", type=click.FloatRange(0), default=30.0, metavar="SECONDS", help="For each call."
    ),
    click.option("--token-file", type=FILE, help="The bearer token. TOKEND_TOKEN can hold it instead."),
    click.option("--tls", is_flag=True, help="Connect with TLS. The next four imply it."),
    click.option("--tls-ca", type=FILE, help="The CA that signed the server's certificate."),
    click.option("--tls-client-cert", type=FILE, help="A certificate for mutual TLS."),
    click.option("--tls-client-key", type=FILE, help="Its private key."),
    click.option(
        "--tls-server-name", metavar="NAME", help="The name on the certificate, if not the address's host."
    ),
]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")


def server_flags(command: Command) -> Command:
    for add_flag in reversed(_FLAGS):
        command = add_flag(command)
    return command


@contextlib.contextmanager
def connect(flags: dict[str, Any]) -> Iterator[Client]:
    tls = [flags[f"tls_{name}"] for name in ("ca", "client_cert", "client_key", "server_name")]
    with Client(
        flags["address"],
        model=flags["model"],
        timeout=flags["timeout"],
        token=read_token(flags["token_file"]),
        tls=Tls(*tls) if flags["tls"] or any(tls) else None,
        # A person is waiting, and would rather hear at once that nothing runs there.
        retries=5,
        connections=1,
    ) as client:
        yield client
