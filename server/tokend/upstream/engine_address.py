"""Where an engine is, and how it is called. Each field of `Forwarding` is also a flag of `tokend serve`."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tokend.errors import StartupError
from tokend.scheduling.limits import flag


@dataclass(frozen=True, slots=True)
class Forwarding:
    upstream_check_rate: float = flag(0.001, "Share of local answers compared with the engine's; 0: none.", 0)
    upstream_timeout: float = flag(30.0, "Seconds for the engine to answer.")
    upstream_calls: int = flag(256, "Forwarded calls at once, per worker and model; one caller gets half.")
    upstream_poll_interval: float = flag(5.0, "Seconds between looks at the engine's settings.", 0)


@dataclass(frozen=True)
class EngineAddress:
    # With no trailing slash.
    url: str
    forwarding: Forwarding
    token: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None


def checked_url(text: str) -> str:
    """OpenAI's clients are given a URL that ends in /v1, so that is taken too."""
    try:
        url = urlsplit(text)
        is_plain = url.port != 0 and url.hostname and not (url.query or url.fragment or "@" in url.netloc)
    except ValueError:
        is_plain = False
    if not is_plain or url.scheme not in ("http", "https"):
        # Not quoted, since it may hold a password.
        raise StartupError(
            "--upstream takes a URL such as http://engine:8000, with no user, password or query; "
            "put a key in TOKEND_UPSTREAM_TOKEN"
        )
    return text.rstrip("/").removesuffix("/v1")


def client_tls(ca: Path | None, certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    if key and not certificate:
        raise StartupError("--upstream-tls-key needs --upstream-tls-cert; give that too")
    try:
        context = ssl.create_default_context(cafile=ca)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartupError(
            f"cannot use the --upstream-tls files ({error}); give PEM files, and a key with no password"
        ) from None
    return context
