"""Compares RemoteTokenizer with `transformers`, call by call and inside code that takes a tokenizer."""

import os
import subprocess
import sys
from pathlib import Path

import click
from huggingface_hub import snapshot_download

from conformance import engine
from conformance.suites import BUILD, MissingModel, folder_of
from harness.server import Server

_ROOT = Path(__file__).parents[2]
_GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--count", type=click.IntRange(50), default=1000, show_default=True, help="Calls a model.")
def main(models: tuple[str, ...], count: int) -> None:
    python, langchain = f"{engine.environment()}/bin/python", BUILD / "langchain"
    if not langchain.exists():
        engine.install(langchain, "langchain-text-splitters==1.2.0")
    try:
        sources = [f"{name}={folder_of(name)}" for name in models or ("gemma4", "qwen3", "gptoss")]
    except MissingModel as error:
        raise click.ClickException(f"{error}; provide it, or name the other models") from None
    sources.append(f"smollm2={snapshot_download(_GENERATOR, allow_patterns=['*.json', 'model.safetensors'])}")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [_ROOT, _ROOT / "client", langchain]))}
    with Server(*sources) as server:
        command = [python, "-m", "conformance.hf.uses", server.address, str(count), *sources]
        sys.exit(subprocess.call(command, env=os.environ | variables))


main()
