"""Finding a prompt's last reasoning marker in its packed ids."""

from random import Random
from types import SimpleNamespace

from tokend.text.backends.interface import pack_ids
from tokend.text.prompts.sampling.reasoning_parsers import ReasoningRule, ReasoningState
from tokend.text.spec import AddedToken


def test_the_last_whole_marker_decides():
    verdicts = {1: None, 2: False, 3: True}
    model = SimpleNamespace(added_tokens=[AddedToken(each, str(each)) for each in verdicts])
    state = ReasoningState(
        ReasoningRule(lambda arguments: arguments["thinks"], ("1",), ("2",), ("3",)), model
    )
    random = Random(0)
    # Beside a 0, the others spell a marker across two ids.
    alphabet = [0, 0, 0, *verdicts, *(each << shift for each in verdicts for shift in (8, 16, 24))]
    for _ in range(3000):
        ids, thinks = random.choices(alphabet, k=random.randrange(8)), random.random() < 0.5
        last = next((verdicts[each] for each in reversed(ids) if each in verdicts), None)
        assert state.has_ended(pack_ids(ids), {"thinks": thinks}) == (not thinks if last is None else last)
