import pytest

from tests.serving import Server
from tests.tokenizer_files import edited_copy, reference
from tokend_client import FingerprintMismatch
from tokend_client.vocabulary import fetch_attributes, fetch_tokens


def test_the_pages_hold_the_whole_vocabulary(tmp_path):
    added = {str(100_000 + number): {"content": f"<new {number}>"} for number in range(9000)}
    folder = edited_copy(tmp_path, config={"added_tokens_decoder": added, "padding_side": "left"})
    vocabulary = reference("demo").get_vocab()
    with Server(folder) as server, server.client() as client:
        tokens, attributes = fetch_tokens(client), fetch_attributes(client)
    assert tokens == sorted(vocabulary, key=vocabulary.get) + [token["content"] for token in added.values()]
    assert attributes["added_tokens"]["<new 8999>"] == len(tokens) - 1
    assert attributes["padding_side"] == "left"


def test_a_page_of_other_files_is_refused(demo_server):
    with demo_server.client(fingerprint="other") as client, pytest.raises(FingerprintMismatch):
        fetch_tokens(client)
