"""The plugin's parts that need no vLLM. `make conformance` runs it in the real one."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from conformance.plugin import SMALL_BUDGET, overloading
from tests.serving import Server, wait_until
from tests.tokenizer_files import edited_copy, model, reference
from tokend_client.vocabulary import fetch_attributes
from tokend_vllm import offloader as offloader_module
from tokend_vllm.agreement import Mismatch, compare
from tokend_vllm.offloader import Offloader
from tokend_vllm.settings import Settings

WHOLE = {"add_special_tokens": True, "truncation": False}
TEXT = "A prompt of some length, <eos> and all."


class Local:
    """As much of a `transformers` tokenizer as the plugin uses, on the library itself."""

    backend_tokenizer, truncation_side, split_special_tokens = None, "right", False

    def __init__(self, edit=str, vocabulary=(), added=()):
        self.library, self.edit = reference("demo"), edit
        self.vocabulary = self.library.get_vocab() | dict(vocabulary)
        self.added = [token.content for token in model("demo").added_tokens] + list(added)
        self.added_tokens_decoder = {
            number: SimpleNamespace(content=token, normalized=False, rstrip=False)
            for number, token in enumerate(self.added)
        }

    def __call__(self, text, add_special_tokens, truncation, max_length=None, **wanted):
        ids = self.library.encode(self.edit(text), add_special_tokens=add_special_tokens).ids[:max_length]
        added = len(self.library.encode("", add_special_tokens=add_special_tokens).ids)
        mask = [int(index < added) for index in range(len(ids))]
        return {"input_ids": ids, "special_tokens_mask": mask, "offset_mapping": "not tokend's"}

    def get_vocab(self):
        return self.vocabulary

    def get_added_vocab(self):
        return self.added

    def batch_decode(self, rows):
        return [self.library.decode(row) for row in rows]

    def convert_ids_to_tokens(self, ids):
        return list(map(self.library.id_to_token, ids))


def stock():
    return SimpleNamespace(tokenizer=Local())


def ids_of(text):
    return {"input_ids": reference("demo").encode(text).ids}


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch, caplog):
    monkeypatch.setattr(offloader_module, "_CHECK_EVERY", 0.02)
    monkeypatch.setattr(offloader_module, "_TIMEOUT", 20)
    caplog.set_level(logging.INFO, "vllm.tokend")


def test_what_might_differ_stays_local(client):
    agreement = compare(
        Local(vocabulary={"<|video|>": 10**6}, added=["<|video|>"]), client, fetch_attributes(client)
    )
    assert agreement.encode(client, TEXT, WHOLE) == ids_of(TEXT)
    assert agreement.encode(client, "é 東京 🙂", WHOLE) == ids_of("é 東京 🙂")
    cut = agreement.encode(client, TEXT, WHOLE | {"truncation": True, "max_length": 5})
    assert cut["input_ids"] == ids_of(TEXT)["input_ids"][:5]
    masked = agreement.encode(client, TEXT, WHOLE | {"return_special_tokens_mask": True})
    assert masked["special_tokens_mask"] == Local()(TEXT, **WHOLE)["special_tokens_mask"]
    for text in ("a <|video|>", "x\u0898", "\ud800"):
        assert agreement.encode(client, text, WHOLE) is None
    for name in ("padding", "return_offsets_mapping", "truncation"):
        assert agreement.encode(client, TEXT, WHOLE | {name: True}) is None


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({"vocabulary": {"<eos>": 99}}, "'<eos>' is id .* in tokend, and 99 in vLLM"),
        ({"vocabulary": {"new": 10**6}}, "'new' is a token only in vLLM"),
        ({"edit": str.lstrip}, "on a probe, tokend gives"),
        ({"edit": lambda text: text.replace("\r\n", "\n")}, "on a probe, tokend gives"),
    ],
)
def test_a_mismatch_says_what_differs(client, difference, reason):
    with pytest.raises(Mismatch, match=reason):
        compare(Local(**difference), client, fetch_attributes(client))


def test_a_short_prompt_or_an_absent_model_stays_local(demo_server, caplog):
    offloader = Offloader(stock(), Settings(demo_server.address, min_chars=len(TEXT)))
    assert offloader.encode(TEXT, WHOLE) == ids_of(TEXT)
    assert offloader.encode(TEXT[1:], WHOLE) is None
    offloader.close()
    assert offloader.encode(TEXT, WHOLE) is None
    assert Offloader(stock(), Settings(demo_server.address, "other", 0)).encode(TEXT, WHOLE) is None
    assert "set TOKEND_MODEL to one of: demo" in caplog.text


def test_threads_get_the_right_ids_or_none_while_servers_come_and_go(tmp_path, caplog):
    address = f"unix:{tmp_path}/s"
    offloader, expected = Offloader(stock(), Settings(address, min_chars=0)), ids_of(TEXT)
    lowercase = edited_copy(tmp_path / "demo", tokenizer={"normalizer": {"type": "Lowercase"}})

    def offloaded():
        answers = list(pool.map(lambda _: offloader.encode(TEXT, WHOLE), range(8)))
        assert all(answer in (None, expected) for answer in answers)
        return all(answers)

    with ThreadPoolExecutor(4) as pool:
        assert not offloaded()
        with Server(f"--listen={address}") as server:
            wait_until(offloaded)
            server.process.terminate()
            wait_until(lambda: not offloaded())
        with Server(lowercase, f"--listen={address}"):
            wait_until(lambda: not offloaded() and "serve the same files" in caplog.text)
        with Server(f"--listen={address}"):
            wait_until(offloaded)
    offloader.close()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"] * 2
    assert "prompt of some" not in caplog.text


def test_an_overloaded_server_is_asked_again_at_once(caplog):
    with Server(*SMALL_BUDGET) as server:
        offloader, text = Offloader(stock(), Settings(server.address)), TEXT * 3000
        with overloading(server):
            assert [offloader.encode(text, WHOLE) for _ in range(3)] == [None] * 3
        assert offloader.encode(text, WHOLE) == ids_of(text)
        offloader.close()
    assert caplog.text.count("--max-inflight-bytes") == 1


def test_settings_come_from_the_environment(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    variables = {"TOKEND_TOKEN_FILE": str(tmp_path / "token"), "TOKEND_MIN_CHARS": "0", "TOKEND_MODEL": ""}
    settings = Settings.read(variables | {"TOKEND_TLS": "true"})
    assert (settings.token, settings.min_chars, settings.model) == ("secret", 0, None)
    assert settings.tls
    assert "secret" not in repr(settings)
    assert Settings.read({}) == Settings()
    with pytest.raises(ValueError, match="TOKEND_MIN_CHARS is '2k'"):
        Settings.read({"TOKEND_MIN_CHARS": "2k"})
