import json
from random import Random

import pytest

from tests.text.loading.tekken_files import need_mistral_common, tekken_folder, tekken_json
from tests.tokenizer_files import corpus, edited_copy, folder, model
from tokend.errors import StartupError
from tokend.text.backends.interface import view_ids
from tokend.text.loading import load_model
from tokend.text.loading.tekken import convert_tekken
from tokend.text.streaming import Detokenizer
from tokend.text.tasks import EncodeOptions


def ids_of(loaded, text):
    return list(view_ids(loaded.encode([text.encode()], EncodeOptions())[0].ids))


def makers_tokenizer(path):
    need_mistral_common()
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    return Tekkenizer.from_file(path / "tekken.json")


@pytest.mark.parametrize("backend", ["kernel", "library"])
@pytest.mark.parametrize("seed", range(4))
def test_any_vocabulary_merges_as_in_tiktoken(tmp_path, seed, backend):
    """Ranks are in no order, so a token may outrank its parts, have several splits, or have none."""
    random = Random(seed)
    words = dict.fromkeys("".join(random.choices("ab ", k=random.randint(2, 5))).encode() for _ in range(90))
    theirs = makers_tokenizer(tekken_folder(tmp_path, words=list(words)))
    ours = load_model(str(tmp_path), backend)
    for _ in range(400):
        text = "".join(random.choices(["a", "b", " ", "<s>"], [9, 9, 2, 0.2], k=random.randint(0, 40)))
        assert ids_of(ours, text) == theirs.encode(text, bos=True, eos=False), text


def test_the_kernel_gives_mistrals_ids_and_streams_decode_them():
    ours, theirs = model("tekken"), makers_tokenizer(folder("tekken"))
    assert ours.backend.name == "kernel"
    for name in ("prose", "code", "multilingual"):
        text = corpus(name)[:100_000] + "[INST]👩‍💻"
        ids = ids_of(ours, text)
        assert ids == theirs.encode(text, bos=True, eos=False)
        stream = Detokenizer(ours).open(skip_special_tokens=True)
        assert "".join([*(stream.step([each]) for each in ids), stream.finish()]) == text


@pytest.mark.parametrize(
    ("others", "named", "is_read"),
    [
        (["consolidated.safetensors"], "", True),
        (["consolidated-1.safetensors", "model.safetensors"], "", True),
        (["model.safetensors"], "", False),
        (["model.safetensors"], "tekken.json", True),
        # Which weights the engine has is unknown, so its chats are refused.
        ([], "", False),
    ],
)
def test_beside_a_tokenizer_json_it_counts_only_where_vllm_reads_it(tmp_path, others, named, is_read):
    before = load_model(str(edited_copy(tmp_path)))
    for name in others:
        (tmp_path / name).touch()
    loaded = load_model(str(tekken_folder(tmp_path) / named))
    assert (loaded.tekken is not None) == is_read and loaded.name == tmp_path.name
    assert (loaded.fingerprint != before.fingerprint) == is_read
    assert (ids_of(loaded, "Hello") != ids_of(before, "Hello")) == is_read


def test_the_fingerprint_follows_its_content_but_not_how_it_was_saved(tmp_path):
    def pin(text):
        (tmp_path / "tekken.json").write_bytes(text.encode())
        return load_model(str(tmp_path)).fingerprint

    assert (
        pin(f"{tekken_json()}\n") == pin(f"\ufeff{tekken_json()}\r\n") != pin(tekken_json(version=11) + "\n")
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file.pop("config"), "missing required field `config`"),
        (lambda file: file.pop("special_tokens"), "no special_tokens"),
        (lambda file: file["vocab"].reverse(), "out of order"),
        (lambda file: file["vocab"][257].update(token_bytes="SGU="), "missing or repeated"),
        (lambda file: file["vocab"][0].update(token_bytes="SGk="), "256 bytes"),
    ],
)
def test_a_damaged_file_is_explained(tmp_path, change, words):
    change(file := json.loads(tekken_json()))
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    with pytest.raises(StartupError, match=words):
        load_model(str(tmp_path))


def test_what_cannot_be_served_as_vllm_would_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="leave out --chat-template"):
        load_model(str(tekken_folder(tmp_path)), chat_template="{{ messages }}")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(StartupError, match="name the file itself"):
        load_model(str(tmp_path))


def test_a_checkpoint_of_the_tokenizer_json_beside_it_resumes(tmp_path):
    (tmp_path / "tekken.json").write_bytes((folder("tekken") / "tekken.json").read_bytes())
    (tmp_path / "consolidated.safetensors").touch()
    written = json.loads(convert_tekken((tmp_path / "tekken.json").read_bytes())[0]["tokenizer.json"])
    # As in Mistral's own copies, the decoder is spelled otherwise.
    written["decoder"] |= {"add_prefix_space": True, "use_regex": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps(written))
    before = Detokenizer(load_model(str(tmp_path / "tokenizer.json"), "library", like_transformers=False))
    sequence = before.open(skip_special_tokens=True)
    assert sequence.step([1000 + 0xC3]) == ""
    after = Detokenizer(load_model(str(tmp_path), "library"))
    assert (
        after.open(skip_special_tokens=True).checkpoint()
        != before.open(skip_special_tokens=True).checkpoint()
    )
    assert after.open(skip_special_tokens=True, checkpoint=sequence.checkpoint()).step([1000 + 0xA9]) == "é"
