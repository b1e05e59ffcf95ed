"""The search for requests that hold a worker's event loop, or its GIL."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

from harness.server import Server
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander, plainly
from loadtest.faults.dimensions import DIMENSIONS
from loadtest.faults.plain_clients import OK, SERVICE, PlainClient, Reply, Request
from loadtest.faults.trial import Trial

_MOST_MS = 100
# Each size is this many times the last. A refusal at the limit can hide a stall below it.
_GROWTH, _STEPS = 8, 3
# Every model serves a request of this size, so a refusal of it is a mistake in the table.
_SMALL = 8


def stalls(trial: Trial) -> None:
    """On each route and transport, one thing at a time grows to its limit, beside a 40-byte caller."""
    _search(trial, trial.dimensions)


def library_stalls(trial: Trial) -> None:
    """The same for long encodes and decodes on `--engine library`, which must let go of the GIL too."""
    _search(trial, "^(A count|Ids to decode)$", "--engine=library")


def _search(trial: Trial, names: str, *flags: str) -> None:
    chosen = {name: each for name, each in DIMENSIONS.items() if re.search(names, name)}
    models = sorted({model for each in chosen.values() for model in each.models if model})
    longest: dict[str, float] = {}
    sent, faults = 0, []
    with (
        Server(trial.source, *map(trial.real_model, models), *flags) as server,
        # Or the small caller would be timing this process's GIL.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        Bystander(plainly(server), trial.cases(trial.source).texts_of_size(8, 40)) as small,
    ):
        for name, (most, _, its_models) in chosen.items():
            sizes = {min(most, _SMALL), *(most // _GROWTH**step for step in range(_STEPS) if trial.long)} - {
                0
            }
            worst = (0.0, "")
            for model, size in ((model, size) for model in its_models for size in sorted(sizes)):
                for index in range(process.submit(_prepare, name, model, size).result()):
                    first = len(small.waits)
                    path, reply = process.submit(_send, server.address, server.http, index).result()
                    small.advance(2 if trial.long else 0)
                    where = f"{size:,} to {path.removeprefix(SERVICE)}{f' on {model}' * bool(model)}"
                    worst = max(worst, (1000 * max(small.waits[first:], default=0), where))
                    sent += 1
                    if not (reply.status == OK or (size > _SMALL and reply.names_a_limit)):
                        faults.append(f"{name}, {where}: {reply}")
                        probes.wait_for_replacement(server, [], 1)
            longest[name] = worst[0]
            trial.measure(f"{name}: longest stall ({worst[1]})", worst[0], "ms", most=_MOST_MS)
        trial.count("Requests", sent, least=1)
        trial.require("Each is served, or refused for a limit", not faults, f"({'; '.join(faults)})")
        probes.require_unharmed(trial, server)
    name = max(longest, key=longest.__getitem__)
    trial.note(f"The longest stall ({name})", longest[name], "ms")
    small.report(trial, "The 40-byte caller", 0.5, None)


# In the sending process. Building a request takes a core, so it is no part of the time that is watched.
_prepared: list[Request] = []


def _prepare(name: str, model: str, size: int) -> int:
    _prepared[:] = DIMENSIONS[name].requests(model, size)
    return len(_prepared)


def _send(grpc_address: str, http_address: str, index: int) -> tuple[str, Reply]:
    with PlainClient(grpc_address, http_address) as client:
        status, body = client.send(_prepared[index])
    return _prepared[index].path, Reply(status, body[:1000])
