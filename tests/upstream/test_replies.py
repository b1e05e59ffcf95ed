"""Replays what the real vLLM answered: the render fingerprint, and whole replies to generated requests."""

import pytest

from conformance.answers import digest
from conformance.replies import SETUPS, answers, is_left_out, recorded, summary
from conformance.suites import MissingModel, folder_of

# The share of replies that are whole, or refusals. The other setups have parsers that are not reproduced.
LEAST_CLAIMED = dict.fromkeys(
    ("hermes", "qwen3", "qwen3_coder", "gemma4", "gptoss", "deepseek4", "deepseek41"), 0.94
)


@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.name)
def test_a_reply_is_vllms_or_has_no_sampling_params(setup):
    try:
        folder_of(setup.model)
    except MissingModel as error:
        pytest.skip(str(error))
    cases, (of_cases, *theirs) = setup.cases(), recorded()[setup.name]
    assert of_cases == digest(cases)[:8], (
        "the cases have changed; run: python -m conformance.replies --record"
    )
    with setup.folder() as folder, setup.start_tokend(folder) as server:
        ours = answers(server.http, cases)
    triples = zip(["the fingerprint", *cases], ours, theirs, strict=True)
    claimed = [(case, outcome, expected) for case, outcome, expected in triples if not is_left_out(outcome)]
    assert [case for case, outcome, expected in claimed if summary(outcome) != expected] == []
    assert len(claimed) / len(ours) >= LEAST_CLAIMED.get(setup.name, 0.25)
