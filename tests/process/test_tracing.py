"""Spans, as OTLP receivers on loopback get them from real servers and clients."""

import asyncio
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest

from tests.raw_grpc import call
from tests.serving import Server, wait_until
from tests.transport.http import calling
from tokend.process.tracing import load_exporter, worker_tracer
from tokend_client import AsyncClient, ModelNotFound
from tokend_client.proto import tokenizer_pb2 as pb

pytest.importorskip("opentelemetry.sdk")
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

TEXT = "PRIVATE words, which no span may have"


class Receiver:
    """Takes OTLP over both HTTP and gRPC."""

    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                exports.append(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        export = grpc.unary_unary_rpc_method_handler(lambda data, _: exports.append(data) or b"")
        service = "opentelemetry.proto.collector.trace.v1.TraceService"
        handlers = [grpc.method_handlers_generic_handler(service, {"Export": export})]
        self._grpc = grpc.server(ThreadPoolExecutor(1), handlers)
        self._ports = {
            "grpc": self._grpc.add_insecure_port("127.0.0.1:0"),
            "http/protobuf": self._http.server_port,
        }
        self._grpc.start()

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def by_resource(self):
        return [
            each
            for data in self.exports
            for each in ExportTraceServiceRequest.FromString(data).resource_spans
        ]

    def spans(self, trace_id=None):
        spans = [span for each in self.by_resource() for scope in each.scope_spans for span in scope.spans]
        return [span for span in spans if trace_id in (None, int.from_bytes(span.trace_id))]

    def span(self, trace_id):
        [span] = wait_until(lambda: self.spans(trace_id))
        return span

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None).wait()


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def within(trace_id, sampled=True):
    state = trace.TraceState([("vendor", f"v{trace_id}")])
    context = trace.SpanContext(trace_id, trace_id + 7, False, trace.TraceFlags(sampled), state)
    return trace.use_span(trace.NonRecordingSpan(context))


def traceparent(trace_id):
    return f"00-{trace_id:032x}-{trace_id + 7:016x}-01"


@pytest.fixture(scope="module")
def receiver():
    yield (receiver := Receiver())
    receiver.close()


