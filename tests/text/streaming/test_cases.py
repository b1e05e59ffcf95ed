"""Faults that streaming decoders have had, and the edges of the API."""

import random

import msgspec
import pytest

from tests.text.streaming.families import (
    BYTE_LEVEL,
    FALLBACK,
    FUSE,
    Family,
    chain,
    chunks,
    family,
    metaspace,
    replace,
    run,
    small_model,
    strip,
)
from tests.tokenizer_files import edited_copy
from tokend.errors import InvalidInput
from tokend.text.loading import load_model
from tokend.text.streaming import Detokenizer, step_each

EURO = [464, 368, 410]
BYTE_80 = 366


def opened(name="gemma4", skip=True, **options):
    return family(name).open(skip_special_tokens=skip, **options)


def one_by_one(sequence, ids):
    return [sequence.step([token_id]) for token_id in ids]


def test_the_first_token_after_a_prompt_keeps_its_space():
    sequence = opened("mistral")
    assert sequence.prefill([1, 22557], echo=False) == ""
    assert sequence.has_context
    assert sequence.step([1526]) == " world"


def test_an_echo_drops_only_the_opening_bos():
    sequence = opened("mistral", skip=False)
    assert [sequence.prefill([i], echo=True) for i in (1, 22557, 1)] == ["", "Hello", "<s>"]


@pytest.mark.parametrize("name", ["gemma4", "gemma3"])
def test_an_echo_is_the_same_whether_or_not_the_post_processor_adds_a_bos(name):
    for prompt in ([2, 9259, 1902], [9259, 1902]):
        assert opened(name, skip=False).prefill(prompt, echo=True) == "Hello world"
    assert opened(name, skip=False).prefill([1902], echo=True) == " world"


def test_a_character_appears_when_its_last_byte_does():
    assert one_by_one(opened(), EURO) == ["", "", "€"]


def test_valid_bytes_stand_when_invalid_ones_follow():
    rng = random.Random(0)
    assert {run(opened(), chunks(rng, [432, 398, 432, 237167])) for _ in range(50)} == {"\u00a0\ufffd»"}


def test_a_character_survives_invalid_bytes_before_it():
    assert run(opened(), [[BYTE_80, *EURO[:2], *EURO, *EURO[:2]]]) == "\ufffd\ufffd\ufffd€\ufffd\ufffd"


def test_invalid_bytes_are_marked_as_they_arrive_and_leave_no_state():
    sequence = opened()
    before = sequence.checkpoint()
    assert one_by_one(sequence, [BYTE_80] * 10_000) == ["\ufffd"] * 10_000
    assert sequence.checkpoint() == before


@pytest.mark.parametrize("echo", [False, True])
def test_a_prompt_may_end_inside_a_character(echo):
    sequence = opened()
    assert sequence.prefill([2, 9259, *EURO, *EURO[:2]], echo) == ("Hello€" if echo else "")
    assert one_by_one(sequence, [EURO[2], 1902]) == ["€", " world"]


@pytest.mark.parametrize("unknown", [262_144, 2**32 - 1, -1])
def test_an_unknown_id_gives_no_text_and_is_counted(unknown):
    sequence = opened()
    assert one_by_one(sequence, [464, unknown, 368, 410, unknown]) == ["", "", "", "€", ""]
    assert sequence.unknown_ids == 2


def test_a_stop_string_is_held_back_until_it_matches_or_fails():
    f = family("gemma4")
    stop = " zeta eta theta"
    matching, failing, unfinished = (opened(stop_strings=[stop]) for _ in range(3))
    assert one_by_one(matching, f.encode("go zeta eta theta on")) == ["go", "", "", "", ""]
    assert (matching.stop, matching.finish()) == (stop, "")
    assert one_by_one(failing, f.encode("go zeta eta on")) == ["go", "", "", " zeta eta on"]
    assert (unfinished.step(f.encode("go zeta eta")), unfinished.finish()) == ("go", " zeta eta")
    assert failing.stop is unfinished.stop is None


def test_a_stop_id_releases_what_was_held_and_gives_no_text_itself():
    sequence = opened(skip=False, stop_strings=["Hello there"], stop_ids=[0])
    assert one_by_one(sequence, [9259, 0, 1902]) == ["", "Hello", ""]
    assert sequence.stop == 0


def test_a_prompt_never_matches_a_stop():
    sequence = opened(stop_strings=["Hello", "o w"], stop_ids=[9259])
    assert sequence.prefill([9259], echo=True) == "Hello"
    assert (sequence.step([1902]), sequence.stop) == (" world", None)


