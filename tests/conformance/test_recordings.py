"""Replays the real vLLM's recorded answers. `make conformance` shows a difference in full."""

import pytest

from conformance import recording
from conformance.answers import ask, start_tokend
from conformance.suites import SUITES, MissingModel
from tests.text.loading.tekken_files import need_mistral_common
from tests.tokenizer_files import missing


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.name)
def test_every_answer_is_vllms(suite):
    if suite.model.startswith("tekken"):
        need_mistral_common()
    try:
        server = start_tokend([suite])
    except MissingModel as error:
        missing(str(error))
    with server:
        cases = suite.cases()
        theirs = recording.read(suite.name, cases)
        ours = list(ask(server.http, suite.name, cases, suite.fields))
    answered = [index for index, summary in enumerate(theirs) if summary != recording.REFUSED]
    assert len(answered) - theirs.count(recording.summary([{"status": 400}])) > len(cases) / 3
    assert [index for index in answered if recording.summary(ours[index]) != theirs[index]] == []
    assert [answer for answer in ours if isinstance(answer, str) and not answer.startswith("400")] == []
