"""Three replicas, reached through the client's own round-robin and through the shipped HAProxy config."""

import contextlib
import json
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.pool import Pool
from tests.serving import wait_until
from tests.tokenizer_files import DEMO, edited_copy, model, program, reference
from tokend_client import Client, FingerprintMismatch, ModelNotFound, Unavailable

TEXT = "The replicas agree: größer, 世界 and 🦜 alike."


def ids_of(text):
    return list(reference("demo").encode(text).ids)


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture(scope="module")
def replicas(pool):
    return [
        pool.start_replica(),
        pool.start_replica(),
        pool.start_replica("--max-connection-age=2", workers=2),
    ]


@pytest.fixture(scope="module")
def mismatched(pool, tmp_path_factory):
    """It has the same model name, and the ids of two tokens swapped."""
    bpe = json.loads((DEMO / "tokenizer.json").read_bytes())["model"]
    tokens = {number: token for token, number in bpe["vocab"].items()}
    first, second = ids_of(TEXT)[1:3]
    bpe["vocab"] |= {tokens[first]: second, tokens[second]: first}
    return pool.start_replica(
        f"demo={edited_copy(tmp_path_factory.mktemp('other'), tokenizer={'model': bpe})}"
    )


@pytest.fixture(params=["dns", "haproxy"])
def way(request):
    if request.param == "haproxy":
        program("haproxy")  # Skips before the test starts anything.
    return request.param


@pytest.fixture
def address_of(way, pool):
    """Makes these replicas the pool, and gives what a client should call."""
    with contextlib.ExitStack() as proxies:

        def address_of(members):
            pool.members = list(members)
            return pool.dns_target if way == "dns" else proxies.enter_context(pool.haproxy())[0]

        yield address_of


@contextlib.contextmanager
def connected(address, members, **settings):
    with Client(address, **settings) as client:
        wait_until(lambda: reaches_all(client, members))
        yield client


def shares(members, work, **labels):
    """How many requests each member took during the work."""

    def counts():
        return [member.metric("tokend_requests_total", **labels) for member in members]

    before = counts()
    work()
    return [after - earlier for after, earlier in zip(counts(), before, strict=True)]


def reaches_all(client, members):
    with contextlib.suppress(Unavailable):
        return all(shares(members, lambda: [client.info() for _ in range(12)], method="GetInfo"))


def encode_checked(client, calls):
    for number in range(calls):
        assert client.encode(f"{TEXT} {number}").ids == ids_of(f"{TEXT} {number}")


def streamed(stream, ids):
    return "".join(map(stream.step, ids))


def encode_concurrently(client):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(encode_checked, [client] * 8, [20] * 8))


def test_calls_spread_over_every_replica(address_of, replicas):
    with connected(address_of(replicas), replicas) as client:
        # A replica misses its turns while it reconnects, so a round may have to be repeated.
        wait_until(lambda: min(shares(replicas, lambda: encode_checked(client, 90), method="Encode")) >= 25)


def test_streams_long_prompts_and_errors_get_through(address_of, replicas):
    with Client(address_of(replicas)) as client:
        assert any(shares(replicas, lambda: encode_concurrently(client), method="EncodeStream"))
        stream = client.decode_stream()
        assert streamed(stream, ids_of(TEXT)) + stream.finish() == TEXT
        assert client.encode(TEXT * 20_000).ids == ids_of(TEXT * 20_000)
        with pytest.raises(ModelNotFound, match="absent"):
            client.encode(TEXT, model="absent")


def test_a_pin_keeps_a_replica_with_other_files_out(address_of, replicas, mismatched):
    members = [*replicas[:2], mismatched]
    address, pin = address_of(members), model("demo").fingerprint
    with connected(address, members) as unpinned:
        assert wait_until(lambda: unpinned.encode(TEXT).ids != ids_of(TEXT))

    with connected(address, members, fingerprint=pin) as pinned:
        assert any(shares([mismatched], lambda: encode_checked(pinned, 30), status="FAILED_PRECONDITION"))
        encode_concurrently(pinned)

    def decode():
        # A client keeps its decode stream open, so each try takes a new client.
        with Client(address, fingerprint=pin, connections=1) as client:
            stream = client.decode_stream()
            assert streamed(stream, ids_of(TEXT)) + stream.finish() == TEXT

    wait_until(lambda: any(shares([mismatched], decode, status="FAILED_PRECONDITION")))


def test_a_pin_that_no_replica_has_is_an_error(address_of, mismatched, way):
    pin = model("demo").fingerprint
    with connected(address_of([mismatched]), [mismatched], fingerprint=pin, retries=2) as client:
        with pytest.raises(FingerprintMismatch):
            client.encode(TEXT)
        with pytest.raises(FingerprintMismatch):
            client.decode_stream()


def test_a_draining_replica_loses_its_calls_and_hands_on_its_streams(address_of, replicas, pool):
    leaving = pool.start_replica("--drain-delay=60")
    pool.callback(leaving.process.kill)  # Or a failure here would cost the whole delay, in another test.
    members = [*replicas[:2], leaving]
    address, ids = address_of(members), ids_of(TEXT)
    # With no retries, only the health check can steer calls away.
    with connected(address, members, retries=0) as client, contextlib.ExitStack() as others:

        def open_on_leaving():
            stream = others.enter_context(Client(address, connections=1)).decode_stream()
            return leaving.metric("tokend_open_sequences") and stream

        stream = wait_until(open_on_leaving)
        text = streamed(stream, ids[:-9])

        leaving.process.send_signal(signal.SIGTERM)
        wait_until(lambda: shares([leaving], lambda: encode_checked(client, 12), method="Encode") == [0])
        assert leaving.get("/readyz")[0] == 503
        text += streamed(stream, ids[-9:-7])

        leaving.stop()  # The second signal ends it at once.
        assert text + streamed(stream, ids[-7:]) + stream.finish() == TEXT
        encode_checked(client, 12)


def test_a_new_replica_is_found(address_of, replicas, pool):
    """The last replica's --max-connection-age is what makes the client look again."""
    with connected(address_of(replicas[1:]), replicas[1:]) as client:
        pool.members.append(replicas[0])
        assert wait_until(lambda: reaches_all(client, replicas))


def test_haproxy_reaches_every_worker_and_carries_http(pool, replicas):
    two_workers = replicas[2]
    pool.members = [two_workers]

    def by_worker():
        return [two_workers.metric("tokend_worker_requests_total", worker=worker) for worker in "01"]

    before = by_worker()
    with pool.haproxy() as (grpc, http), connected(grpc, [two_workers], connections=24) as client:
        encode_checked(client, 48)
        assert all(after > earlier for after, earlier in zip(by_worker(), before, strict=True))
        body, headers = json.dumps({"prompt": TEXT}).encode(), {"content-type": "application/json"}
        request = urllib.request.Request(f"http://{http}/tokenize", body, headers)
        with urllib.request.urlopen(request, timeout=10) as reply:
            assert json.load(reply)["tokens"] == ids_of(TEXT)
