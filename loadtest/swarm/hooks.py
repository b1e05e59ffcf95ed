"""What happens around a locust test: its set-up, its report and its exit code."""

import logging
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import gevent
import locust.stats
import psutil
from locust.env import Environment
from locust.exception import StopTest
from locust.runners import MasterRunner, WorkerRunner

from loadtest.swarm.flags import add_flags
from loadtest.swarm.server_cpu import ServerCpu
from loadtest.swarm.user import Frontend, WrongReply
from loadtest.swarm.workload import Settings, Workload, prepare
from tokend.cli.option_types import read_token
from tokend.errors import StartupError
from tokend_client import Client, Tls, TokendError

logger = logging.getLogger(__name__)


def install() -> None:
    # By default percentiles are in whole milliseconds, and many replies take less than one.
    locust.stats.bucket_response_time = _two_digits  # type: ignore[assignment]
    events: Any = locust.events
    events.init_command_line_parser.add_listener(partial(add_flags, include_in_web_ui=False))
    events.init.add_listener(_prepare_early)
    events.init.add_listener(_report_at_the_end)
    events.test_start.add_listener(_start)
    events.quitting.add_listener(_set_exit_code)


def _two_digits(milliseconds: float) -> float:
    return float(f"{milliseconds:.2g}")


def _client(environment: Environment) -> Client:
    options: Any = environment.parsed_options
    tls = [options.tls_ca, options.tls_client_cert, options.tls_client_key, options.tls_server_name]
    try:
        return Client(
            environment.host or Frontend.host,
            model=options.model,
            token=read_token(Path(options.token_file) if options.token_file else None),
            tls=Tls(*tls) if options.tls or any(tls) else None,
        )
    except (OSError, TokendError) as error:
        raise StartupError(str(error)) from None


def _workload(environment: Environment) -> Workload:
    values = {field.name: getattr(environment.parsed_options, field.name) for field in fields(Settings)}
    if isinstance(environment.runner, WorkerRunner):
        values["seed"] += environment.runner.worker_index
    workload = prepare(Settings(**values))
    # Timers count from the event loop's last iteration, which would take this time out of the run.
    gevent.get_hub().loop.update_now()
    return workload


def _prepare_early(environment: Environment, **_: object) -> None:
    """Before the run's timer starts. `_start` finds the work done, unless the flags have changed since."""
    if not isinstance(environment.runner, MasterRunner):
        try:
            _workload(environment)
        except StartupError as error:
            raise SystemExit(f"Error: {error}") from None


def _start(environment: Environment, **_: object) -> None:
    if isinstance(environment.runner, MasterRunner):
        return
    try:
        Frontend.workload, client = _workload(environment), _client(environment)
    except StartupError as error:
        raise StopTest(str(error)) from None
    if hasattr(Frontend, "tokend"):
        Frontend.tokend.close()
    Frontend.tokend = client


def _report_at_the_end(environment: Environment, **_: object) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options: Any = environment.parsed_options
    events: Any = environment.events
    try:
        cpu = ServerCpu(options.server_pid) if options.server_pid else None
    except psutil.Error as error:
        raise SystemExit(f"Error: --server-pid: {error}") from None
    if cpu:
        # Each of these resets the statistics.
        for event in (
            events.test_start,
            events.reset_stats,
            *[events.spawning_complete] * options.reset_stats,
        ):
            event.add_listener(cpu.start)
        events.test_stop.add_listener(cpu.stop)
    events.quitting.add_listener(lambda **_: _report(environment.stats.total, cpu))


def _report(total: locust.stats.StatsEntry, cpu: ServerCpu | None) -> None:
    if total.num_requests:
        tokens = total.total_rps * total.avg_content_length
        logger.info("In all: %.0f calls a second, %.0f tokens a second", total.total_rps, tokens)
        if cpu and (seconds := cpu.seconds) is not None:
            logger.info("Server CPU: %.3g ms a call", 1000 * seconds / total.num_requests)


def _set_exit_code(environment: Environment, **_: object) -> None:
    if not isinstance(environment.runner, WorkerRunner):
        failures = list(_failures(environment))
        for failure in failures:
            logger.error("Failed: %s", failure)
        environment.process_exit_code = 1 if failures else 0


def _failures(environment: Environment) -> Iterator[str]:
    options: Any = environment.parsed_options
    stats = environment.stats
    if options.headless and not stats.total.num_requests:
        yield "no call finished; check the server's address, and the length of the run"
    if environment.runner and environment.runner.exceptions:
        yield "the load test itself raised an exception; see above"
    if wrong := sum(e.occurrences for e in stats.errors.values() if WrongReply.__name__ in repr(e.error)):
        yield f"{wrong} replies were wrong"
    for entry in stats.entries.values():
        p99, failed = entry.get_response_time_percentile(0.99), 100 * entry.fail_ratio
        logger.info("%s: p50 %g ms, p99 %g ms", entry.name, entry.get_response_time_percentile(0.5), p99)
        if p99 > options.max_p99_ms:
            yield f"{entry.name} has a p99 of {p99:g} ms, over --max-p99-ms {options.max_p99_ms:g}"
        if failed > options.max_error_percent:
            limit = f"--max-error-percent {options.max_error_percent:g}"
            yield f"{failed:.3g}% of {entry.name} calls failed, over {limit}"
