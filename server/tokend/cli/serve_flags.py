"""The flags of `tokend serve`, under the headings of its help and of docs/configuration.md."""

from typing import get_args

from click import Choice, IntRange, Option

from tokend.cli.option_types import FILE, Listed, file_mode, flags_of, json_object
from tokend.process.settings import Lifecycle
from tokend.process.worker import GrpcServerName
from tokend.scheduling.limits import Limits, Tuning
from tokend.text.backends.choice import BackendChoice
from tokend.text.render_settings import ContentFormatChoice
from tokend.upstream.engine_address import Forwarding

GROUPS = {
    "Models": [
        Option(
            ["--alias"],
            type=Listed(),
            multiple=True,
            metavar="[NAME=]ALIAS",
            help="Another name, such as a LoRA adapter's; repeatable.",
        ),
        Option(
            ["--like-transformers/--no-like-transformers"],
            default=True,
            help="Engines rebuild most tokenizers; --no-like-transformers takes tokenizer.json as written.",
        ),
        Option(
            ["--max-model-len"],
            type=Listed(),
            multiple=True,
            metavar="[NAME=]N",
            show_default="as vLLM derives it",
            help="The context length; refuses longer prompts.",
        ),
        Option(["--engine"], type=Choice(get_args(BackendChoice)), default="auto", help="Force a backend."),
        Option(
            ["--chat-template"],
            type=Listed(),
            multiple=True,
            metavar="[NAME=]FILE",
            help="Replaces one model's template, or all; repeatable.",
        ),
        Option(["--escape-content"], is_flag=True, help="Escape chat content by default."),
    ],
    "Upstream": [
        Option(
            ["--upstream"],
            type=Listed(),
            multiple=True,
            metavar="[NAME=]URL",
            help="The model's vLLM: take its settings, forward the rest; repeatable.",
        ),
        *flags_of(Forwarding),
        Option(["--upstream-token-file"], type=FILE, help="Its API key, or TOKEND_UPSTREAM_TOKEN."),
        Option(["--upstream-tls-ca"], type=FILE, help="Trust this CA, not the system's."),
        Option(["--upstream-tls-cert"], type=FILE, help="PEM client certificate."),
        Option(["--upstream-tls-key"], type=FILE, help="Its PEM private key."),
    ],
    "Request bodies": [
        Option(["--tool-call-parser"], metavar="NAME", help="As in vLLM, for render replies."),
        Option(["--reasoning-parser"], metavar="NAME", help="As in vLLM, for render replies."),
        Option(
            ["--default-chat-template-kwargs"],
            type=json_object('{"enable_thinking": false}'),
            metavar="JSON",
            help="Default template arguments, as in vLLM.",
        ),
        Option(
            ["--chat-template-content-format"],
            type=Choice(get_args(ContentFormatChoice)),
            default="auto",
            help="Content as a string or as parts.",
        ),
        Option(
            ["--system-start-date"],
            metavar="DATE",
            show_default="today",
            help="gpt-oss's date, like VLLM_SYSTEM_START_DATE.",
        ),
    ],
    "Images": [
        Option(
            ["--mm-processor-kwargs"],
            type=json_object('{"max_pixels": 1003520}'),
            metavar="JSON",
            help="Default image processor arguments.",
        ),
        Option(
            ["--mm-hash-model"],
            type=Listed(),
            multiple=True,
            metavar="[NAME=]MODEL",
            show_default="NAME, or else SOURCE",
            help="vLLM's model argument, for image hashes; repeatable.",
        ),
    ],
    "Addresses": [
        Option(
            ["--listen"],
            type=Listed(),
            multiple=True,
            default=["127.0.0.1:50051"],
            metavar="ADDR",
            help="For gRPC; repeatable.",
        ),
        Option(["--http"], default="127.0.0.1:8080", metavar="ADDR", help="For routes, health and metrics."),
        Option(["--monitor"], metavar="ADDR", help="Only health and metrics, without TLS."),
        Option(
            ["--grpc-server"],
            type=Choice(get_args(GrpcServerName)),
            default="nghttp2",
            help="grpcio is the slower fallback.",
        ),
        Option(["--socket-mode"], type=file_mode, default="660", metavar="MODE", help="For unix sockets."),
    ],
    "Processes": [
        Option(
            ["--workers"],
            type=IntRange(1, 1024),
            metavar="N",
            show_default="one per CPU",
            help="Worker processes.",
        ),
        *flags_of(Lifecycle),
    ],
    "Limits": flags_of(Limits),
    "Batching and caching": flags_of(Tuning),
    "Access": [
        Option(["--tls-cert"], type=FILE, help="PEM certificate chain, for gRPC and HTTP."),
        Option(["--tls-key"], type=FILE, help="Its PEM private key."),
        Option(["--tls-client-ca"], type=FILE, help="Require client certificates from this CA."),
        Option(["--token-file"], type=FILE, help="Require this bearer token, or TOKEND_TOKEN."),
    ],
    "Logs": [
        Option(["--log-level"], type=Choice(["debug", "info", "warning", "error"]), default="info"),
        Option(
            ["--log-format"],
            type=Choice(["auto", "json", "text"]),
            default="auto",
            help="auto is text on a terminal.",
        ),
        Option(["--log-requests"], is_flag=True, help="Log successes too, never their text."),
    ],
}

# What `--help` shows. `--help-all` has the rest.
COMMON = (
    "listen", "http", "workers", "upstream", "alias", "max_model_len", "chat_template",
    "escape_content", "tls_cert", "tls_key", "token_file", "watch_interval",
)  # fmt: skip

_AS_AN_ARGUMENT = "give the model as an argument: tokend serve [NAME=]SOURCE"
_AS_AN_ADDRESS = "write --listen HOST:PORT for gRPC, or --http HOST:PORT"

# Flags that people bring from other servers and from tokend's other commands.
HINTS = {
    **dict.fromkeys(
        ["--model", "-m", "--models", "--model-id", "--model-path", "--source", "--tokenizer"],
        _AS_AN_ARGUMENT,
    ),
    **dict.fromkeys(["--host", "--port", "--address"], _AS_AN_ADDRESS),
    "--served-model-name": "name a model in its argument: tokend serve NAME=SOURCE",
    "--lora-modules": "give each adapter's name with --alias",
    "--revision": "add it to the Hub id: tokend serve ORG/MODEL@REVISION",
    **dict.fromkeys(["--api-key", "--token"], "put the token in TOKEND_TOKEN, or in a file for --token-file"),
}
