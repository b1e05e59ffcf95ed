"""One caller against the rest. Beside each of these, a polite caller is served as if it were alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness.server import Server
from loadtest.faults import costly, holders, probes
from loadtest.faults.bystander import plainly, polite_caller
from loadtest.faults.plain_clients import (
    CHAT,
    COMPLETIONS,
    OK,
    TRANSPORTS,
    PlainClient,
    Request,
    Transport,
    ids_of,
    post,
    render,
    rpc,
)
from loadtest.faults.trial import MIB, Trial
from tokend_client.proto import wire_pb2 as wire

_CALL_SLOTS = 16_384
_TOKEN = "for-the-polite-caller"
# The short form divides the sizes of requests by this, and the limits on bytes with them.
_SHRINK = 16


@dataclass
class Turn:
    """The rude caller's turn on one transport. `held` closes when the turn ends."""

    trial: Trial
    server: Server
    transport: Transport
    held: ExitStack
    # Checks that would take the GIL from the polite caller, and so wait until it has stopped.
    checks: list[Callable[[], None]] = field(default_factory=list)

    def size(self, size: int) -> int:
        return size if self.trial.long else size // _SHRINK

    def filling_sizes(self) -> list[int]:
        """Nine of the largest, and then halves, which take what room a server that refused one has left."""
        largest = self.size(32 * MIB)
        return [largest] * 9 + [size for shift in range(1, 32) if (size := largest >> shift) >= 16 << 10]

    def prompt(self, text: str, **options: bool) -> Request:
        if "return_token_strs" not in options:
            return render(self.transport, COMPLETIONS, prompt=text, **options)
        if self.transport == "HTTP":
            return post("/tokenize", prompt=text, **options)
        tokens = wire.EncodeOptions(return_tokens=True)
        return rpc("Encode", wire.EncodeRequest(text=text.encode(), options=tokens))


def _never_read(turn: Turn) -> None:
    # A digit is an id, so the reply is larger than --max-inflight-bytes. Over gRPC that takes more of them.
    digits = "1" * turn.size(13_000_000 if turn.transport == "HTTP" and turn.trial.long else 30_000_000)
    holders.send_unread(turn.held, turn.server, [turn.prompt(digits, return_token_offsets=True)])


def _large_prompt(option: str) -> Callable[[Turn], None]:
    def send(turn: Turn) -> None:
        cases = turn.trial.cases(turn.trial.source)
        text = cases.prose(turn.size(30_000_000))
        request = turn.prompt(text, **{option: True})
        reply = turn.held.enter_context(PlainClient.of(turn.server)).send(request)

        def check() -> None:
            is_right = reply.status == OK and ids_of(request, reply.body) == cases.encode(text)
            turn.trial.require(f"{turn.transport}: it gets the right ids", is_right, f"({reply})")

        turn.checks.append(check)

    return send


def _chat(model: str, may_refuse: bool, fields: Callable[[Turn], costly.Json]) -> Callable[[Turn], None]:
    def send(turn: Turn) -> None:
        client = turn.held.enter_context(PlainClient.of(turn.server))
        reply = client.send(render(turn.transport, CHAT, model=model, **fields(turn)))
        is_fine = reply.status == OK or (may_refuse and reply.names_a_limit)
        name = f"{turn.transport}: it is served{', or refused for a limit' * may_refuse}"
        turn.trial.require(name, is_fine, f"({reply})")

    return send


@dataclass(frozen=True)
class Rudeness:
    fault: str
    act: Callable[[Turn], None]
    transports: Sequence[Transport] = TRANSPORTS
    # A real model to serve beside the polite caller's.
    model: str = ""
    # Which the polite caller has, and the rude one lacks.
    token: str = ""

    def run(self, trial: Trial) -> None:
        arguments = [trial.source, *([trial.real_model(self.model)] if self.model else [])]
        if not trial.long:
            arguments += [f"--max-request-bytes={32 * MIB // _SHRINK}"]
            arguments += [f"--max-inflight-bytes={256 * MIB // _SHRINK}"]
        with Server(*arguments, env={"TOKEND_TOKEN": self.token} if self.token else {}) as server:
            for transport in self.transports:
                who = f"{transport}: the polite caller"
                with (
                    polite_caller(trial, plainly(server, token=self.token), who) as polite,
                    ExitStack() as held,
                ):
                    self.act(turn := Turn(trial, server, transport, held))
                    polite.advance(trial.amount(20, 300))
                for check in turn.checks:
                    check()
                probes.require_nothing_held(trial, server, f"{transport}: nothing is held afterwards")
            probes.require_unharmed(trial, server)


RUDENESS = {
    "stalled-uploads": Rudeness(
        "Nine calls declare 32 MiB each, a few more declare less, and none sends a byte of it.",
        lambda turn: holders.stall_uploads(turn.held, turn.server, turn.transport, turn.filling_sizes()),
    ),
    "abandoned-uploads": Rudeness(
        "The same calls send all but their last byte.",
        lambda turn: holders.abandon_uploads(turn.held, turn.server, turn.transport, turn.filling_sizes()),
    ),
    "open-calls": Rudeness(
        "One connection opens 16,384 calls, and leaves them open.",
        lambda turn: holders.leave_calls_open(turn.held, turn.server, _CALL_SLOTS),
        ["gRPC"],
    ),
    "health-watches": Rudeness(
        "One connection with no token opens 16,384 health watches.",
        lambda turn: holders.watch_health(turn.held, turn.server, _CALL_SLOTS),
        ["gRPC"],
        token=_TOKEN,
    ),
    "unread-reply": Rudeness(
        "A prompt of 13 MB, or 30 MB over gRPC, asks for offsets, and its reply is never read.", _never_read
    ),
    "large-offsets": Rudeness("A prompt of 30 MB asks for offsets.", _large_prompt("return_token_offsets")),
    "large-token-strings": Rudeness(
        "A prompt of 30 MB asks for its tokens as strings.", _large_prompt("return_token_strs")
    ),
    "harmony-schema": Rudeness(
        "On gpt-oss, a tool's schema has a default of 225 by 225 dots.",
        _chat("gptoss", True, lambda _: {"messages": [costly.user()], "tools": [costly.square_default(225)]}),
        model="gptoss",
    ),
    "exif-rationals": Rudeness(
        "A chat has eight PNGs of 2 KB, each with 60,000 rationals in its EXIF.",
        _chat(
            "qwen3vl", False, lambda _: {"messages": [costly.user([*map(costly.png, range(60_000, 60_008))])]}
        ),
        model="qwen3vl",
    ),
    "parallel-tool-calls": Rudeness(
        "On Gemma 4, one message has 3,000 tool calls.",
        _chat("gemma4", True, lambda turn: {"messages": costly.parallel_calls(turn.size(3000))}),
        model="gemma4",
    ),
}
