"""--like-transformers against the real AutoTokenizer."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from tests.text.loading.side_files import BASE_OF_CLASS, NEW_TOKENS, write_model
from tests.tokenizer_files import _hub_folder, edited_copy, folder, missing, model, provided
from tokend.errors import StartupError
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading import load_model
from tokend.text.loading.auto_tokenizer import choice
from tokend.text.loading.auto_tokenizer.classes import CLASSES
from tokend.text.tasks import EncodeOptions

REAL = ["gemma4", "gemma3", "mistral", "qwen3", "smollm2", "gpt2", "bert", "t5"]
SEEDS = range(int(os.environ.get("TOKEND_TEST_SEEDS", "6")))
# By class and add_prefix_space: the pipelines that tokenizers 1.0 cannot run.
BEYOND_THE_LIBRARY = [
    ("CohereTokenizer", True),
    ("Qwen2Tokenizer", True),
    ("Qwen3_5Tokenizer", True),
    ("XLMRobertaTokenizer", False),
]
PIECES = [
    *("Hello", "WORLD", "the", "It's", "don'T", "naïve", "e\u0301", "İ", "ﬁ", "①", "文字", "नमस्ते", "🦜"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "1",
        "2024",
        "3.14",
        ".",
        ":",
        "!?",
        "-",
        "▁",
    ),
    *("<s>", "<bos>", "<unk>", "[CLS]", "[MASK]", "<|endoftext|>", "<|im_end|>", "<extra_id_1>", *NEW_TOKENS),
]


def texts(count):
    rng = random.Random(count)
    return ["", *("".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count))]


def encode(loaded, text):
    return view_ids(loaded.encode([text.encode()], EncodeOptions())[0].ids).tolist()


def behaviour(loaded, job):
    ids = [encode(loaded, text) for text in job["texts"]]
    return {
        "class": loaded.tokenizer_class,
        "ids": ids,
        "decoded": [text.decode() for text in loaded.decode(list(map(pack_ids, ids)), False)],
        "special_ids": loaded.special_ids,
        "added": sorted(
            [t.id, t.content, t.special, t.normalized, t.lstrip, t.rstrip, t.single_word]
            for t in loaded.added_tokens
        ),
    }


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    python, root = provided("TOKEND_TEST_REFERENCE_PYTHON"), tmp_path_factory.mktemp("generated")
    jobs = {name: {"folder": str(folder(name)), "texts": texts(500)} for name in REAL}
    for name in BASE_OF_CLASS:
        for seed in SEEDS:
            target = write_model(root / f"{name}-{seed}", name, seed)
            jobs[target.name] = {"folder": str(target), "texts": texts(60)}
    request = json.dumps({"jobs": jobs, "aliases": list(choice.ALIASES)})
    script = Path(__file__).with_name("auto_tokenizer_reference.py")
    done = subprocess.run([python, script], input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"jobs": jobs}


def check(reference, name, plain):
    job, expected = reference["jobs"][name], reference["answers"][name]
    assert "error" not in expected
    actual = behaviour(load_model(job["folder"], like_transformers=True), job)
    for key in ("class", "added", "special_ids"):
        assert actual[key] == expected[key], name
    # tokenizers 0.23 decodes these in their normalized form, and 1.0 as they are listed.
    normalized = {token[0] for token in expected["added"] if token[3]}
    for at, text in enumerate(job["texts"]):
        assert actual["ids"][at] == expected["ids"][at], (name, text)
        if normalized.isdisjoint(actual["ids"][at]):
            assert actual["decoded"][at] == expected["decoded"][at], (name, text)
    # Without the flag, a model is either the same or warned of.
    is_warned_of = any("--like-transformers does the same" in warning for warning in plain.warnings)
    assert is_warned_of or behaviour(plain, job) == expected, name


@pytest.mark.parametrize("name", REAL)
def test_real_models(reference, name):
    check(reference, name, model(name))


@pytest.mark.parametrize("class_name", BASE_OF_CLASS)
def test_generated_side_files(reference, class_name):
    names = [f"{class_name}-{seed}" for seed in SEEDS]
    for name in names:
        source = reference["jobs"][name]["folder"]
        config = json.loads(Path(source, "tokenizer_config.json").read_text())
        if (reference["answers"][name].get("class"), config.get("add_prefix_space")) in BEYOND_THE_LIBRARY:
            with pytest.raises(StartupError, match="serve it without the flag"):
                load_model(source, like_transformers=True)
        else:
            check(reference, name, load_model(source, "library"))
    assert choice.ALIASES.get(class_name, class_name) in [reference["answers"][n]["class"] for n in names]


def test_every_class_is_compared():
    assert set(CLASSES) < set(BASE_OF_CLASS)


def test_the_tables_are_those_of_transformers(reference):
    real = {
        kind: (name or "").removesuffix("Fast") for kind, name in reference["class_of_model_type"].items()
    }
    known = {*CLASSES, choice.GENERIC, *(real[kind] for kind in reference["overriding_model_types"])}
    assert {kind: name for kind, name in real.items() if name in known} == choice.CLASS_OF_MODEL_TYPE
    overriding = {kind for kind in reference["overriding_model_types"] if real[kind] != choice.GENERIC}
    assert set(choice.OVERRIDING_MODEL_TYPES) == overriding
    assert set(choice.GENERIC_HUB_IDS) == set(reference["generic_hub_ids"])
    aliases = {k: v.replace("PythonBackend", choice.GENERIC) for k, v in reference["aliases"].items()}
    assert aliases == choice.ALIASES


def test_smollm2_keeps_its_ids_until_the_flag_is_given():
    plain, like = model("smollm2"), load_model(str(folder("smollm2")), like_transformers=True)
    assert encode(plain, "Steps:\n\n1. Go") == [21831, 42, 1116, 33, 30, 2351]
    assert encode(like, "Steps:\n\n1. Go") == [21831, 42, 198, 198, 33, 30, 2351]
    [warning] = plain.warnings
    assert "the pre-tokenizer" in warning and "--like-transformers" in warning and not like.warnings
    assert not {plain.fingerprint, plain.tokenizer_fingerprint} & {
        like.fingerprint,
        like.tokenizer_fingerprint,
    }


def test_flan_t5_drops_trailing_white_space():
    source = str(_hub_folder("google/flan-t5-small") or missing("the Hub is out of reach for flan-t5"))
    plain, like = load_model(source), load_model(source, like_transformers=True)
    assert (encode(plain, "Hi\n"), encode(like, "Hi\n")) == ([2018, 3, 1], [2018, 1])
    assert "--like-transformers" in plain.warnings[0]


def test_gpt2_gets_the_special_ids_of_its_class():
    assert not model("gpt2").special_ids and "eos_token" in model("gpt2").warnings[0]
    assert load_model(str(folder("gpt2")), like_transformers=True).special_ids["eos_token"] == 50256


@pytest.mark.parametrize("name", ["demo", "gemma4", "qwen3", "gptoss"])
def test_a_model_that_transformers_leaves_alone_has_no_warning(name):
    assert not model(name).warnings


@pytest.mark.parametrize("like_transformers", [False, True])
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"tokenizer_class": "CodeLlamaTokenizerFast"}, "with CodeLlamaTokenizer, which tokend does not"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "the model's own code"),
        ({"tokenizer_class": "T5Tokenizer"}, "not for a BPE model"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"additional_special_tokens": [3]}, "malformed"),
    ],
)
def test_what_is_not_reproduced_is_warned_of(tmp_path, config, words, like_transformers):
    loaded = load_model(str(edited_copy(tmp_path, config=config)), like_transformers=like_transformers)
    [warning] = loaded.warnings
    assert words in warning
    assert encode(loaded, " Hello  there") == encode(model("demo"), " Hello  there")


def test_the_documented_difference_in_nfc():
    """tokenizers 0.23 does not know U+0898, so it keeps the order of the marks: 156, 95, 246, 136, 96."""
    assert encode(model("qwen3"), "x\u0898\u0323") == [87, 136, 96, 156, 95, 246]
