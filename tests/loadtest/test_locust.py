"""Locust patches the standard library when imported, so it only ever runs here as a subprocess."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from harness.server import Server, wait_until
from tests.tokenizer_files import edited_copy
from tests.vision_models import vision_model

ROOT = Path(__file__).parents[2]
LOCUST = [sys.executable, "-m", "locust", "-f", "loadtest/locustfile.py"]
SMALL = [
    *("--prompts", "8", "--long-prompts", "2", "--long-tokens", "8000", "--agent-tokens", "100"),
    *("--agent-turns", "4", "--agent-turn-tokens", "50", "--stream-tokens", "16", "--token-interval-ms", "0"),
    *("--coder-bytes", "60000"),
    *("--users", "4", "--spawn-rate", "100", "--stop-timeout", "30", "--max-p99-ms", "60000"),
]
STREAM = {"stream open", "stream step", "stream finish"}


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def headless(server, *flags):
    return [*LOCUST, "--headless", "--json", "-t", "1", "--host", server.address, *SMALL, *map(str, flags)]


def run(command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)


def calls(done):
    return {entry["name"]: entry for entry in json.loads(done.stdout) if entry["num_requests"]}


@pytest.mark.parametrize(
    ("scenario", "rate", "names"),
    [("long", 10, {"long"}), ("messages", 0, {"messages"}), ("coder", 0, {"coder"}), ("stream", 5, STREAM)],
)
def test_scenario(server, scenario, rate, names):
    done = run(headless(server, "--scenario", scenario, "--rate", rate))
    assert done.returncode == 0, done.stderr
    assert calls(done).keys() == names


def test_tokens_and_cpu_are_reported_with_tls_and_a_token(tmp_path):
    model = vision_model(tmp_path / "model", "gemma4")
    flags = ["--secure", "--scenario", "images", "--images", "1", "--html", tmp_path / "report", "--json"]
    done = run([sys.executable, "-m", "loadtest.run", model, "-t", "1", *flags, *SMALL])
    assert done.returncode == 0, done.stderr
    rate, tokens = map(float, re.search(r"(\d+) calls a second, (\d+) tokens a second", done.stderr).groups())
    # A photograph is 266 ids, and the question 128.
    assert 394 * (rate - 1) < tokens < 450 * (rate + 1)
    assert float(re.search(r"Server CPU: (\S+) ms a call", done.stderr)[1]) > 0


def test_wrong_replies_and_missed_thresholds_fail_the_run(server, tmp_path):
    shouting = {"normalizer": {"type": "Replace", "pattern": {"String": "e"}, "content": "E"}}
    other = edited_copy(tmp_path, tokenizer=shouting)
    done = run(headless(server, "--scenario", "short", "--source", other, "--max-p99-ms", 0))
    assert done.returncode == 1
    for reason in ("replies were wrong", "over --max-p99-ms", "over --max-error-percent"):
        assert reason in done.stderr


def test_arrivals_go_on_while_the_server_is_stopped(server):
    """A closed loop would have one call a user, and a run that dropped the calls still waiting, none."""
    [worker] = server.worker_pids()
    command = headless(server, "--scenario", "short", "--rate", 50, "--users", 1)
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as locust:
        try:
            next(line for line in locust.stderr if "Starting Locust" in line)
            os.kill(worker, signal.SIGSTOP)
            next(line for line in locust.stderr if "limit reached" in line)
        finally:
            os.kill(worker, signal.SIGCONT)
        output, log = locust.communicate(timeout=60)
    assert locust.returncode == 0, log
    [entry] = json.loads(output)
    assert entry["num_requests"] > 5


def test_the_runner_serves_and_reports_a_distributed_mix(tmp_path):
    port, report = free_port(), tmp_path / "new" / "report.html"
    flags = ["--processes", "2", "--master-bind-port", port, "--master-port", port, "--csv", tmp_path / "run"]
    done = run([sys.executable, "-m", "loadtest.run", "demo", "-t", "2", "--html", report, *flags, *SMALL])
    assert done.returncode == 0, done.stderr
    assert "2 workers connected" in done.stderr
    with (tmp_path / "run_stats.csv").open() as table:
        assert "Aggregated" in {row["Name"] for row in csv.DictReader(table)}
    assert all(f'"name": "{name}"' in report.read_text() for name in ("short", "agent"))


def test_the_web_ui_starts_a_test_with_its_own_settings(server):
    port = free_port()

    def fetch(path, **form):
        data = urllib.parse.urlencode(form).encode() or None
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", data, timeout=30) as reply:
                return reply.read().decode()
        except OSError:
            return ""

    def entries():
        stats = json.loads(fetch("/stats/requests"))["stats"]
        return {entry["name"]: entry["num_failures"] for entry in stats if entry["num_requests"]}

    command = [*LOCUST, "--web-host", "127.0.0.1", "--web-port", port, "--scenario", "short", *SMALL]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as locust:
        try:
            assert "max_p99_ms" in wait_until(lambda: fetch("/"), 60)
            fetch("/swarm", user_count=2, spawn_rate=10, host=server.address, scenario="agent", rate=20)
            assert wait_until(entries) == {"agent": 0, "Aggregated": 0}
        finally:
            locust.terminate()
    assert locust.returncode == 0


def test_help_lists_the_scenarios_flags():
    done = run([sys.executable, "-m", "loadtest.run", "--help"])
    assert all(flag in done.stdout for flag in ("--secure", "--agent-turns", "--server-pid"))
