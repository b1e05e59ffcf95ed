"""A model's vocabulary, fetched for look-ups that would be too slow as a call each."""

import json
from typing import Any

from tokend_client.client import Client
from tokend_client.proto import wire_pb2 as wire


def fetch_attributes(client: Client) -> dict[str, Any]:
    """What a `transformers` tokenizer holds beside its vocabulary."""
    attributes: dict[str, Any] = json.loads(_fetch_page(client, 0).attributes_json)
    return attributes


def fetch_tokens(client: Client) -> list[str]:
    """Each id's token, or "" if there is no such id. Pin the client, so that all pages are of one model."""
    tokens: list[str] = []
    while page := _fetch_page(client, len(tokens)).tokens:
        tokens += page
    return tokens


def _fetch_page(client: Client, first_id: int) -> wire.GetVocabularyResponse:
    name, pin = client._requests.choose(None)
    request = wire.GetVocabularyRequest(first_id=first_id, model=name, fingerprint=pin).SerializeToString()
    return wire.GetVocabularyResponse.FromString(
        client._dispatcher.call("GetVocabulary", request, None, None)
    )
