"""`python -m loadtest.run [SOURCE...] [flags]`: starts a server, and runs locust against it."""

import argparse
import itertools
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trustme

from harness.server import Server
from loadtest.swarm.flags import add_flags

_ROOT = Path(__file__).parent.parent
_LOCUST = [sys.executable, "-m", "locust", "--locustfile", str(_ROOT / "loadtest" / "locustfile.py")]
# Flags given later override these.
_DEFAULTS = ["--users", "16", "--spawn-rate", "100", "--stop-timeout", "30"]
# Locust would otherwise listen on every interface.
_LOOPBACK = ["--web-host", "127.0.0.1", "--master-bind-host", "127.0.0.1"]
_HEADLESS = ["--headless", "--only-summary", "--run-time", "30s"]
_SERVER_NAME = "localhost"


def _parser() -> argparse.ArgumentParser:
    scenario = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
    add_flags(scenario.add_argument_group("other flags go to locust, which has its own --help and these"))
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.run",
        usage="%(prog)s [SOURCE...] [flags]",
        description="Serves the sources, and runs locust against the first (by default the demo tokenizer).",
        epilog=scenario.format_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--server-workers", type=int, default=1, metavar="N", help="Default: 1.")
    parser.add_argument("--server-args", default="", metavar="'FLAGS'", help="More flags for `tokend serve`.")
    parser.add_argument("--secure", action="store_true", help="Use TLS and a token, both made for the run.")
    parser.add_argument("--web", action="store_true", help="Serve locust's web UI, and run until Ctrl-C.")
    parser.add_argument(
        "--html", type=Path, default=_ROOT / "build" / "loadtest.html", metavar="FILE", help="The report."
    )
    return parser


def main(arguments: list[str]) -> int:
    sources = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    options, for_locust = _parser().parse_known_args(arguments[len(sources) :])
    for_server = shlex.split(options.server_args)
    with tempfile.TemporaryDirectory() as folder:
        if options.secure:
            ca, pem, token = _write_secrets(Path(folder))
            for_server += ["--tls-cert", pem, "--tls-key", pem, "--token-file", token]
            for_locust += ["--tls-ca", ca, "--tls-server-name", _SERVER_NAME, "--token-file", token]
        return _run(sources or ["demo"], options, for_server, for_locust)


def _write_secrets(folder: Path) -> list[str]:
    """The files of a CA, of the server's key and certificate, and of a token."""
    authority = trustme.CA()
    contents = {
        "ca.pem": authority.cert_pem.bytes(),
        "server.pem": authority.issue_cert(_SERVER_NAME).private_key_and_cert_chain_pem.bytes(),
        "token": secrets.token_urlsafe().encode(),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in contents]


def _run(
    sources: list[str], options: argparse.Namespace, for_server: list[str], for_locust: list[str]
) -> int:
    options.html.parent.mkdir(parents=True, exist_ok=True)
    options.html.unlink(missing_ok=True)
    try:
        # In a session of its own, so that Ctrl-C stops locust first and its last calls do not fail.
        server = Server(*sources, *for_server, workers=options.server_workers, start_new_session=True)
    except RuntimeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    with server:
        target = ["--host", server.address, "--source", sources[0], "--html", str(options.html)]
        target += ["--server-pid", str(server.process.pid)]
        command = [
            *_LOCUST,
            *_DEFAULTS,
            *_LOOPBACK,
            *([] if options.web else _HEADLESS),
            *target,
            *for_locust,
        ]
        path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as locust:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to locust too.
            for number in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: locust.terminate())
    if options.html.exists():
        print(f"The report is in {options.html}")
    return locust.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
