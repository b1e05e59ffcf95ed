"""Compares whole render replies and the render fingerprint with vLLM's, for a tokend that has no upstream."""

import json
import shutil
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import click

from conformance.answers import digest
from conformance.cases import Case
from conformance.replies_cases import generation_request
from conformance.suites import DATE, folder_of
from conformance.upstream_engine import Outcome, contrast, fingerprint, outcomes, relaunch, relaunchable
from harness.server import Server
from tokend.text.prompts.sampling.tool_parsers import TOOL_PARSERS

RECORDING = Path(__file__).with_suffix(".txt")
_NAME = "model"


@dataclass(frozen=True)
class Setup:
    name: str
    model: str
    # Both servers get these. {folder} stands for the model's.
    flags: Sequence[str] = ()
    files: dict[str, str] = field(default_factory=dict)
    count: int = 250

    def cases(self) -> list[Case]:
        return [generation_request(Random(f"{self.name} {index}")) for index in range(self.count)]

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as parent:
            folder = shutil.copytree(folder_of(self.model), Path(parent, _NAME))
            for name, text in self.files.items():
                (folder / name).write_bytes(text.encode())
            yield folder

    def flags_for(self, folder: Path) -> list[str]:
        return [flag.replace("{folder}", str(folder)) for flag in self.flags]

    def start_tokend(self, folder: Path) -> Server:
        return Server(folder, *self.flags_for(folder), "--system-start-date", DATE)


def _parsers(tools: str, reasoning: str = "") -> list[str]:
    return [f"--tool-call-parser={tools}", *[f"--reasoning-parser={reasoning}"] * bool(reasoning)]


_DEFAULTS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 40}
_GREEDY = {"temperature": 0, "top_p": 0.5, "repetition_penalty": 1.05, "skip_special_tokens": False}
_IN_CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
SETUPS = [
    Setup("no_parser", "demo", files={"config.json": json.dumps(_IN_CONFIG | {"repetition_penalty": 1.1})}),
    Setup(
        "hermes",
        "demo",
        [
            *_parsers("hermes"),
            "--max-model-len=2500",
            "--chat-template={folder}/own.txt",
            '--default-chat-template-kwargs={"enable_thinking": true, "\u00e9": 1e-7}',
        ],
        {"generation_config.json": json.dumps(_DEFAULTS), "own.txt": "{{ messages[-1].content }}\r\n."},
        count=700,
    ),
    Setup("qwen3", "qwen3", _parsers("hermes", "qwen3")),
    Setup(
        "qwen3_coder",
        "qwen3",
        _parsers("qwen3_coder", "deepseek_r1"),
        {"generation_config.json": json.dumps(_GREEDY)},
        count=150,
    ),
    Setup("gemma4", "gemma4", _parsers("gemma4", "gemma4")),
    Setup("gptoss", "gptoss", _parsers("openai")),
    Setup("gptoss_no_parser", "gptoss", count=100),
    Setup("deepseek4", "deepseek4", _parsers("deepseek_v4", "deepseek_v4"), count=150),
    Setup("deepseek41", "deepseek4", _parsers("deepseek_v41", "deepseek_v41"), count=100),
]
SETUPS += [
    Setup(parser, "demo", _parsers(parser), count=40)
    for parser in TOOL_PARSERS
    if not any(_parsers(parser)[0] in setup.flags for setup in SETUPS)
]


def summary(outcome: Outcome) -> str:
    status, reply = outcome
    return _short_digest(reply) if status == 200 else str(status)


def _short_digest(value: Any) -> str:
    """The order of keys does not count, and 1.0 is 1."""
    return digest(json.loads(json.dumps(value, sort_keys=True), parse_int=float))[:8]


def is_left_out(outcome: Outcome) -> bool:
    """Such a reply claims only its ids, which the other suites compare."""
    status, reply = outcome
    return status == 200 and "sampling_params" not in (reply[0] if isinstance(reply, list) else reply)


def answers(address: str, cases: Sequence[Case]) -> list[Outcome]:
    """The fingerprint, and then a reply for each case."""
    return [(200, fingerprint(address) | {"sampling_params": None}), *outcomes(address, _NAME, cases)]


def recorded() -> dict[str, list[str]]:
    """For each setup, a hash of its cases and then the summaries of vLLM's answers."""
    blocks = [block.split() for block in RECORDING.read_text().split("\n\n")] if RECORDING.exists() else []
    return {name: rest for name, *rest in blocks}


@click.command(help=__doc__)
@click.argument("names", metavar="[SETUP]...", nargs=-1)
@click.option("--record", is_flag=True, help="Rewrite the recording that the tests replay.")
@click.option("--vllm", metavar="HOST:PORT", help="A vLLM that is running with upstream_relaunch.py.")
def main(names: tuple[str, ...], record: bool, vllm: str | None) -> None:
    recording, failures = recorded(), 0
    with relaunchable(vllm) as address:
        for setup in [each for each in SETUPS if each.name in names or not names]:
            cases = setup.cases()
            with setup.folder() as folder, setup.start_tokend(folder) as server:
                has_tool_parser = any("tool-call-parser" in flag for flag in setup.flags)
                flags = [*setup.flags_for(folder), *["--enable-auto-tool-choice"] * has_tool_parser]
                relaunch(address, folder, [*flags, "--served-model-name", _NAME])
                theirs, ours = answers(address, cases), answers(server.http, cases)
            recording[setup.name] = [digest(cases)[:8], *map(summary, theirs)]
            claimed = [index for index, outcome in enumerate(ours) if not is_left_out(outcome)]
            wrong = [index for index in claimed if ours[index] != theirs[index]]
            for index in wrong[:6]:
                click.echo(f"  {['the fingerprint', *cases][index]}")
                click.echo(
                    "\n".join(f"    {line}" for line in islice(contrast(ours[index], theirs[index]), 3))
                )
            click.echo(
                f"{setup.name}: {len(claimed) - len(wrong)} of {len(claimed)} are the same; "
                f"{len(ours) - len(claimed)} more leave sampling_params out"
            )
            failures += len(wrong)
    if record:
        blocks = [textwrap.fill(" ".join([name, *rest]), 110) for name, rest in recording.items()]
        RECORDING.write_text("\n\n".join(blocks) + "\n")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
