import copy
import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

from conformance.hf.calls import differences
from tests.serving import Server
from tests.tokenizer_files import edited_copy, folder, provided
from tokend_client import ModelNotFound
from tokend_client.hf import RemoteTokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def tokenizer(demo_server):
    tokenizer = RemoteTokenizer(demo_server.address)
    yield tokenizer
    tokenizer.close()


def test_generated_calls_give_what_transformers_gives(tmp_path):
    python = provided("TOKEND_TEST_REFERENCE_PYTHON")
    config = {"padding_side": "left", "model_max_length": 32, "clean_up_tokenization_spaces": True}
    folders = [folder("demo"), edited_copy(tmp_path, config=config), folder("bert"), folder("t5")]
    jobs = [f"AutoTokenizer={each}" for each in folders]
    output = subprocess.check_output(
        [python, "-m", "conformance.hf.calls", "300", *jobs], cwd=Path(__file__).parents[2]
    )
    # So few items a request that batches are split.
    with Server(*(f"m{n}={each}" for n, each in enumerate(folders)), "--max-batch-items=2") as server:
        for number, expected in enumerate(json.loads(output)):
            different, equal = differences(RemoteTokenizer(server.address, f"m{number}"), expected)
            assert not different, "\n".join(map(str, different[:5]))
            assert equal > len(expected) / 2


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("text_pair", lambda t: t("a", "b")),
        ("text_pair", lambda t: t([("a", "b")])),
        ("stride", lambda t: t("a", stride=2)),
        ("return_overflowing_tokens", lambda t: t("a", return_overflowing_tokens=True)),
        ("is_split_into_words", lambda t: t(["a"], is_split_into_words=True)),
        ("only_second", lambda t: t("a", truncation="only_second")),
        ("mlx", lambda t: t("a", return_tensors="mlx")),
        ("add_tokens", lambda t: t.add_tokens(["x"])),
        ("add_bos_token", lambda t: setattr(t, "add_bos_token", False)),
        ("chat_template", lambda t: setattr(t, "chat_template", "x")),
        ("chat_template", lambda t: t.apply_chat_template(CHAT, chat_template="x")),
        ("chat_template", lambda t: t.apply_chat_template(CHAT, chat_template="")),
        ("functions as tools", lambda t: t.apply_chat_template(CHAT, [print])),
        ("assistant_tokens_mask", lambda t: t.apply_chat_template(CHAT, return_assistant_tokens_mask=True)),
        ("sanitize_control_tokens", lambda t: t.apply_chat_template(CHAT, sanitize_control_tokens=True)),
        ("eos_token unset", lambda t: setattr(t, "eos_token", None) or t.apply_chat_template(CHAT)),
        ("tokenize of a batch", lambda t: t.tokenize(["a"])),
        ("added_tokens_decoder", lambda t: t.added_tokens_decoder),
        ("backend_tokenizer", lambda t: t.backend_tokenizer),
    ],
)
def test_what_is_unsupported_raises_by_name(tokenizer, name, use):
    with pytest.raises((NotImplementedError, AttributeError), match=f"does not support .*{name}"):
        use(tokenizer)


def test_arrays_decode_as_lists_do(tokenizer):
    rows = tokenizer(["one two", "one two"], add_special_tokens=False, return_tensors="np").input_ids
    assert tokenizer.batch_decode(rows) == tokenizer.batch_decode(list(rows)) == ["one two"] * 2
    assert tokenizer.decode(rows[0]) == tokenizer.decode(list(rows[0])) == "one two"
    assert tokenizer.convert_ids_to_tokens(rows[0]) == tokenizer.tokenize("one two")
    assert tokenizer.decode(np.int64(tokenizer.eos_token_id)) == tokenizer.eos_token


def test_a_copy_keeps_its_settings_and_outlives_the_original(tokenizer):
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(["a", "a b c"], padding=True)
    copies = [pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)]
    tokenizer.close()
    assert batch.input_ids[0][0] == tokenizer.eos_token_id
    assert [each(["a", "a b c"], padding=True) for each in copies] == [batch, batch]


def test_an_unknown_model_is_named(demo_server):
    with pytest.raises(ModelNotFound, match=r"'other'; choose from \['demo'\]"):
        RemoteTokenizer(demo_server.address, "other")
