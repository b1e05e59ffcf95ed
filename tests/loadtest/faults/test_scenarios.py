"""The short form of every fault scenario, which judges correctness and counts."""

import re

import pytest

from loadtest.faults.scenarios import SCENARIOS
from loadtest.faults.trial import Trial
from tests.tokenizer_files import folder

NEED_A_SLOW_TOKENIZER = {"overload", "short-beside-long"}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    trial = Trial(slow_source=str(folder("t5"))) if name in NEED_A_SLOW_TOKENIZER else Trial()
    SCENARIOS[name].run(trial)
    assert any(figure.criterion for figure in trial.figures)
    assert trial.failures == []
    assert any(re.search(SCENARIOS[name].headlines, figure.name) for figure in trial.figures)
