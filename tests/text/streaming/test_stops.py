import json
import random
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from tests.text.streaming.families import family, run
from tokend.text.streaming import stops as stops_module
from tokend.text.streaming.stops import StopStrings

LETTERS = "aaab.é€₭"


def random_stops(rng):
    if rng.random() < 0.2:
        return LETTERS, ["".join(rng.choices(LETTERS[2:], k=rng.randint(2, 5))) for _ in range(20)] + ["b"]
    letters = LETTERS[: rng.choice([4, 5, 8])]
    return letters, ["".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(rng.randint(1, 5))]


def test_overlapping_stops_hold_back_no_more_than_they_must():
    rng = random.Random(0)
    for _ in range(3000):
        letters, stops = random_stops(rng)
        matcher, held, seen, sent, stop = StopStrings(stops), "", "", "", None
        while not stop and len(seen) < 20:
            text = "".join(rng.choices(letters, k=rng.choice([0, 1, 1, 3])))
            is_skipped = not held and not matcher.may_start(text)
            held, released, stop = matcher.scan(held, text)
            assert not is_skipped or (held, released, stop) == ("", text, None)
            seen, sent = seen + text, sent + released
            if found := [
                (seen.find(s) + len(s), stops.index(s), seen.find(s), s) for s in stops if s in seen
            ]:
                _, _, start, first = min(found)
                assert (held, sent, stop) == ("", seen[:start], first)
            else:
                longest = max(n for s in stops for n in range(len(s)) if seen.endswith(s[:n]))
                assert (len(held), sent + held, stop) == (longest, seen, None)


def test_of_stops_that_end_together_the_first_listed_counts():
    assert StopStrings(["User:", "\nUser:"]).scan("", "Done.\nUser:") == ("", "Done.\n", "User:")
    assert StopStrings(["\nUser:", "User:"]).scan("", "Done.\nUser:") == ("", "Done.", "\nUser:")


def test_a_stop_that_almost_matches_for_ever_costs_two_searches_a_character(monkeypatch):
    searches = []
    for name in ("bisect_left", "bisect_right"):
        search = getattr(stops_module, name)
        monkeypatch.setattr(stops_module, name, lambda *a, search=search: searches.append(1) or search(*a))
    matcher, held = StopStrings(["a" * 1000 + "b"]), ""
    for character in ("a" * 3000 + "c") * 3:
        held, _, _ = matcher.scan(held, character)
    assert 9000 < len(searches) <= 2 * 9003


def test_nodes_are_those_of_a_trie():
    rng = random.Random(0)
    for _ in range(500):
        _, stops = random_stops(rng)
        trie = list(dict.fromkeys(stop[:end] for stop in stops for end in range(len(stop) + 1)))
        assert [StopStrings(stops).node_of(held) for held in trie] == list(range(len(trie)))
        assert [StopStrings(stops).held_at(node) for node in range(len(trie) + 1)] == [*trie, None]


def test_checkpoints_of_the_first_release_resume_and_have_only_gained_a_field():
    """Commit 01ecc44 made each row, with the demo model."""
    rows = Path(__file__).with_name("released_checkpoints.jsonl").read_bytes().splitlines()
    assert rows
    for stops, before, checkpoint, after, text, stop in map(json.loads, rows):
        options = {"skip_special_tokens": True, "stop_strings": stops}
        resumed = family("demo").open(**options, checkpoint=bytes.fromhex(checkpoint))
        assert (run(resumed, [after]), resumed.stop) == (text, stop)
        ours = family("demo").open(**options)
        ours.step(before)
        assert msgspec.msgpack.encode(msgspec.msgpack.decode(ours.checkpoint())[:-1]).hex() == checkpoint


@pytest.mark.parametrize(
    ("count", "length", "first", "stop_ids"),
    [(0, 0, 0, 0), (0, 0, 0, 5), (0, 0, 0, 64), (1, 1, 0x41, 0), (5, 4, 0x4E00, 1), (20, 4, 0x1F600, 0),
     (64, 1000, 0x21, 0), (64, 1000, 0x1F600, 64)],
)  # fmt: skip
def test_the_stated_memory_covers_a_sequence(count, length, first, stop_ids):
    def stops():
        return [chr(first + n) + "x" * (length - 1) + chr(first + 99 + n) for n in range(count)]

    def opened():
        ids = range(10**6, 10**6 + stop_ids)
        sequence = demo.open(skip_special_tokens=True, stop_strings=stops(), stop_ids=ids)
        sequence.step(almost)
        sequence.checkpoint()
        return sequence

    demo = family("demo")
    almost = demo.encode(stops()[0][:-1] if count else "a")
    opened()
    tracemalloc.start()
    try:
        sequences = [opened() for _ in range(5)]
        used = tracemalloc.get_traced_memory()[0] / len(sequences)
    finally:
        tracemalloc.stop()
    assert used < demo.detokenizer.memory_to_open(stops(), range(stop_ids)) < 2 * used + 2048
