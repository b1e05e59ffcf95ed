"""Puts tokend, with only --upstream, in front of a vLLM that has unusual settings, and compares the two.

Every body must get vLLM's status and reply. Unless the engine has flags that tokend lacks, 95% of the text
ones must be answered locally. Setups that share a model share one tokend, which has to follow the engine.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from random import Random

import click

from conformance.cases import Case, any_request, images
from conformance.replies_cases import generation_request
from conformance.suites import folder_of
from conformance.upstream_engine import contrast, fingerprint, outcomes, relaunch, relaunchable
from harness.server import Server, wait_until

_LOCAL_SHARE = 0.95
_NAME = "unusual"


@dataclass(frozen=True)
class EngineSetup:
    name: str
    model: str
    flags: Sequence[str]
    image_chats: images.ImageChats | None = None
    # Whether it is held to the local share. Otherwise that is only reported.
    is_mostly_local: bool = True


def _tools(parser: str) -> list[str]:
    return ["--enable-auto-tool-choice", f"--tool-call-parser={parser}"]


_SAMPLING = '--override-generation-config={"temperature": 0.3, "min_p": 0.1, "max_new_tokens": 77}'
_THINKING_OFF = '--default-chat-template-kwargs={"enable_thinking": false}'
SETUPS = [
    EngineSetup(
        "qwen3",
        "qwen3",
        [*_tools("hermes"), "--reasoning-parser=qwen3", "--max-model-len=9000", _SAMPLING, _THINKING_OFF],
    ),
    EngineSetup(
        "qwen3_restarted",
        "qwen3",
        [
            "--exclude-tools-when-tool-choice-none",
            '--reasoning-effort-map={"xhigh": "none"}',
            "--anthropic-disabled-thinking-effort=low",
            "--trust-request-chat-template",
        ],
        is_mostly_local=False,
    ),
    EngineSetup(
        "gemma4",
        "gemma4",
        [*_tools("gemma4"), "--reasoning-parser=gemma4", "--chat-template-content-format=string", _SAMPLING],
        images.GEMMA4,
    ),
    EngineSetup(
        "qwen3vl",
        "qwen3vl",
        [*_tools("hermes"), '--mm-processor-kwargs={"max_pixels": 200704}', "--max-model-len=20000"],
        images.QWEN_VL,
    ),
    EngineSetup("gptoss", "gptoss", [*_tools("openai"), _SAMPLING]),
    EngineSetup("deepseek4", "deepseek4", [*_tools("deepseek_v4"), "--reasoning-parser=deepseek_v4"]),
]


@click.command(help=__doc__)
@click.argument("names", metavar="[SETUP]...", nargs=-1)
@click.option("--count", default=500, show_default=True, help="Text bodies for each setup.")
@click.option("--vllm", metavar="HOST:PORT", help="A vLLM that is running with upstream_relaunch.py.")
def main(names: tuple[str, ...], count: int, vllm: str | None) -> None:
    chosen, passed = [each for each in SETUPS if each.name in names or not names], []
    with relaunchable(vllm) as address:
        for model, group in groupby(chosen, lambda setup: setup.model):
            first, *later = group
            _relaunch(address, first)
            # With no checks, or a difference would be hidden by the forwarding that it starts.
            upstream = ["--upstream", f"http://{address}", "--upstream-check-rate", "0"]
            with Server(folder_of(model), *upstream) as server:
                passed.append(_compare(first, server, address, count))
                for setup in later:
                    _follow(server, address, setup)
                    passed.append(_compare(setup, server, address, count))
    raise SystemExit(0 if passed and all(passed) else 1)


def _relaunch(address: str, setup: EngineSetup) -> None:
    relaunch(address, folder_of(setup.model), [*setup.flags, "--served-model-name", "first", _NAME])


def _follow(server: Server, address: str, setup: EngineSetup) -> None:
    before = len(server.logged("reloaded"))
    _relaunch(address, setup)
    wait_until(lambda: len(server.logged("reloaded")) > before, 300)


def _compare(setup: EngineSetup, server: Server, address: str, count: int) -> bool:
    def cases(kind: str, make: Callable[[Random], Case], number: int) -> list[Case]:
        return [make(Random(f"{setup.name} {kind} {index}")) for index in range(number)]

    groups = {
        "text": cases("text", any_request, count),
        "sampling": cases("sampling", generation_request, count // 2),
    }
    if setup.image_chats:
        with_images = cases("image", setup.image_chats, count // 10)
        # Every other one asks for no tensors, which tokend can then answer.
        groups["image"] = [
            Case(case.path, case.body | {"mm_payload": "none"}) if index % 2 else case
            for index, case in enumerate(with_images)
        ]
    passes: bool = fingerprint(server.http) == fingerprint(address)
    click.echo(f"{setup.name}: the fingerprints are {'the same' if passes else 'DIFFERENT'}")
    for kind, group in groups.items():
        before = server.metric("tokend_upstream_requests_total", outcome="forwarded")
        pairs = zip(group, outcomes(server.http, _NAME, group), outcomes(address, _NAME, group), strict=True)
        differing = [(case, ours, theirs) for case, ours, theirs in pairs if ours != theirs]
        # An invalid body is refused without asking the engine, which may have crashed on it instead.
        wrong = [
            (case, ours, theirs) for case, ours, theirs in differing if (ours[0], theirs[0]) != (400, 500)
        ]
        if crashes := len(differing) - len(wrong):
            click.echo(f"{setup.name}: {crashes} invalid {kind} bodies get 400, where vLLM fails with 500")
        local = 1 - (server.metric("tokend_upstream_requests_total", outcome="forwarded") - before) / len(
            group
        )
        for case, ours, theirs in wrong[:5]:
            click.echo(f"  {case.path} {json.dumps(case.body):.1500}")
            click.echo("\n".join(f"    {line}" for line in islice(contrast(ours, theirs), 3)))
        same = len(group) - len(differing)
        click.echo(
            f"{setup.name}: {same} of {len(group)} {kind} bodies are the same; {local:.1%} answered locally"
        )
        passes &= not wrong and (kind != "text" or not setup.is_mostly_local or local >= _LOCAL_SHARE)
    return passes


if __name__ == "__main__":
    main()
