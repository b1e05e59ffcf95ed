"""Scheduling, seen from outside through real connections and the metrics."""

import contextlib
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.raw_grpc import channel, method, pb, stream
from tests.serving import Server, wait_until
from tests.tokenizer_files import reference

LIBRARY = reference("demo")
# One word to the tokenizer, so that no cache makes it quick.
LONG_TEXT = "the river and the water " * 200_000


@pytest.fixture(scope="module")
def slow_server():
    with Server("--engine", "library", "--max-queue-bytes", "8MiB", "--max-queue-ms", 60_000) as server:
        yield server


def start_running(server, encode, request):
    """Gives the call's future, once the request has left the queue for the engine."""
    before = server.metric("tokend_queue_wait_seconds_count", lane="long")
    future = encode.future(request)
    wait_until(lambda: server.metric("tokend_queue_wait_seconds_count", lane="long") > before)
    return future


def test_separate_clients_share_a_batch():
    texts = [f"client {number}" for number in range(8)]
    full = sum(len(text) + 64 for text in texts)
    with Server("--batch-wait-ms", 60_000, "--batch-bytes", full) as server, contextlib.ExitStack() as stack:
        methods = [method(stack.enter_context(channel(server.address)), "Encode") for _ in texts]
        bad = b"\x0a\x08client \xff"
        requests = [bad, *(pb.EncodeRequest(text=text) for text in texts[1:])]
        failed, *futures = [encode.future(request) for encode, request in zip(methods, requests, strict=True)]
        assert [future.result().ids for future in futures] == [LIBRARY.encode(text).ids for text in texts[1:]]
        assert failed.code() == grpc.StatusCode.INVALID_ARGUMENT and "client" not in failed.details()
        assert server.metric("tokend_batch_size_count") == 1
        assert server.metric("tokend_batch_size_sum") == 8


def test_short_requests_and_health_pass_a_long_prompt(slow_server):
    with channel(slow_server.address) as connection, slow_server.client() as client:
        long_call = start_running(slow_server, method(connection, "Encode"), pb.EncodeRequest(text=LONG_TEXT))
        assert client.encode("Hello").ids == LIBRARY.encode("Hello").ids
        assert health_pb2_grpc.HealthStub(connection).Check(health_pb2.HealthCheckRequest()).status == 1
        assert not long_call.done()
        assert long_call.result().count > 1_000_000


def test_a_five_megabyte_prompt_and_its_larger_reply(client):
    text = "1 € 🙂" * 500_000
    encoding = client.encode(text)
    assert len(text.encode()) == 5_000_000 and encoding.buffer.nbytes > 4 << 20
    assert encoding.ids == LIBRARY.encode(text).ids
    assert client.decode(encoding) == text


def test_a_full_queue_refuses_and_abandoned_requests_are_dropped(slow_server):
    server, request = slow_server, pb.EncodeRequest(text=LONG_TEXT, options={"count_only": True})
    encoded = server.metric("tokend_text_bytes_total", direction="encode")
    with channel(server.address) as connection:
        encode = method(connection, "Encode")
        running = start_running(
            server, encode, pb.EncodeRequest(text=LONG_TEXT * 6, options={"count_only": True})
        )
        cancelled = encode.future(request)
        wait_until(lambda: server.metric("tokend_queued_bytes"))
        refused = encode.future(request).exception()
        assert (
            refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "--max-queue-bytes" in refused.details()
        )
        cancelled.cancel()
        wait_until(lambda: not server.metric("tokend_queued_bytes"))
        assert encode.future(request, timeout=0.1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        running.result()
    wait_until(lambda: not server.metric("tokend_inflight_bytes"))
    assert server.metric("tokend_text_bytes_total", direction="encode") == encoded + 6 * len(LONG_TEXT)
    assert server.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED") == 1


def tagged(tag, text, **fields):
    return pb.TaggedRequest(tag=tag, encode=pb.EncodeRequest(text=text), **fields)


def test_each_streamed_request_has_its_own_fate(slow_server):
    long = "the river " * 100_000
    requests = [
        tagged(1, long),
        tagged(2, long, timeout_ms=1),
        tagged(3, long),
        tagged(4, "short"),
        pb.TaggedRequest(tag=5, encode={"model": "absent"}),
        pb.TaggedRequest(tag=6),
        pb.TaggedRequest(tag=7, chat={"messages": [{"role": "user", "content": "Hi"}]}),
        pb.TaggedRequest(tag=8, encode={}),
    ]
    with stream(slow_server, "EncodeStream") as (send, replies):
        send(pb.EncodeStreamRequest(requests=requests, cancel=[3, 99]))
        send(None)
        answers = {answer.tag: answer for reply in replies for answer in reply.responses}
    assert {tag: answer.error.code for tag, answer in answers.items()} == {
        1: 0, 2: 4, 3: 1, 4: 0, 5: 5, 6: 3, 7: 0, 8: 0
    }  # fmt: skip
    assert list(answers).index(4) < list(answers).index(1)
    assert [answers[tag].encode.ids for tag in (1, 4, 8)] == [
        LIBRARY.encode(t).ids for t in (long, "short", "")
    ]
    assert answers[7].chat.encoding.ids[0] == 2


def test_a_caller_that_does_not_read_is_slowed_down(demo_server):
    total, text = 4000, "1" * 4000
    before = demo_server.metric("tokend_requests_total", method="EncodeStream")

    def answered():
        return demo_server.metric("tokend_requests_total", method="EncodeStream") - before

    with stream(demo_server, "EncodeStream", **{"http2.bdp_probe": 0}) as (send, replies):
        for start in range(0, total, 100):
            send(pb.EncodeStreamRequest(requests=[tagged(tag, text) for tag in range(start, start + 100)]))
        send(None)
        stalled_at = 0
        while stalled_at != (stalled_at := wait_until(answered)):
            time.sleep(0.3)
        assert stalled_at < total / 2
        answers = [answer for reply in replies for answer in reply.responses]
    assert sorted(answer.tag for answer in answers) == list(range(total))
    assert {answer.encode.count for answer in answers} == {4001}
    wait_until(lambda: not demo_server.metric("tokend_inflight_bytes"))
