"""The fields that the client and the server write or walk by hand, against protobuf itself."""

import json
import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.raw_grpc import pb
from tokend.text.backends.interface import pack_ids
from tokend.text.tasks import Encoded
from tokend.transport.rpc import fields, messages
from tokend_client import results
from tokend_client.requests import Requests

# Lengths on both sides of each extra byte of a varint.
LENGTHS = st.sampled_from([0, 128, 16_384, 20_000]).flatmap(
    lambda edge: st.integers(max(0, edge - 16), edge + 4)
)
ENDS = st.text(max_size=3)
TEXTS = st.builds(lambda start, length, end: start + "a" * length + end, ENDS, LENGTHS, ENDS)


@given(TEXTS, st.sampled_from([None, "other"]))
def test_encode_requests(text, model):
    data = Requests(None, None).encode(text, True, model, {})
    assert pb.EncodeRequest.FromString(data) == pb.EncodeRequest(text=text, model=model)


@given(st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "tool", "odd"]), "content": TEXTS})))
def test_chat_requests(chat):
    request = pb.EncodeChatRequest.FromString(Requests("m", None).encode_chat(chat, None, False, None, {}))
    sent = [
        json.loads(m.json) if m.json else {"role": m.role, "content": m.content} for m in request.messages
    ]
    assert (sent, request.model) == (chat, "m")


@given(LENGTHS, st.booleans())
def test_replies(length, truncated):
    ids = range(length // 4)
    encoded = Encoded(pack_ids(ids), len(ids), truncated, text=b"text")
    expected = pb.EncodeResponse(ids=ids, count=len(ids), truncated=truncated)
    assert pb.EncodeResponse.FromString(messages.encoding_reply(encoded)) == expected
    reply = pb.EncodeChatResponse.FromString(messages.chat_reply(encoded))
    assert (reply.encoding, reply.text) == (expected, "text")
    chat = results.read_chat(messages.chat_reply(encoded))
    for read in (
        results.read_encoding(messages.encoding_reply(encoded)),
        chat,
        pickle.loads(pickle.dumps(chat)),
    ):
        assert (read.ids, len(read), read.truncated) == (list(ids), len(ids), truncated)
        assert np.asarray(read.buffer).flags.aligned
    assert chat.text == "text"


@given(texts=st.lists(TEXTS, max_size=9), junk=st.binary(max_size=12))
def test_walking_fields(monkeypatch, texts, junk):
    monkeypatch.setattr(fields, "_SMALL_BYTES", 0)
    monkeypatch.setattr(fields, "_FIELDS_PER_PART", 2)
    data = pb.EncodeBatchRequest(texts=texts).SerializeToString()
    parts = [pb.EncodeBatchRequest.FromString(part).texts for part in fields.in_parts(data)]
    assert [text for part in parts for text in part] == texts and max(map(len, parts)) <= 2
    assert [fields.has_more_fields_than(limit, data) for limit in range(11)].count(True) == len(texts)
    assert b"".join(fields.in_parts(data + junk)) == data + junk
