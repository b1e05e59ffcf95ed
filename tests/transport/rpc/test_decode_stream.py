"""Streaming decode over the wire. The rules themselves are in tests/text/streaming."""

import random

import grpc
import pytest

from tests.raw_grpc import pb, stream
from tests.serving import wait_until
from tests.tokenizer_files import reference
from tokend_client import InvalidArgument

LIBRARY = reference("demo")


def bare(text, library=LIBRARY):
    return library.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("name", "prompt", "steps", "texts"),
    [
        ("mistral", [1, 22557], [[1526]], [" world", ""]),
        ("gemma4", [], [[464], [368], [410]], ["", "", "€", ""]),
        ("gemma4", [], [[432, 398, 432, 237167]], ["\u00a0\ufffd»", ""]),
        ("gemma4", [], [[366] * 10_000], ["\ufffd" * 10_000, ""]),
        ("gemma4", [9259, 464, 368], [[410], [464]], ["€", "", "\ufffd"]),
        ("gemma3", [2, 9259, 464, 368], [[410], [464]], ["€", "", "\ufffd"]),
        ("mistral", [1, 22557, *[2] * 500], [[1526]], [" world", ""]),
        ("mistral", [1, *[22557] * 5000, *[2] * 500], [[1526]], [" world", ""]),
    ],
    ids=range(8),
)
def test_known_streams(real_server, name, prompt, steps, texts):
    with real_server.client(model=name) as client:
        sequence = client.decode_stream(prompt)
        assert [*map(sequence.step, steps), sequence.finish()] == texts


@pytest.mark.parametrize("echo", [False, True])
def test_a_prompt_whole_or_token_by_token(client, echo):
    prompt, first = LIBRARY.encode("Hello € " * 600 + "Hello").ids, bare(" world")
    whole = client.decode_stream(prompt, skip_special_tokens=False, echo=echo)
    assert whole.prompt_text == LIBRARY.decode(prompt) * echo
    sequential = client.decode_stream(skip_special_tokens=False, echo=echo)
    assert "".join(sequential.prefill([token]) for token in prompt[:36]) == LIBRARY.decode(prompt[:36]) * echo
    assert whole.step(first) == sequential.step(first) == " world"


def test_the_loop_runs_while_a_padded_prompt_is_read(demo_server):
    def steps_and_sequences():
        samples = demo_server.samples()
        steps = [
            s for s in samples if s.name == "tokend_requests_total" and "DecodeStream" in s.labels.values()
        ]
        return sum(s.value for s in steps), sum(s.value for s in samples if s.name == "tokend_open_sequences")

    wait_until(lambda: not demo_server.metric("tokend_open_sequences"))
    steps, _ = steps_and_sequences()
    prompt = {"sequence": 1, "ids": [*bare("€")[:2], *[0] * 3_000_000]}
    with stream(demo_server, "DecodeStream") as (send, replies):
        send(
            pb.DecodeStreamRequest(open=[{"sequence": 1}], prefill=[prompt], sequences=[1], ids=bare("€")[2:])
        )
        wait_until(lambda: steps_and_sequences() == (steps, 1), 10)
        assert next(replies).texts == ["€"]


def test_many_streams_step_in_one_message(demo_server, client):
    rng = random.Random(0)
    texts = ["".join(rng.choices(["the ", "€", "🙂", "river", "\n"], k=30)) for _ in range(20)]
    remaining, outputs = [bare(text) for text in texts], [""] * len(texts)
    streams = [client.decode_stream() for _ in texts]
    messages, steps = demo_server.metric("tokend_requests_total", method="DecodeStream"), 0
    while any(remaining):
        if steps % 2 and all(remaining):
            ids = [run.pop(0) for run in remaining]
        else:
            ids = [[run.pop(0) for _ in range(min(len(run), rng.randrange(4)))] for run in remaining]
        outputs = [old + new for old, new in zip(outputs, client.step_streams(streams, ids), strict=True)]
        steps += 1
    assert outputs == texts
    assert demo_server.metric("tokend_requests_total", method="DecodeStream") == messages + steps


def test_stops(client):
    sequence = client.decode_stream(bare("a"), stop=[" the river town"], stop_ids=[1])
    steps = [" the", " river", " water", " the", " river", " town", " more"]
    assert [sequence.step(bare(step)) for step in steps] == ["", "", " the river water", "", "", "", ""]
    assert sequence.stop == " the river town"

    sequence = client.decode_stream(bare("a"), stop=" the river town", stop_ids=[0])
    assert (sequence.step([*bare(" the"), 0, *bare("x")]), sequence.stop) == (" the", 0)

    sequence = client.decode_stream(bare("a"), stop=" the river town")
    assert (sequence.step(bare(" the")), sequence.finish(), sequence.stop) == ("", " the", None)
    with pytest.raises(InvalidArgument, match="already finished"):
        sequence.step(5)


def test_an_unknown_id_is_counted_and_every_stream_goes_on(demo_server, client):
    counted = demo_server.metric("tokend_unknown_ids_total")
    padded, other = client.decode_stream(), client.decode_stream()
    assert client.step_streams([padded, other], [999_999, *bare("a")]) == ["", "a"]
    assert (padded.step(bare("b")), padded.unknown_ids) == ("b", 1)
    assert demo_server.metric("tokend_unknown_ids_total") == counted + 1


def test_sequences_are_freed_on_finish_drop_and_disconnect(demo_server):
    wait_until(lambda: not demo_server.metric("tokend_open_sequences"))
    with demo_server.client() as client:
        finished, dropped, kept = (client.decode_stream() for _ in range(3))
        with client.decode_stream():
            assert demo_server.metric("tokend_open_sequences") == 4
        del dropped
        finished.finish()
        assert demo_server.metric("tokend_open_sequences") == 1
        assert kept.step(bare("a")) == "a"
    wait_until(lambda: not demo_server.metric("tokend_open_sequences"))
    assert demo_server.metric("tokend_inflight_bytes") == 0


def test_the_protocol_from_the_contract_alone(demo_server):
    euro = bare("€")
    with stream(demo_server, "DecodeStream") as (send, replies):
        opening = [{"sequence": 1}, {"sequence": 2, "checkpoint": b"junk"}]
        send(pb.DecodeStreamRequest(open=opening, sequences=[1, 2, 3], ids=[euro[0]] * 3))
        reply = next(replies)
        assert reply.texts == ["", "", ""]
        assert {update.sequence: update.error.code for update in reply.updates} == {1: 0, 2: 3, 3: 3}
        checkpoint = reply.updates[0].checkpoint

        send(pb.DecodeStreamRequest(sequences=[1], ids=[5, 6]))
        with pytest.raises(grpc.RpcError, match="do not agree"):
            next(replies)

    with stream(demo_server, "DecodeStream") as (send, replies):
        opening = [{"sequence": 9, "checkpoint": checkpoint}]
        send(pb.DecodeStreamRequest(open=opening, sequences=[9], ids=euro[1:], id_counts=[2], finish=[9]))
        assert next(replies).texts == ["€"]
