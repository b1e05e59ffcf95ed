"""What tokenizing does to a frontend's event loop."""

from loadtest.bench import plots
from loadtest.bench.lab import ALL_CORES, CALLER_CORE, Lab
from loadtest.bench.report import Section, Target, percentile, ratio, require_same_ids, table
from loadtest.bench.texts import KB, Fresh

_USERS, _TOKENS_PER_SECOND, _PROMPTS, _PROMPT_RATE = 200, 50, 72, 4
_INLINE = "inline, tokenizers 0.23"
_MODES = {
    _INLINE: "tokenizers 0.23",
    "thread pool, tokenizers 0.23": "threads",
    "inline, gigatoken": "gigatoken",
    "through tokend": "tokend",
}


def measure(lab: Lab) -> Section:
    fresh, runs = Fresh(), {}
    job = {"folder": str(lab.gemma), "warm": fresh.take(128 * KB, 8), "texts": fresh.take(128 * KB, _PROMPTS)}
    load = {"users": _USERS, "token_seconds": 1 / _TOKENS_PER_SECOND, "prompt_rate": _PROMPT_RATE}
    with lab.tokend() as server:
        for name, mode in _MODES.items():
            if lab.peer_python or mode == "tokend":
                cores = CALLER_CORE if mode == "tokend" else ALL_CORES[:2]
                settings = {**job, **load, "mode": mode, "address": server.address}
                with lab.program("frontend", as_peer=bool(lab.peer_python), cores=cores) as ask:
                    runs[name] = ask(settings)
    require_same_ids({name: run["digest"] for name, run in runs.items()})

    rows = {
        name: [1000 * percentile(run[what], share) for what in ("lags", "waits") for share in (0.5, 0.99)]
        for name, run in runs.items()
    }
    lag = {name: row[1] for name, row in rows.items()}
    titles = ["Event-loop lag, p99", "Time to the ids of a 128 KB prompt, median"]
    with plots.panels(lab.images / "frontend.png", titles, height=2.4) as (left, right):
        plots.bars(left, lag)
        plots.bars(right, {name: row[2] for name, row in rows.items()})

    header = ["Milliseconds", "Loop lag p50", "Loop lag p99", "Time to ids p50", "Time to ids p99"]
    markdown = f"""
## A frontend's event loop

An asyncio frontend writes {_TOKENS_PER_SECOND} tokens a second for each of {_USERS} users, while {_PROMPTS}
prompts of 128 KB arrive at random, {_PROMPT_RATE} a second. Lag is how late a user's token is written;
asyncio's timers alone make up to 1 ms. Time to ids runs from a prompt's arrival to a Python list.
In-process runs may use both cores.

![Event-loop lag and time to ids](images/frontend.png)

{table(header, [[name, *row] for name, row in rows.items()])}
"""
    claim = "Frontend's p99 loop lag, below inline `tokenizers` 0.23"
    return Section(markdown, [Target(claim, ratio(lag.get(_INLINE), lag["through tokend"]), 20)])
