"""The short form of every fault scenario, which judges correctness, and counts of calls and bytes."""

import pytest

from loadtest.faults.isolation import RUDENESS
from loadtest.faults.report import headlines
from loadtest.faults.scenarios import SCENARIOS
from loadtest.faults.trial import Trial
from tests.tokenizer_files import folder, provided

NEED_A_SLOW_TOKENIZER = {"overload", "short-beside-long"}
NEED_REAL_MODELS = {"stalls", "supervisor-memory", *(name for name, each in RUDENESS.items() if each.model)}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    trial = Trial()
    if name in NEED_A_SLOW_TOKENIZER:
        trial.slow_source = str(folder("t5"))
    if name in NEED_REAL_MODELS:
        trial.real_models = provided("TOKEND_TEST_TOKENIZERS")
    SCENARIOS[name].run(trial)
    assert any(figure.criterion for figure in trial.figures)
    assert trial.failures == []
    assert headlines(name, trial)
