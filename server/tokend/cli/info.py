"""`tokend info`."""

import dataclasses
import json
from typing import Any

import click

from tokend.cli.connect import connect, json_flag, server_flags


@click.command(short_help="Describe a running server.")
@json_flag
@server_flags
def info(as_json: bool, **flags: Any) -> None:
    """Print a running server's models and limits."""
    with connect(flags) as client:
        server = client.info()
    models = [model for model in server.models if flags["model"] in (None, model.name, *model.aliases)]
    if not models:
        names = ", ".join(model.name for model in server.models)
        raise click.ClickException(f"the model {flags['model']!r} is not served here; choose from: {names}")
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(dataclasses.replace(server, models=models))))
        return
    click.echo(f"tokend {server.version} at {flags['address']}, workers: {server.workers}")
    for model in models:
        rows = {
            "vocabulary": model.vocab_size,
            "engine": f"{model.engine} ({model.engine_reason})",
            "fingerprint": model.fingerprint,
            "chat template": "yes" if model.has_chat_template else "no",
            "uses tools": "yes" if model.uses_tools else "no",
            "images": "yes" if model.serves_images else "no",
            "context length": model.max_length or "not stated",
            **({"aliases": ", ".join(model.aliases)} if model.aliases else {}),
            **model.special_ids,
        }
        _print_section(model.name, rows)
        for warning in model.warnings:
            click.secho(f"  {'warning':<20} {warning}", fg="yellow")
    _print_section("limits", server.limits)


def _print_section(title: str, rows: dict[str, Any]) -> None:
    click.secho(f"\n{title}", bold=True)
    for name, value in rows.items():
        click.echo(f"  {name:<20} {value}")
