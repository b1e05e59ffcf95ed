"""Reloads under load."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from harness.server import Server
from harness.volume import project
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander, plainly
from loadtest.faults.traffic import STOP, Traffic, part
from loadtest.faults.trial import MIB, Trial
from tokend.text.loading.sources import Source, read_files
from tokend.text.spec import CONFIG, TOKENIZER
from tokend_client import Client

_BROKEN_EVERY = 10


def reload(trial: Trial) -> None:
    """One worker's files are swapped and reloaded under load; some are broken."""
    _reload_in_turn(trial, "127.0.0.1:0", workers=1, rounds=trial.amount(3, 50))


def reload_unix(trial: Trial) -> None:
    """The same, with two workers on a unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        _reload_in_turn(trial, f"unix:{folder}/tokend.sock", workers=2, rounds=trial.amount(2, 10))


def _reload_in_turn(trial: Trial, address: str, workers: int, rounds: int) -> None:
    cases, files = trial.cases(trial.source), read_files(Source.parse(trial.source).location)
    long_lived, results, decreases = cases.streams(8, 64), [], 0
    with ExitStack() as stack:
        folder = project(Path(stack.enter_context(tempfile.TemporaryDirectory())), files)
        server = stack.enter_context(Server(folder, "--listen", address, workers=workers))
        memory, descriptors = probes.heap(server), psutil.Process(server.process.pid).num_fds()
        client = stack.enter_context(Client(server.address))
        streams = [client.decode_stream(case.prompt, stop=STOP) for case in long_lived]
        texts, counters = [""] * len(streams), probes.read_counters(server)
        with (
            Traffic(server.address, cases, pause=0.05 if trial.long else 0.2) as traffic,
            Bystander(plainly(server), cases.texts(8, 48)) as plain,
        ):
            for turn in range(rounds):
                if turn % _BROKEN_EVERY == 1:
                    project(folder, files | {TOKENIZER: files[TOKENIZER][:-100]})
                    results.append(not server.reload())
                # Other bytes, so another fingerprint, and yet the same ids.
                project(folder, files | {CONFIG: files.get(CONFIG, b"{}") + b" " * (turn + 1)})
                results.append(server.reload())
                parts = [part(case.generated, turn, rounds) for case in long_lived]
                texts = [a + b for a, b in zip(texts, client.step_streams(streams, parts), strict=True)]
                before, counters = counters, probes.read_counters(server)
                decreases += sum(counters.get(name, 0) < value for name, value in before.items())
            traffic.advance(1)
        whole = [text + stream.finish() for text, stream in zip(texts, streams, strict=True)]
        client.close()
        probes.require_nothing_held(trial, server)
        # So that the workers are as idle and as new as those that were measured first.
        results.append(server.reload())
        trial.count("Growth in memory", (probes.heap(server) - memory) / MIB, "MiB", most=16)
        trial.count(
            "Growth in descriptors", psutil.Process(server.process.pid).num_fds() - descriptors, most=0
        )
        for result, least in (("ok", rounds), ("failed", 1)):
            count = server.metric("tokend_reloads_total", result=result)
            trial.count(f"Reloads counted as {result}", count, least=least)
        trial.count("Workers lost", server.metric("tokend_worker_restarts_total"), most=0)
        trial.note("Slowest reload", max(line["seconds"] for line in server.logged("reloaded")), "s")
    trial.require("Good files were loaded, and broken ones were not", all(results))
    trial.require("Streams open throughout gave the right text", whole == [case.text for case in long_lived])
    trial.count("Counters that went down", decreases, most=0)
    traffic.report(trial)
    plain.report(trial, "Plain gRPC and HTTP clients", 1, 1000, probes.lost_by_a_drain())
    trial.measure("Slowest call or step", traffic.longest_wait * 1000, "ms", most=1000)
