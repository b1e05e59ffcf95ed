import itertools

import pytest

from loadtest.cases import Cases
from loadtest.swarm.conversations import Conversations


@pytest.fixture(scope="module")
def cases():
    return Cases("demo")


@pytest.fixture(scope="module")
def known(cases):
    [turns] = cases.conversations(1, 200, 2, 200)
    return [[[{"role": "system", "content": "Be brief. "}, *turn.messages] for turn in turns]]


@pytest.mark.parametrize("api", [None, "chat", "messages", "responses"])
def test_a_stamped_turn_has_its_answer_without_being_encoded(client, cases, known, api):
    turns = list(itertools.islice(Conversations(cases, api, known, fresh=True).turns(), 20))
    replies = [turn.send(client) for turn in turns]
    assert [reply.buffer.tobytes() for reply in replies] == [turn.ids for turn in turns]
    assert turns[0].matches(replies[0]) and not turns[0].matches(replies[2])
