"""The rules of streaming, against Decode, for every family."""

import random

import pytest

from tests.text.streaming.families import FAMILIES, chunks, family, run
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.streaming import step_each

pytestmark = pytest.mark.parametrize("name", FAMILIES)


def cases(name, count, broken=True):
    rng = random.Random(name)
    for _ in range(count):
        yield rng, family(name), family(name).random_ids(rng, broken), rng.random() < 0.5


def random_stops(rng, text):
    """Parts of the text, and near misses, which are held back and then released."""
    starts = [rng.randrange(len(text)) for _ in range(rng.randint(0, 3))] if text else []
    return [text[start : start + rng.randint(1, 6)] + rng.choice(["", "\0"]) for start in starts]


def test_pieces_join_to_what_decode_gives(name):
    compared = 0
    for rng, f, ids, skip in cases(name, 600, broken=False):
        if not f.has_bad_run(ids, skip):
            compared += 1
            assert run(f.open(skip_special_tokens=skip), chunks(rng, ids)) == f.decode(ids, skip), ids
    assert compared > 250


def test_a_sweep_of_the_vocabulary_matches_decode(name):
    f = family(name)
    size = f.model.backend.vocab_size
    sample = [*range(0, size, 1 + size // 4000), *(token.id for token in f.model.added_tokens)]
    ids = [i for i in sample if f.model.backend.token(i) is not None and not f.has_bad_run([i], False)]
    for skip in (False, True):
        assert run(f.open(skip_special_tokens=skip), [view_ids(pack_ids(ids))]) == f.decode(ids, skip)


def test_with_invalid_bytes_chunking_makes_no_difference_and_only_they_are_lost(name):
    for rng, f, ids, skip in cases(name, 300):
        text = run(f.open(skip_special_tokens=skip), [ids])
        assert run(f.open(skip_special_tokens=skip), chunks(rng, ids)) == text
        if f.has_bad_run(ids, skip):
            assert "\ufffd" in text
            remaining = iter(text)
            assert all(character in remaining for character in f.decode(ids, skip).replace("\ufffd", ""))
        else:
            assert text == f.decode(ids, skip), ids


def test_a_prompt_is_context_however_it_is_fed(name):
    for rng, f, ids, skip in cases(name, 300):
        cut = rng.randint(0, len(ids))
        stepped = f.open(skip_special_tokens=skip)
        stepped.step(ids[:cut])
        expected = run(stepped, [ids[cut:]])
        for parts in ([ids[:cut]], [[token_id] for token_id in ids[:cut]], chunks(rng, ids[:cut])):
            sequence = f.open(skip_special_tokens=skip)
            assert not any([sequence.prefill(part, echo=False) for part in parts])  # noqa: C419
            assert run(sequence, [ids[cut:]]) == expected, (ids, cut)


def test_an_echoed_prompt_and_its_steps_are_the_text_without_bos(name):
    for rng, f, ids, skip in cases(name, 200):
        bos = list(f.model.prefix_ids[:1]) or [i for r, i in f.model.special_ids.items() if r == "bos_token"]
        cut = rng.randint(0, len(ids))
        sequence = f.open(skip_special_tokens=skip)
        echo = "".join(sequence.prefill(part, echo=True) for part in chunks(rng, bos + ids[:cut]))
        assert echo + run(sequence, [ids[cut:]]) == run(f.open(skip_special_tokens=skip), [ids])


def test_once_a_tail_has_context_earlier_ids_change_nothing(name):
    enough = 0
    for rng, f, ids, skip in cases(name, 600):
        start, cut = sorted(rng.randint(0, len(ids)) for _ in range(2))
        tail, whole = f.open(skip_special_tokens=skip), f.open(skip_special_tokens=skip)
        for part in chunks(rng, ids[start:cut]):
            tail.prefill(part, echo=False)
        whole.step(ids[:cut])
        if tail.has_context:
            enough += 1
            assert run(tail, [ids[cut:]]) == run(whole, [ids[cut:]]), (ids, start, cut)
    assert enough > 100


def test_the_first_stop_to_complete_wins_and_none_of_it_is_sent(name):
    for rng, f, ids, skip in cases(name, 300):
        stop_ids = rng.sample(ids, min(len(ids), rng.choice([0, 0, 2])))
        end = min(map(ids.index, stop_ids), default=len(ids))
        expected, stop = run(f.open(skip_special_tokens=skip), [ids[:end]]), [*ids, None][end]
        stops = random_stops(rng, expected)
        if found := [s for s in stops if s in expected]:
            # Of those that end together, `min` gives the first listed, as vLLM does.
            stop = min(found, key=lambda s: expected.find(s) + len(s))
            expected = expected[: expected.find(stop)]
        sequence = f.open(skip_special_tokens=skip, stop_strings=stops, stop_ids=stop_ids)
        assert (run(sequence, chunks(rng, ids)), sequence.stop) == (expected, stop), (ids, stops, stop_ids)


def test_step_each_and_checkpoints_agree_with_an_unbroken_sequence(name):
    for rng, f, ids, skip in cases(name, 150):
        ids.insert(rng.randint(0, len(ids)), f.model.backend.vocab_size + 5)
        options = {
            "skip_special_tokens": skip,
            "stop_strings": random_stops(rng, run(f.open(skip_special_tokens=skip), [ids])),
            "stop_ids": rng.sample(ids, rng.choice([0, 0, 1])),
        }
        unbroken, moved = f.open(**options), f.open(**options)
        saved = moved.checkpoint()
        for token_id in ids:
            [text], changed = step_each([moved], [token_id])
            assert text == unbroken.step([token_id])
            assert changed == ([] if moved.checkpoint() == saved else [0])
            saved = moved.checkpoint()
            if rng.random() < 0.5:
                moved = f.open(**options, checkpoint=saved)
        assert moved.finish() == unbroken.finish()
        assert (moved.stop, moved.unknown_ids) == (unbroken.stop, unbroken.unknown_ids)
