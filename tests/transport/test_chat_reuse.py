"""A resent chat through a real server: the same ids as with no cache, and nothing that tells a hit."""

import pytest

from harness.server import Server
from tests.transport.http.calling import post
from tokend.scheduling.call import Call, Caller
from tokend.text.synth import read_corpus
from tokend.text.synth.agents import AgentChat, writer_of

PATHS = {
    "chat": "/v1/chat/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}


@pytest.fixture(scope="module")
def servers():
    with Server("demo") as caching, Server("demo", "--chat-cache-bytes=0") as plain:
        yield caching, plain


@pytest.mark.parametrize("api", PATHS)
def test_every_reply_is_that_of_a_server_with_no_cache(servers, api):
    def replies(server):
        with server.client() as client:
            for body in AgentChat(writer_of(read_corpus(), 0), 0, 50 << 10).bodies(api):
                yield post(server.http, PATHS[api], **body) | {"request_id": "random"}
                yield post(server.http, "/tokenize", **body) if api == "chat" else None
                yield (rendered := client.render(body, api, return_text=True)).ids, rendered.text
                if api == "chat":
                    yield client.encode_chat(body["messages"], body["tools"], cache_salt="a").ids

    caching, plain = (list(replies(server)) for server in servers)
    is_same = caching == plain
    assert is_same and len(caching) > 12


def test_each_thing_that_names_a_caller_changes_its_credential():
    def credential(headers, certificate=None):
        caller = Caller(None)
        caller.certificate = certificate
        return Call(caller, "", headers).credential

    offers = [({},), ({b"authorization": b"a"},), ({b"x-api-key": b"a"},), ({}, b"a"), ({}, b"b")]
    assert len({repr(credential(*offer)) for offer in offers}) == len(offers)
    assert credential({b"x-request-id": b"1"}) == credential({})
