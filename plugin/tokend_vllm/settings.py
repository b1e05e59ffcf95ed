"""The plugin's environment variables. Those for the connection are the `tokend` command's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokend_client.channels import Tls
from tokend_client.client import Client

_TLS_VARIABLES = (
    "TOKEND_TLS_CA",
    "TOKEND_TLS_CLIENT_CERT",
    "TOKEND_TLS_CLIENT_KEY",
    "TOKEND_TLS_SERVER_NAME",
)


@dataclass(frozen=True)
class Settings:
    address: str = "127.0.0.1:50051"
    model: str | None = None
    # A call to tokend costs about as much as tokenizing a quarter of this.
    min_chars: int = 2048
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        get = environment.get
        min_chars = get("TOKEND_MIN_CHARS") or str(cls.min_chars)
        if not min_chars.isdecimal():
            raise ValueError(f"TOKEND_MIN_CHARS is {min_chars!r}; give a number of characters, such as 2048")
        token_file, tls = get("TOKEND_TOKEN_FILE"), [get(name) or None for name in _TLS_VARIABLES]
        token = Path(token_file).read_text("utf-8-sig") if token_file else get("TOKEND_TOKEN", "")
        wants_tls = any(tls) or get("TOKEND_TLS", "").lower() in ("1", "true", "t", "yes", "y", "on")
        return cls(
            get("TOKEND_ADDRESS") or cls.address,
            get("TOKEND_MODEL") or None,
            int(min_chars),
            token.strip() or None,
            Tls(*tls) if wants_tls else None,
        )

    def client(
        self, model: str | None = None, fingerprint: str | None = None, connections: int | None = None
    ) -> Client:
        return Client(
            self.address,
            model=model,
            fingerprint=fingerprint,
            token=self.token,
            tls=self.tls,
            connections=connections,
            timeout=5.0,
            # The first two do not wait, and get past a worker that is being replaced.
            retries=2,
            # vLLM has a few threads, too few to gain from a shared stream.
            coalesce=False,
        )
