"""The `tokend` command."""

import importlib
import logging
import os
import sys

import click

from tokend.errors import StartupError

# Loaded on demand: the client commands start quickly because they never import the backends.
_MODULES = {
    "serve": "serve",
    "encode": "tokenize",
    "decode": "tokenize",
    "count": "tokenize",
    "info": "info",
    "synth": "synth",
    "verify": "verify.command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"tokend.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        for option in command.params:
            if isinstance(option, click.Option) and option.envvar is None:
                option.envvar = "TOKEND_" + max(option.opts, key=len).lstrip("-").replace("-", "_").upper()
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Looked up, not imported: only some commands pay for loading gRPC.
            client = sys.modules.get("tokend_client")
            if isinstance(error, StartupError) or (client and isinstance(error, client.TokendError)):
                raise click.ClickException(str(error)) from None
            raise


@click.group(
    cls=_Commands,
    context_settings={"show_default": True, "max_content_width": 120, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tokend")
def tokend() -> None:
    """A tokenization service for LLM frontends.

    Every flag also reads a variable: --max-queue-ms is TOKEND_MAX_QUEUE_MS.
    """


def main() -> None:
    # Before anything is imported. NumPy's BLAS would start threads in a process that has yet to fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.basicConfig(format="warning: %(message)s")  # `serve` replaces it.
    tokend(prog_name="tokend")