@pytest.mark.parametrize("token_id", [9259, BYTE_80])
def test_only_the_tail_of_a_silent_prompt_is_read(token_id):
    class Prompt:
        def __len__(self):
            return 10**9

        def __getitem__(self, part):
            assert len(range(10**9)[part]) <= 64
            return [token_id] * len(range(10**9)[part])

    sequence = opened()
    sequence.prefill(Prompt(), echo=False)
    assert sequence.has_context


def test_skipped_specials_and_loose_bytes_are_not_context():
    for tail in ([0] * 64, [0] * 62 + EURO[1:], []):
        sequence = opened()
        sequence.prefill(tail, echo=False)
        assert not sequence.has_context
    sequence = opened()
    sequence.prefill([9259, 464] + [0] * 1000, echo=False)
    assert (sequence.has_context, sequence.step(EURO[1:])) == (True, "€")


@pytest.mark.parametrize("name", ["gemma4", "gemma3", "mistral", "qwen3", "bert", "t5"])
def test_ordinary_text_changes_no_checkpoint(name):
    sequences = [opened(name), opened(name, stop_strings=["\nUser:"], stop_ids=[0])]
    ids = family(name).encode("The quick brown fox jumps over the lazy dog.")
    for sequence in sequences:
        sequence.prefill(ids, echo=False)
    assert [step_each(sequences, [i, i])[1] for i in ids] == [[]] * len(ids)


def test_one_sequence_may_come_several_times_in_a_step():
    assert step_each([opened()] * 4, [*EURO[:2], 9259, 1902])[0] == ["", "", "\ufffd\ufffdHello", " world"]


def test_a_checkpoint_needs_nothing_from_the_detokenizer_that_made_it():
    options = {"skip_special_tokens": True, "stop_strings": ["Hello€!"]}
    first = family("gemma4").open(**options)
    assert first.step([9259, *EURO[:2]]) == ""
    second = Detokenizer(family("gemma4").model).open(**options, checkpoint=first.checkpoint())
    assert second.step([EURO[2], 1902]) == "Hello€ world"


def test_a_damaged_checkpoint_is_refused_or_harmless():
    rng = random.Random(0)
    options = {"stop_strings": ["ab"], "stop_ids": [1]}
    sequence = opened("demo", **options)
    good = msgspec.msgpack.decode(sequence.checkpoint())
    junk = [None, True, -1, 7, 2**63, 1.5, "x", b"\xff", b"a", b"\xe2" * 9, [], {}, [[]]]
    damaged = [sequence.checkpoint()[:-1], b"\x91" * 50_000, *(rng.randbytes(9) for _ in range(200))]
    for value in junk:
        for index in range(len(good)):
            damaged.append(msgspec.msgpack.encode([*good[:index], value, *good[index + 1 :]]))
        for index in range(len(good[0])):
            damaged.append(
                msgspec.msgpack.encode([[*good[0][:index], value, *good[0][index + 1 :]], *good[1:]])
            )
    refused = 0
    for checkpoint in damaged:
        try:
            resumed = opened("demo", checkpoint=checkpoint, **options)
        except InvalidInput as error:
            refused += "checkpoint" in str(error)
        else:
            assert run(resumed, [family("demo").encode("hi")]) in ("hi", "")
            assert resumed.checkpoint()
    assert refused > len(damaged) - 10


def test_an_empty_stop_string_is_refused():
    with pytest.raises(InvalidInput, match="stop string is empty"):
        opened("demo", stop_strings=["x", ""])


@pytest.mark.parametrize(
    "decoder",
    [
        chain(FUSE, replace("ab", "c")),
        chain(BYTE_LEVEL, replace("a+$", "", "Regex")),
        chain(FALLBACK, strip(1)),
        chain(FALLBACK, metaspace("always")),
        chain(FUSE, strip(0, 1)),
    ],
)
def test_a_chain_that_cannot_be_streamed_exactly_says_so_when_opened(decoder):
    detokenizer = Detokenizer(small_model(decoder))
    with pytest.raises(InvalidInput, match=f"{decoder['decoders'][-1]['type']} decoder runs after"):
        detokenizer.open(skip_special_tokens=True)


@pytest.mark.parametrize("decoder", [BYTE_LEVEL, chain(BYTE_LEVEL, strip(1))])
def test_a_byte_level_model_matches_decode_whatever_is_added_to_it(tmp_path, decoder):
    added = {
        str(50257 + n): {"content": text}
        for n, text in enumerate(["café", "Ġé▁", "  ", "ĠĠĠx", "日本", "Ġin", "â"])
    }
    f = Family(
        load_model(str(edited_copy(tmp_path, "gpt2", {"decoder": decoder}, {"added_tokens_decoder": added})))
    )
    rng = random.Random(0)
    for _ in range(300):
        ids = f.random_ids(rng, broken=True)
        assert run(f.open(skip_special_tokens=False), chunks(rng, ids)) == f.decode(ids, False), ids
