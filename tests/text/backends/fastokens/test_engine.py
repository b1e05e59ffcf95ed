"""What surrounds fastokens: the fences, the cuts, and its thread."""

import functools
import gc
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

from harness.server import wait_until
from tests.serving import Server
from tests.text.backends.agreement.strings import awkward
from tests.text.backends.fastokens.generated import LETTERS, byte_level_json
from tests.text.backends.kernel.engines import assert_same_ids, encode, load
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.fastokens.cache_thread import CacheThread
from tokend.text.backends.fastokens.cuts import Cutter
from tokend.text.backends.fastokens.engine import FastokensEngine
from tokend.text.backends.fastokens.fences import Fence
from tokend.text.backends.interface import view_ids
from tokend.text.spec import AddedToken

PROSE = "It's a long prompt, naïve as 日本語, of 1234 words.\n" * 1500
TOKENIZER = byte_level_json(
    merges=[("Ġ", "a"), ("o", "n"), ("a", "a"), ("Ġ", "Ġ")], added=[("<|end|>", ["special"])]
)


class Spy:
    """Stands between the engine and fastokens."""

    def __init__(self, tokenizer):
        self.tokenizer, self.texts, self.threads = tokenizer, [], set()

    def encode_batch_flat(self, texts, *flags):
        self.texts += texts
        self.threads.add(threading.current_thread())
        return self.tokenizer.encode_batch_flat(texts, *flags)


def backends(tokenizer=TOKENIZER, **settings):
    spec, library = load(tokenizer)
    backend = FastokensEngine(spec, library, **settings)
    backend._tokenizer = spy = Spy(backend._tokenizer)
    return backend, library, spy


@pytest.mark.parametrize(
    ("family", "normalizer", "text"),
    [
        ("o200k", None, "it'ſ"),
        ("Llama 3", None, "'ſa"),
        ("DeepSeek V3", None, "\u3097あ\u3040語"),
        ("Qwen 2", {"type": "NFC"}, "x\u0898\u0323"),
        ("Qwen 2", {"type": "NFC"}, "\U000105d2\u0307"),
    ],
)
def test_each_fence_is_needed_and_holds(monkeypatch, family, normalizer, text):
    spelled = bytes_to_token(text.encode())
    merges = list(pairwise(spelled))
    tokenizer = byte_level_json(family, merges[::-1], {}, {}, LETTERS, normalizer=normalizer)
    backend, library, _ = backends(tokenizer, least_batch_bytes=0)
    assert encode(backend, [text]) == encode(library, [text])
    monkeypatch.setattr(Fence, "stops", lambda *_: False)
    assert encode(backend, [text]) != encode(library, [text])


def test_only_the_fenced_piece_of_a_long_text_goes_to_the_library():
    backend, library, spy = backends(piece_bytes=1000)
    text = f"{PROSE}'ſ{PROSE}"
    assert_same_ids(backend, library, [text], flags=[(False, False)])
    assert 0 < len(text) - sum(map(len, spy.texts)) < 1200


@pytest.mark.parametrize("unit", ["a", " ", "語"])
def test_a_long_run_with_no_cut_goes_to_the_library(unit):
    backend, library, spy = backends()
    assert_same_ids(backend, library, [PROSE + unit * 100_000 + PROSE], flags=[(False, False)])
    assert spy.texts
    assert not any(unit * 1000 in text for text in spy.texts)


def test_no_cut_falls_where_an_added_token_may_be():
    def pieces(*added):
        return [*Cutter(added, 1).pieces(b"go on,then stop")]

    assert pieces() == [b"go", b" on", b",then", b" stop"]
    assert pieces(AddedToken(0, "n,t")) == [b"go", b" on,then", b" stop"]
    assert pieces(AddedToken(0, "go", rstrip=True)) == [b"go on", b",then stop"]


def test_invalid_utf8_fails_alone_and_names_its_position():
    backend, library, _ = backends()
    prose = PROSE.encode()
    texts = [prose + b"\xff" + prose, prose, b"", b"\xe8\xaa", prose * 4 + b"\xed\xa0\x80", b"last"]
    assert_same_ids(backend, library, texts)


def test_the_thread_and_its_cache_are_replaced_after_enough_ids():
    backend, library, spy = backends(ids_per_thread=100_000)
    for _ in range(6):
        assert encode(backend, [PROSE]) == encode(library, [PROSE])
    assert len(spy.threads) == 3
    assert not any(thread.is_alive() for thread in spy.threads)


def test_the_thread_ends_with_its_engine():
    backend, _, spy = backends()
    encode(backend, [PROSE])
    [thread] = spy.threads
    del backend
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_a_second_caller_does_not_wait_for_the_first():
    thread, started, finish = CacheThread(100), threading.Event(), threading.Event()

    def slow():
        started.set()
        finish.wait(10)
        return b"slow", b""

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(thread.run, slow)
        started.wait(10)
        assert thread.run(lambda: (b"next", b"")) is None
        finish.set()
        assert first.result() == (b"slow", b"")
    assert thread.run(lambda: (b"next", b"")) == (b"next", b"")


def test_many_callers_while_the_thread_is_replaced():
    backend, library, spy = backends(piece_bytes=50, least_batch_bytes=0, ids_per_thread=3000)
    batches = [awkward(random.Random(seed), 40, ["<|end|>"]) for seed in range(300)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(functools.partial(encode, backend), batches))
    assert results == [encode(library, batch) for batch in batches]
    assert spy.texts


def test_a_failure_in_fastokens_is_logged_without_the_text(caplog):
    backend, library, spy = backends()
    spy.tokenizer = None
    assert encode(backend, [PROSE]) == encode(library, [PROSE])
    assert caplog.messages == ["fastokens failed, so the library encodes"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_a_thread_of_its_own():
    backend, _, spy = backends()
    expected = encode(backend, [PROSE])
    if (child := os.fork()) == 0:
        try:
            os._exit(encode(backend, [PROSE]) != expected or len(spy.threads) != 2)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_server_answers_as_with_the_library_and_starts_no_pool(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    text = PROSE * 4 + "<|end|>"
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": PROSE}]

    def answers(server):
        with server.client() as client:
            plain = client.encode(text, offsets="chars")
            with client.decode_stream() as stream:
                streamed = "".join(map(stream.step, plain.ids[:99]))
            return (
                (plain.ids, plain.offsets, client.decode(plain), streamed),
                client.encode(text, split_special_tokens=True).ids,
                [client.encode_chat(chat, escape_content=escape).ids for escape in (True, False, False)],
            )

    with (
        Server(tmp_path, env={"FASTOKENS_BPE_THREADS": "8"}) as server,
        Server(tmp_path, "--engine=library") as reference,
    ):
        got = answers(server)
        assert got == answers(reference)
        assert got[0][0] == view_ids(encode(load(TOKENIZER)[1], [text])[0]).tolist()
        with server.client() as client:
            assert client.info().models[0].engine == "fastokens"
        ours, theirs = (psutil.Process(each.worker_pids()[0]) for each in (server, reference))
        wait_until(lambda: ours.num_threads() == theirs.num_threads() + 1, 5)
        assert (
            psutil.Process(server.process.pid).num_threads()
            == psutil.Process(reference.process.pid).num_threads()
        )
