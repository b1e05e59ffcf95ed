"""Every pin in this file is a `full_fingerprint` of version 0.1.0, for the same files and settings."""

import pytest

from tests.serving import Server
from tests.tokenizer_files import edited_copy, folder
from tokend.errors import StartupError
from tokend.text.loading import load_model

DEMO_PIN = "7f1a145909a5bfe3070401ab41df9538"


def pins(source, template=None):
    """As engines load it, and as written."""
    return [
        load_model(str(source), "library", template, like_transformers=like).fingerprint
        for like in (True, False)
    ]


def test_released_pins(tmp_path):
    assert pins("demo") == [DEMO_PIN, "d480e4fc04845ea9d539799be5366f4b"]
    (edited_copy(tmp_path) / "config.json").write_text('{"model_type": "llama"}')
    assert pins(tmp_path) == ["4fe14b4bdd5f732d348d6327e22c1e7e", "459ec5f1ab8069b25b5430ffe68d475a"]
    with_template = pins(tmp_path, "{{ messages[0].content }}")
    assert with_template == ["0a3a22531127897eee4657780c17d062", "d289ed47a3f2590b39d81ad28f42921d"]


def test_the_released_pins_of_gemma_4():
    assert pins(folder("gemma4")) == ["90839bdb4818da6aa776cad9b3a76c97", "06382bccf189052b7c1ad35e5e09258d"]


def test_files_that_no_class_changes_have_one_pin(tmp_path):
    like, as_written = pins(edited_copy(tmp_path, config={"tokenizer_class": "NoSuchTokenizer"}))
    assert like == as_written
    like, as_written = pins(
        edited_copy(tmp_path, config={"tokenizer_class": "NoSuchTokenizer", "cls_token": "<c>"})
    )
    assert like != as_written


def test_every_flag_that_changes_a_result_changes_the_fingerprint():
    flags = ["--alias=a", "--escape-content", "--mm-hash-model=x", "--mm-hash-model=y", "--max-model-len=9"]
    seen = []
    for flag in flags:
        with Server("demo", flag) as server, server.client() as client:
            seen.append(client.info().models[0].fingerprint)
    assert seen[0] == DEMO_PIN and len(set(seen)) == len(flags)


def test_images_are_hashed_with_the_argument_as_typed(tmp_path):
    source = str(edited_copy(tmp_path))
    assert load_model(source).mm_hash_model == source
    assert load_model(f"org/model={source}").mm_hash_model == "org/model"


def test_every_model_config_changes_the_fingerprint(tmp_path):
    edited_copy(tmp_path)
    seen = {DEMO_PIN}
    for name in ("config.json", "preprocessor_config.json", "processor_config.json"):
        for content in ("{}", '{"a": 1}'):
            (tmp_path / name).write_text(content)
            seen.add(load_model(str(tmp_path), "library").fingerprint)
    assert len(seen) == 7


def test_a_damaged_model_config_stops_start_up(tmp_path):
    (edited_copy(tmp_path) / "config.json").write_text('{"model_type": "gpt_')
    with pytest.raises(StartupError, match=r"config\.json is not a valid JSON object"):
        load_model(str(tmp_path))
