"""Who may reuse what, and the bound. Reuse shows here as two results that hold the same message object."""

import gc
import json
import tracemalloc

import pytest

from conformance.chat_reuse import body_of
from tests.text.prompts.renderers.template.conversations import BARE, assistant, user
from tests.tokenizer_files import model
from tokend.text.prompts.apis.requests import Request
from tokend.text.prompts.chat_encoder import LEAST_REUSED_BYTES, ChatEncoder
from tokend.text.prompts.reuse import chat_cache
from tokend.text.prompts.reuse.chat_cache import ChatCache


def send(encoder, topic, credential=None, salt=None, api="chat", content=None):
    messages = [user(f"{topic} {'words ' * 2000}"), assistant(content or "Yes"), user("And?")]
    body = body_of(api, {"input" if api == "responses" else "messages": messages, "cache_salt": salt})
    [encoded] = encoder.encode([Request(body, False, False, credential, LEAST_REUSED_BYTES, True)], BARE)
    return encoded.chat.messages[0]


def encoder_with(cache):
    return ChatEncoder(model("demo"), chats=cache)


def test_reuse_crosses_no_salt_credential_or_model():
    encoder = encoder_with(cache := ChatCache(4 << 20))
    first = send(encoder, "a", "token", "salt")
    for credential, salt in (("token", None), ("token", "other"), (None, "salt"), ("salt", "token")):
        assert send(encoder, "a", credential, salt) is not first
    assert send(encoder_with(cache), "a", "token", "salt") is not first
    assert send(encoder, "a", "token", "salt") is first


def test_no_bytes_means_no_reuse():
    encoder = encoder_with(cache := ChatCache(0))
    assert send(encoder, "a") is not send(encoder, "a") and cache.size == 0


@pytest.mark.parametrize(
    "flood",
    [
        lambda n: [(n, "other", None)] * 2,
        lambda n: [(n, "token", "other")] * 2,
        lambda n: [(n, "other", str(n))] * 2,
        lambda n: [(n, str(n), str(n))],
        lambda n: [(n, "token", None)],
    ],
    ids=["a credential", "a salt", "many salts", "many credentials", "the same caller"],
)
def test_a_flood_displaces_only_itself(flood):
    encoder = encoder_with(cache := ChatCache(1 << 20))
    kept = [send(encoder, topic, "token") for topic in "abab"]
    for number in range(40):
        for request in flood(number):
            send(encoder, *request)
            assert cache.size <= 1 << 20
    assert cache.size > 3 << 18
    assert send(encoder, "a", "token") is kept[0] and send(encoder, "b", "token") is kept[1]


def test_an_idle_conversation_goes_first(monkeypatch):
    encoder = encoder_with(ChatCache(1 << 20))
    idle = [send(encoder, "a", "token") for _ in range(2)]
    monkeypatch.setattr(chat_cache, "IDLE_SECONDS", -1)
    for number in range(20):
        send(encoder, number)
    assert send(encoder, "a", "token") is not idle[0]


def nested(value):
    return [{"type": "text", "text": "a", "extra": value}]


@pytest.mark.parametrize("api", ["chat", "messages", "responses", "encode_chat"])
@pytest.mark.parametrize(
    "content",
    [
        "🦜" + "a" * 50_000,
        [{"type": "text", "text": "🦜" + "a" * 500}] * 100,
        nested([{"": {"": []}}] * 2000),
        nested([{"🦜" + "k" * 500: 10**900}] * 100),
    ],
    ids=["an emoji", "parts", "small objects", "long keys"],
)
def test_the_size_is_at_least_the_memory(api, content):
    encoder = encoder_with(cache := ChatCache(64 << 20))
    send(encoder, "to fill what is built once", api=api, content=json.loads(json.dumps(content)))
    before = cache.size
    tracemalloc.start()
    try:
        for topic in "aab":
            send(encoder, topic, api=api, content=content)
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used <= cache.size - before < 4 * used
