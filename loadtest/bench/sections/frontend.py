"""What tokenizing does to a frontend's event loop."""

from loadtest.bench.lab import ALL_CORES, CALLER_CORE, Lab
from loadtest.bench.report import percentile, require_same_ids, table
from loadtest.bench.texts import KB, Fresh

_USERS, _TOKENS_PER_SECOND, _PROMPTS, _PROMPT_RATE = 200, 50, 48, 4
_MODES = {
    "inline, tokenizers 0.23": "tokenizers 0.23",
    "thread pool, tokenizers 0.23": "threads",
    "inline, gigatoken": "gigatoken",
    "through tokend": "tokend",
}


def measure(lab: Lab) -> str:
    fresh, runs = Fresh(), {}
    warm, texts = (fresh.take(128 * KB, count) for count in lab.size((8, _PROMPTS), (1, 2)))
    job = {"folder": str(lab.model()), "warm": warm, "texts": texts}
    load = {"users": _USERS, "token_seconds": 1 / _TOKENS_PER_SECOND, "prompt_rate": _PROMPT_RATE}
    with lab.tokend() as server:
        for name, mode in _MODES.items():
            cores = CALLER_CORE if mode == "tokend" else ALL_CORES[:2]
            with lab.program("frontend", as_peer=True, cores=cores) as ask:
                runs[name] = ask({**job, **load, "mode": mode, "address": server.address})
    require_same_ids({name: run["digest"] for name, run in runs.items()})

    lag = {name: 1000 * percentile(run["lags"], 0.99) for name, run in runs.items()}
    wait = {name: 1000 * percentile(run["waits"], 0.5) for name, run in runs.items()}
    return f"""
## A frontend's event loop

An asyncio frontend writes {_TOKENS_PER_SECOND} tokens a second to each of {_USERS} users, while
{_PROMPT_RATE} prompts of 128 KB arrive a second. Lag is how late a token is written; timers alone make 1 ms.
In-process runs have both cores.

{table(["", "Lag p99, ms", "Prompt to list of ids, ms"], [[name, lag[name], wait[name]] for name in runs])}
"""
