"""A checkpoint opens wherever its ids mean the same text, and nowhere else."""

import json

import pytest

from tests.tokenizer_files import DEMO, edited_copy, model
from tokend.errors import InvalidInput
from tokend.text.loading import load_model
from tokend.text.streaming import Detokenizer

ORIGINAL = json.loads((DEMO / "tokenizer.json").read_bytes())


def checkpoint_of(served):
    return Detokenizer(served).open(skip_special_tokens=True).checkpoint()


def resume_on(folder):
    checkpoint = checkpoint_of(model("demo"))
    return Detokenizer(load_model(str(folder), "library")).open(
        skip_special_tokens=True, checkpoint=checkpoint
    )


def swapped_tokens():
    vocab = dict(ORIGINAL["model"]["vocab"])
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    return {"model": ORIGINAL["model"] | {"vocab": vocab}}


def no_special_tokens():
    return {"added_tokens": [token | {"special": False} for token in ORIGINAL["added_tokens"]]}


def another_decoder():
    return {"decoder": json.loads(json.dumps(ORIGINAL["decoder"]).replace('" "', '"_"'))}


@pytest.mark.parametrize("change", [swapped_tokens, no_special_tokens, another_decoder])
def test_another_vocabulary_refuses_it(tmp_path, change):
    with pytest.raises(InvalidInput, match="another vocabulary"):
        resume_on(edited_copy(tmp_path, tokenizer=change()))


def test_another_template_config_backend_and_key_order_take_it(tmp_path):
    edited_copy(tmp_path, config={"model_max_length": 7})
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "tokenizer.json").write_text(json.dumps(ORIGINAL, sort_keys=True, indent=1))
    assert resume_on(tmp_path).checkpoint() == checkpoint_of(model("demo"))


@pytest.mark.parametrize("name", ["gemma4", "smollm2"])
def test_backends_agree_on_the_vocabulary(name):
    assert checkpoint_of(model(name)) == checkpoint_of(model(name, "library"))


@pytest.mark.parametrize(
    "checkpoint",
    ["9792c0c402f09f00c00000c2c2", "9892c0c402f09f00c00000c2c2c40808f8fbcb2fb0658b"],
    ids=["version 1", "version 2"],
)
def test_a_released_checkpoint_of_gemma_3_resumes_with_no_flag(checkpoint):
    """Each release wrote it within an emoji, on the file as written, whose special tokens differ."""
    options = {"skip_special_tokens": True, "stop_strings": ["\nUser:"]}
    assert not checkpoint_of(model("gemma3")).hex().endswith("08f8fbcb2fb0658b")
    resumed = Detokenizer(model("gemma3")).open(**options, checkpoint=bytes.fromhex(checkpoint))
    assert (resumed.step([404, 394, 262144, 107, 2887, 236787, 951]), resumed.stop) == ("🦜", "\nUser:")
