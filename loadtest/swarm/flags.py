"""The flags that locustfile.py adds. Locust's own --help ends before it reads that file, so omits them."""

import math
from argparse import ArgumentTypeError
from functools import partial
from typing import Any

from loadtest.swarm.workload import SCENARIOS
from tokend.text.synth.agents import AGENT_BYTES


def _amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a number from 0 up")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a count from 1 up")
    return int(text)


def add_flags(parser: Any, **private_settings: object) -> None:
    """`private_settings` are for the flags that name this machine's files and processes."""

    def add(flag: str, default: object, kind: object, description: str, **more: Any) -> None:
        shown = f" Default: {default}." if default != "" else ""
        # Not in a group of their own, or the web UI would not offer them.
        parser.add_argument(flag, default=default, type=kind, help=description + shown, **more)

    add("--scenario", "mix", str, "What to send.", choices=list(SCENARIOS))
    add("--rate", 0.0, _amount, "Open-loop arrivals a second for each user. 0 means closed-loop.")
    add("--source", "demo", str, "The tokenizer that the server has, to check replies against.")
    add("--model", "", str, "Its name on the server, if it is not the first.")
    add("--corpus", "", str, "A text file to draw prompts from.")
    add("--seed", 0, int, "For the prompts.")
    add("--prompts", 256, _count, "Different short prompts, streams and turns, in each process.")
    add("--long-prompts", 16, _count, "Different long prompts, in each process.")
    add("--short-tokens", 128, _count, "Ids in a short prompt.")
    add("--long-tokens", 32_000, _count, "Ids in a long prompt.")
    add("--agent-tokens", 2000, _count, "Ids in the first turn of a conversation.")
    add("--agent-turns", 16, _count, "Turns in a conversation.")
    add("--agent-turn-tokens", 500, _count, "Ids that each turn adds.")
    add("--coder-bytes", AGENT_BYTES, _count, "The size to which a coding agent's chat grows.")
    add(
        "--history", "fresh", str, "Whether conversations are new to the server.", choices=["fresh", "cached"]
    )
    add("--images", 4, _count, "Photographs in a chat.")
    add("--stream-tokens", 64, _count, "About how many ids a stream decodes.")
    add("--token-interval-ms", 10.0, _amount, "Between the steps of a stream.")
    add("--max-p99-ms", 1000.0, _amount, "Fail if any kind of call has a higher p99.")
    add(
        "--max-error-percent",
        0.0,
        _amount,
        "Fail if more of any kind of call fail. A wrong reply always does.",
    )
    private = partial(parser.add_argument, **private_settings)
    private(
        "--server-pid", type=_count, metavar="PID", help="Of a server on this machine, to report its CPU."
    )
    private("--token-file", metavar="FILE", help="The bearer token. TOKEND_TOKEN can hold it instead.")
    private("--tls", action="store_true", help="Connect with TLS. The next four imply it.")
    private("--tls-ca", metavar="FILE", help="The CA that signed the server's certificate.")
    private("--tls-client-cert", metavar="FILE", help="A certificate for mutual TLS.")
    private("--tls-client-key", metavar="FILE", help="Its private key.")
    private(
        "--tls-server-name", metavar="NAME", help="The name on the certificate, if not the address's host."
    )
