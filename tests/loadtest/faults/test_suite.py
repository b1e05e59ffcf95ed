"""The suite must be able to fail, and must keep the figures that it did not measure again."""

import os
import subprocess
import sys

import pytest

from harness.server import Server
from loadtest.faults import report
from loadtest.faults.bystander import plainly, polite_caller
from loadtest.faults.overload import flood
from loadtest.faults.plain_clients import TRANSPORTS
from loadtest.faults.traffic import Traffic
from loadtest.faults.trial import Trial, cases_for, percentile
from tests.tokenizer_files import edited_copy

SHOUTING = {"normalizer": {"type": "Replace", "pattern": {"String": "e"}, "content": "E"}}


def test_traffic_notices_wrong_ids(tmp_path):
    trial = Trial()
    with (
        Server(edited_copy(tmp_path, tokenizer=SHOUTING)) as server,
        Traffic(server.address, trial.cases("demo")) as traffic,
    ):
        pass
    traffic.report(trial)
    assert [figure.name for figure in trial.failures] == ["Wrong replies"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_polite_caller_notices_wrong_ids_and_refusals(tmp_path, transport):
    with Server(edited_copy(tmp_path, tokenizer=SHOUTING), env={"TOKEND_TOKEN": "right"}) as server:
        for token, failure in (("right", "wrong replies"), ("wrong", "refused or failed")):
            with polite_caller(trial := Trial(), plainly(server, [transport], token)):
                pass
            assert any(failure in figure.name for figure in trial.failures)


def test_the_flood_notices_wrong_ids(tmp_path, monkeypatch):
    trial = Trial(source=str(edited_copy(tmp_path, tokenizer=SHOUTING)))
    monkeypatch.setattr(trial, "cases", lambda _: cases_for("demo"))
    flood(trial)
    assert {"Wrong replies", "Another caller: wrong replies"} <= {figure.name for figure in trial.failures}


def test_only_the_long_form_judges_time():
    short, long = Trial(), Trial(long=True)
    for trial in (short, long):
        trial.measure("Slow", 2, "s", most=1)
        trial.measure("Never measured", percentile([], 0.99), "s", most=1)
    assert (len(short.failures), len(long.failures)) == (0, 2)


def test_a_run_replaces_only_its_own_figures(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n\n{report.START}\n{report.END}\n\nAfter\n")
    for name, calls in (("soak", 111), ("kill", 222), ("soak", 333)):
        trial = Trial()
        trial.note("Duration, or slowest replacement", calls)
        report.merge(page, name, report.row(name, trial))
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter\n")
    assert ": 111 |" not in text
    assert text.index(": 222 |") < text.index(": 333 |")


def test_the_command_fails_when_a_scenario_does(tmp_path):
    page = tmp_path / "page.md"
    command = [sys.executable, "-m", "loadtest.faults", "soak", "--short", "--report", page]
    too_strict = os.environ | {"TOKEND_MAX_BATCH_ITEMS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=too_strict)
    assert done.returncode == 1
    assert "missed a criterion: soak" in done.stderr
    assert "**FAIL**" in page.read_text()
