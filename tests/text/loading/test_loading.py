import codecs
import json
import shutil

import pytest

from tests.tokenizer_files import DEMO, edited_copy, folder, model, reference
from tokend.errors import StartupError
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading import load_model
from tokend.text.loading.sources import Source
from tokend.text.tasks import EncodeOptions

TEXT = "Hello world, and good morning"


def ids(loaded, text):
    return view_ids(loaded.encode([text.encode()], EncodeOptions())[0].ids).tolist()


@pytest.mark.parametrize("backend", ["auto", "library"])
def test_saved_truncation_and_padding_are_ignored(tmp_path, backend):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 40}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    edited_copy(tmp_path, tokenizer={"truncation": truncation, "padding": padding})
    assert ids(load_model(str(tmp_path), backend), TEXT) == reference("demo").encode(TEXT).ids


@pytest.mark.parametrize("backend", ["auto", "library"])
def test_a_token_listed_only_in_the_config(tmp_path, backend):
    new_id = model("demo").backend.vocab_size
    token = {"content": "<extra>", "special": True, "normalized": False}
    edited_copy(tmp_path, config={"added_tokens_decoder": {str(new_id): token}})
    assert ids(load_model(str(tmp_path), backend), "<extra>") == [2, new_id]


def test_a_config_with_infinity_loads(tmp_path):
    edited_copy(tmp_path, config={"model_max_length": float("inf")})
    assert load_model(str(tmp_path)).max_length is None


def test_the_post_processor_outranks_add_bos_token(tmp_path):
    assert ids(load_model(str(edited_copy(tmp_path, config={"add_bos_token": False}))), "") == [2]


@pytest.mark.parametrize(
    "config", [{"pad_token": "<X>"}, {"additional_special_tokens": [{"content": "<X>"}]}]
)
def test_the_config_adds_tokens_unless_the_file_is_taken_as_written(tmp_path, config):
    source = str(edited_copy(tmp_path, config=config))
    assert ids(load_model(source), "<X>") == [2, model("demo").backend.vocab_size]
    assert ids(load_model(source, like_transformers=False), "<X>") == reference("demo").encode("<X>").ids


def test_a_bare_tokenizer_file_loads(tmp_path):
    source = shutil.copy(DEMO / "tokenizer.json", tmp_path / "mine.json")
    assert ids(load_model(str(source)), TEXT) == reference("demo").encode(TEXT).ids


def test_a_decoder_that_the_library_skips_stops_start_up(tmp_path, caplog):
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    byte_level = json.loads((folder("gpt2") / "tokenizer.json").read_bytes())["decoder"]
    decoder = {"type": "Sequence", "decoders": [byte_level, strip]}
    edited_copy(tmp_path, "gpt2", {"decoder": decoder})
    (tmp_path / "config.json").unlink()
    with pytest.raises(StartupError, match=r"\['Strip'\].*--no-like-transformers"):
        load_model(str(tmp_path))
    assert load_model(str(tmp_path), like_transformers=False).decode([pack_ids([220])], True) == [b" "]
    assert "['Strip']" in caplog.text


def test_a_decoder_that_panics_fails_only_its_sequence(tmp_path):
    steps = [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 1}]
    edited_copy(tmp_path, tokenizer={"decoder": {"type": "Sequence", "decoders": steps}})
    loaded = load_model(str(tmp_path))
    empty, word = loaded.decode([b"", pack_ids(ids(loaded, "river"))], True)
    assert "check the decoder" in str(empty) and word == b"river"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, save):
    for path in DEMO.iterdir():
        (tmp_path / path.name).write_bytes(save(path.read_text("utf-8")))
    # Engines keep a template's BOM.
    (tmp_path / "chat_template.jinja").write_bytes(
        (DEMO / "chat_template.jinja").read_bytes().replace(b"\n", b"\r\n")
    )
    loaded = load_model(str(tmp_path))
    assert (loaded.fingerprint, ids(loaded, TEXT)) == (model("demo").fingerprint, ids(model("demo"), TEXT))


def test_utf_16_is_refused_by_name(tmp_path):
    (edited_copy(tmp_path) / "tokenizer_config.json").write_text("{}", "utf-16")
    with pytest.raises(StartupError, match=r"tokenizer_config\.json is not UTF-8"):
        load_model(str(tmp_path))


def test_the_fingerprint_follows_every_file(tmp_path):
    fingerprints = {model("demo").fingerprint}
    edited_copy(tmp_path, config={"eos_token": "<end_of_turn>"})
    fingerprints.add(load_model(str(tmp_path)).fingerprint)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    fingerprints.add(load_model(str(tmp_path)).fingerprint)
    edited_copy(tmp_path, tokenizer={"normalizer": None})
    fingerprints.add(load_model(str(tmp_path)).fingerprint)
    assert len(fingerprints) == 4


def with_model(**changes):
    tokenizer = json.loads((DEMO / "tokenizer.json").read_bytes())
    return json.dumps(tokenizer | {"model": tokenizer["model"] | changes})


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("tokenizer.model", "\x0a\x0e", "has tokenizer.model but no tokenizer.json"),
        ("notes.txt", "", "has no tokenizer.json"),
        ("tokenizer.json", "", "not a valid JSON object"),
        ("tokenizer.json", '{"model": {"type": "BPE", "voc', "not a valid JSON object"),
        ("tokenizer.json", "[]", "not a valid JSON object"),
        ("tokenizer.json", '{"bos_token": "<s>"}', "no 'model' section"),
        ("tokenizer.json", with_model(type="Nonsense"), "cannot load"),
        ("tokenizer.json", with_model(merges=[["no", "such"]]), "cannot load"),
        ("tokenizer.json", with_model(dropout=0.3), "set model.dropout to null"),
    ],
    ids=range(10),
)
def test_a_bad_model_is_one_line_of_advice(tmp_path, name, content, advice):
    (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=advice) as caught:
        load_model(str(tmp_path))
    assert "\n" not in str(caught.value) and str(tmp_path) in str(caught.value)


def test_default_names(tmp_path):
    mine = edited_copy(tmp_path / "mine")
    for argument in (mine, f"{mine}/", mine / "tokenizer.json"):
        assert Source.parse(str(argument)).name == "mine"
    assert Source.parse("org/model@v2") == Source("org/model", "org/model@v2", "org/model")
    assert Source.parse("short=org/model") == Source("short", "org/model", "short")
