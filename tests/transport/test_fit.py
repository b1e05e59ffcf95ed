"""fit_tokens through each transport. tests/text/prompts/test_fit.py has the rules."""

import asyncio

import pytest

from tests.text.prompts.renderers.template.conversations import assistant, user
from tests.transport.http.calling import CHAT, COMPLETION, call, error_of, post
from tokend_client import AsyncClient, InvalidArgument

MESSAGES = [{"role": "system", "content": "Be brief."}, user("One"), assistant("Two"), user("Three")]
LEAST = [MESSAGES[0], MESSAGES[-1]]


def test_grpc(demo_server, client):
    ids = client.encode_chat(LEAST).ids

    async def concurrently():
        async with AsyncClient(demo_server.address) as other:
            return await asyncio.gather(*(other.encode_chat(MESSAGES, fit_tokens=len(ids)) for _ in range(5)))

    for got in (
        client.encode_chat(MESSAGES, fit_tokens=len(ids)),
        client.render({"messages": MESSAGES, "fit_tokens": len(ids)}),
        client.render({"messages": MESSAGES, "fit_tokens": 1}, fit_tokens=len(ids)),
        *asyncio.run(concurrently()),
    ):
        assert (got.ids, got.dropped_messages, got.truncated) == (ids, 2, False)
    assert client.encode_chat(MESSAGES, fit_tokens=999).dropped_messages == 0
    for options, words in (
        ({"fit_tokens": 0}, f"needs {len(ids)} ids"),
        ({"fit_tokens": 999, "max_tokens": 5}, "cannot be combined with truncation"),
        *(({"fit_tokens": value}, "give the number of ids") for value in (-1, True, 2.5, "9", 2**32)),
    ):
        with pytest.raises(InvalidArgument, match=words):
            client.encode_chat(MESSAGES, **options)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *(
            (path, "messages")
            for path in (CHAT, "/tokenize", "/v1/messages/render", "/v1/messages/count_tokens")
        ),
        ("/v1/responses/render", "input"),
    ],
)
def test_http(demo_server, path, field):
    least = post(demo_server.http, path, request_id="1", **{field: LEAST})
    count = least.get("count") or least.get("input_tokens") or len(least["token_ids"])
    assert "dropped_messages" not in least
    fitted = post(demo_server.http, path, request_id="1", fit_tokens=count, **{field: MESSAGES})
    if path.endswith("/messages/render"):  # As in vLLM, its id is always random.
        fitted["request_id"] = least["request_id"]
    assert fitted == least | {"dropped_messages": 2}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETION, {"prompt": "Hi"}, "a prompt has none"),
        (COMPLETION, {"prompt": ["Hi"]}, "a prompt has none"),
        ("/tokenize", {"prompt": "Hi"}, "a prompt has none"),
        (CHAT, {"messages": MESSAGES, "truncate_prompt_tokens": 2}, "cannot be combined"),
        (CHAT, {"messages": MESSAGES, "fit_tokens": -1}, "is missing or wrong"),
        ("/v1/responses/render", {"input": "Hi"}, "the least possible chat needs"),
    ],
)
def test_http_refusals(demo_server, path, body, words):
    error = error_of(call(demo_server.http, path, {"fit_tokens": 3} | body))
    assert error["param"] == "fit_tokens" and words in error["message"]
