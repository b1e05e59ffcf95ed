"""A long conversation that grows by a turn."""

from statistics import median

from loadtest.bench import callers
from loadtest.bench.lab import Lab
from loadtest.bench.models import HEADLINE
from loadtest.bench.report import number
from loadtest.bench.texts import KB, Fresh, as_chat
from loadtest.bench.turns import in_turns, timed

_TURNS = 256


def measure(lab: Lab) -> str:
    warm, count = lab.size((10, 40), (1, 2))
    history = as_chat("".join(Fresh().take(2 * KB, _TURNS + warm + count + 8)))
    resent = [history[: _TURNS + 1 + turn] for turn in range(warm + count)]
    with (
        lab.tokend() as cached,
        lab.tokend("--chat-cache-bytes=0") as uncached,
        lab.vllm_rs() as peer,
        cached.client() as with_cache,
        uncached.client() as without,
        callers.http_caller(peer.address) as exchange,
    ):
        contenders = {
            "cached": timed(lambda chat: with_cache.encode_chat(chat).buffer),
            "uncached": timed(lambda chat: without.encode_chat(chat).buffer),
            "vllm": timed(callers.rendering(exchange, HEADLINE, "messages")),
        }
        seconds = in_turns(contenders, resent[:warm], resent[warm:], 8)
    ms = {name: number(1000 * median(times)) for name, times in seconds.items()}
    return f"""
## Chat history

A 512 KB conversation, resent with one new turn, takes {ms["cached"]} ms over gRPC (**cache hits**),
{ms["uncached"]} ms with the cache off, and {ms["vllm"]} ms through `vllm-rs render`.
"""