@pytest.fixture(scope="module")
def traced(receiver):
    env = receiver.variables("http/protobuf") | {"OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Server("--batch-wait-ms", 20, env=env) as server:
        yield server
    assert not any(b"PRIVATE" in data for data in receiver.exports)


def test_a_span_has_its_callers_context_and_the_sizes_and_times(traced, receiver):
    with traced.client() as client, within(1):
        before = time.time_ns()
        client.encode(TEXT, max_tokens=5, request_id="r1")
        after = time.time_ns()
    span = receiver.span(1)
    assert (span.name, span.kind) == ("tokend.v1.Tokenizer/Encode", Span.SPAN_KIND_SERVER)
    assert (int.from_bytes(span.parent_span_id), span.trace_state) == (8, "vendor=v1")
    assert before < span.start_time_unix_nano < span.end_time_unix_nano < after
    found = {name.removeprefix("tokend."): value for name, value in attributes(span).items()}
    queue, engine = found.pop("queue_ms"), found.pop("engine_ms")
    assert 15 < queue < queue + engine < (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6
    assert len(TEXT) < found.pop("request_bytes") < len(TEXT) + 20
    assert found == {
        "method": "Encode", "model": "demo", "status": "OK", "worker": 0, "request_id": "r1",
        "batch_size": 1, "tokens": 5, "truncated": True,
    }  # fmt: skip
    assert attributes(receiver.by_resource()[0].resource)["service.name"] == "tokend"


def test_every_kind_of_work_counts_its_ids(traced, receiver):
    chat = [{"role": "user", "content": TEXT}]
    calls = [
        lambda: len(client.encode(TEXT * 1000)),
        lambda: sum(map(len, client.encode_batch([TEXT, "two"]))),
        lambda: len(client.encode_chat(chat)),
        lambda: len(client.render({"messages": chat})),
        lambda: client.decode([40, 41, 42]) and 3,
    ]
    with traced.client() as client:
        for trace_id, count in enumerate(calls, 10):
            with within(trace_id):
                assert count() == attributes(receiver.span(trace_id))["tokend.tokens"]


def test_a_failure_has_its_status_and_not_its_message(traced, receiver):
    with traced.client() as client, within(20), pytest.raises(ModelNotFound, match="PRIVATE"):
        client.encode(TEXT, model="PRIVATE")
    assert receiver.span(20).status == Status(code=Status.STATUS_CODE_ERROR, message="NOT_FOUND")


def test_http_takes_the_header(traced, receiver):
    reply = calling.call(traced.http, "/tokenize", {"prompt": TEXT}, {"traceparent": traceparent(30)})
    span = receiver.span(30)
    assert (span.name, attributes(span)["tokend.tokens"]) == ("/tokenize", reply.value["count"])


@pytest.mark.parametrize("kind", ["asyncio", "threads"])
def test_coalesced_calls_keep_their_own_contexts(traced, receiver, kind):
    trace_ids = range(100, 116) if kind == "asyncio" else range(200, 216)

    async def in_tasks():
        async def encode(trace_id):
            with within(trace_id):
                return await client.count(TEXT * (trace_id % 100 + 1))

        async with AsyncClient(traced.address) as client:
            return await asyncio.gather(*map(encode, trace_ids))

    def in_threads():
        def encode(trace_id):
            with within(trace_id):
                return client.count(TEXT * (trace_id % 100 + 1))

        with traced.client() as client, ThreadPoolExecutor(16) as pool:
            return list(pool.map(encode, trace_ids))

    counts = asyncio.run(in_tasks()) if kind == "asyncio" else in_threads()
    spans = [receiver.span(trace_id) for trace_id in trace_ids]
    assert [attributes(span)["tokend.tokens"] for span in spans] == counts
    assert [span.trace_state for span in spans] == [f"vendor=v{trace_id}" for trace_id in trace_ids]
    assert sum(span.name.endswith("/EncodeStream") for span in spans) > 1


def test_which_requests_get_a_span(traced, receiver):
    with traced.client() as client:
        with within(40, sampled=False):
            client.encode(TEXT, request_id="unsampled")
        with client.decode_stream() as stream:
            stream.step(40)
        client.info()
        client.encode(TEXT, request_id="no parent")
        metadata = [("traceparent", "PRIVATE"), ("x-request-id", "bad parent")]
        call(traced, "Encode", pb.EncodeRequest(text=TEXT), metadata=metadata)
        with within(41):
            client.encode(TEXT)
    receiver.span(41)  # One worker exports in order.
    roots = [span for span in receiver.spans() if not span.parent_span_id]
    assert [attributes(span).get("tokend.request_id") for span in roots] == ["no parent", "bad parent"]
    assert not receiver.spans(40) and "PRIVATE" not in traced.output


def test_every_worker_flushes_over_grpc_at_a_drain(tmp_path):
    receiver = Receiver()
    env = receiver.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "named"}
    with Server("--listen", f"unix:{tmp_path}/s", workers=2, env=env) as server:
        for worker in (0, 1):
            with grpc.insecure_channel(f"{server.address}.{worker}") as channel:
                channel.unary_unary("/tokend.v1.Tokenizer/Encode")(b"", timeout=30)
        assert not receiver.exports
    receiver.close()
    assert sorted(attributes(span)["tokend.worker"] for span in receiver.spans()) == [0, 1]
    assert len({span.trace_id for span in receiver.spans()}) == 2
    assert {attributes(each.resource)["service.name"] for each in receiver.by_resource()} == {"named"}


def test_a_collector_that_never_answers_costs_only_spans():
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{stalled.getsockname()[1]}",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        with Server(env=env) as server, server.client() as client:
            assert len({client.count(TEXT) for _ in range(50)}) == 1
            assert server.stop() == 0
    warnings = [line["message"] for line in server.logs if line["level"] != "info"]
    assert 1 <= len(server.logged("Queue full")) <= 2
    assert warnings[-1].startswith("the last spans were not exported")


def test_only_the_named_propagators_are_heard(receiver):
    env = receiver.variables("http/protobuf") | {"OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Server(env=env | {"OTEL_PROPAGATORS": "baggage"}) as server:
        headers = {"traceparent": traceparent(60), "x-request-id": "orphan"}
        calling.call(server.http, "/tokenize", {"prompt": "a"}, headers)
    [span] = [each for each in receiver.spans() if attributes(each).get("tokend.request_id") == "orphan"]
    assert not span.parent_span_id and not receiver.spans(60)
    with Server(env=env | {"OTEL_PROPAGATORS": "absent"}) as server:
        assert "OTEL_PROPAGATORS" in server.output and not server.logged("traces are on")


def test_nothing_of_opentelemetry_is_imported_when_off():
    verbose = [sys.executable, "-v", "-m", "tokend"]
    with Server(command=verbose) as server, server.client() as client, within(50):
        client.encode(TEXT)
    assert "import 'tokend.scheduling.batcher'" in server.output
    assert "import 'opentelemetry" not in server.output


@pytest.mark.parametrize(
    ("variables", "is_on", "advice"),
    [
        ({"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False, ""),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True, ""),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"}, True, ""),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "True"}, False, ""),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}, False, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, False, "OTEL_TRACES_EXPORTER=otlp"),
        (
            {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
            False,
            "http/protobuf",
        ),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False, "tokend[traces]"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, False, "max_queue_size"),
    ],
)
def test_the_variables(monkeypatch, caplog, request, variables, is_on, advice):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    load_exporter.cache_clear()
    request.addfinalizer(load_exporter.cache_clear)
    with caplog.at_level("WARNING"), worker_tracer(0) as tracer:  # With no span, nothing is sent.
        assert (tracer is not None) == is_on
    assert advice in caplog.text and bool(advice) == bool(caplog.text)
