"""Every pin in this file was printed by the first release, for the same files and flags."""

import pytest

from tests.tokenizer_files import edited_copy, model
from tokend.errors import StartupError
from tokend.text.loading import load_model

DEMO_PIN = "d480e4fc04845ea9d539799be5366f4b"


def test_released_pins(tmp_path):
    assert model("demo").fingerprint == model("demo").tokenizer_fingerprint == DEMO_PIN
    (edited_copy(tmp_path) / "config.json").write_text('{"model_type": "llama"}')
    assert load_model(str(tmp_path)).tokenizer_fingerprint == DEMO_PIN
    with_template = load_model(str(tmp_path), chat_template="{{ messages[0].content }}")
    assert with_template.tokenizer_fingerprint == "a66f481b4df56dd67b6a293f053c1b93"


def test_the_released_pin_of_gemma_4():
    assert model("gemma4").tokenizer_fingerprint == "84a27f7159d94142852746fd0ae6a4eb"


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
