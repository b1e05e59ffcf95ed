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


@pytest.mark.parametrize(("fresh", "least", "most"), [(True, 0.6, 0.8), (False, 0, 0)])
def test_the_cache_has_only_the_earlier_turns_of_a_fresh_conversation(
    demo_server, client, cases, known, fresh, least, most
):
    def looked_up():
        return [demo_server.metric("tokend_chat_cache_bytes_total", result=each) for each in ("hit", "miss")]

    turns = Conversations(cases, None, known, fresh).turns()
    for turn in itertools.islice(turns, 2):
        turn.send(client)
    before = looked_up()
    for turn in itertools.islice(turns, 10):
        turn.send(client)
    hit, missed = (new - old for new, old in zip(looked_up(), before, strict=True))
    assert least <= missed / (hit + missed) <= most
