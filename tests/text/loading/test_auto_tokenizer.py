"""Loading, against the real AutoTokenizer."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from tests.text.loading.side_files import BASE_OF_CLASS, MARK, NEW_TOKENS, write_marked_model, write_model
from tests.tokenizer_files import _hub_folder, edited_copy, folder, missing, model, provided
from tokend.errors import StartupError
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading import load_model
from tokend.text.loading.auto_tokenizer import class_choice as choice
from tokend.text.loading.auto_tokenizer.classes import CLASSES
from tokend.text.streaming import Detokenizer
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
_MISTRAL = {"model_type": "mistral", "transformers_version": "4.50.0"}
# A real tokenizer, changes to its config, and a config.json.
CONFIGS = {
    "mistral regex": ("qwen3", {"fix_mistral_regex": True}, _MISTRAL),
    "newer mistral": ("qwen3", {"fix_mistral_regex": True}, _MISTRAL | {"transformers_version": "5.1.0"}),
    "small mistral": ("smollm2", {"fix_mistral_regex": True}, _MISTRAL),
    "no class": ("smollm2", {"tokenizer_class": None}, {"model_type": "llama"}),
    "unknown type": ("smollm2", {"tokenizer_class": None}, {"model_type": "not_yet_invented"}),
    "aliased type": ("smollm2", {"tokenizer_class": None}, {"model_type": "led"}),
}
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
    for name, (base, config, model_config) in CONFIGS.items():
        (edited_copy(root / name, base, config=config) / "config.json").write_text(json.dumps(model_config))
        jobs[name] = {"folder": str(root / name), "texts": [*texts(100), "12345 camelCase"]}
    for name in choice.MODEL_TYPES.keys() - {"AutoTokenizer"}:
        for base in ("smollm2", "bert", "t5"):
            target = write_marked_model(root / f"{name}-{base}", name, base)
            jobs[target.name] = {"folder": str(target), "texts": ["a", MARK, "\ue001"]}
    request = json.dumps({"jobs": jobs, "aliases": list(choice.ALIASES)})
    script = Path(__file__).with_name("auto_tokenizer_reference.py")
    done = subprocess.run([python, script], input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"jobs": jobs}


def check(reference, name, loaded):
    job, expected = reference["jobs"][name], reference["answers"][name]
    assert "error" not in expected
    actual = behaviour(loaded, job)
    for key in ("class", "added", "special_ids"):
        assert actual[key] == expected[key], name
    # tokenizers 0.23 decodes these in their normalized form, and 1.0 as they are listed.
    normalized = {token[0] for token in expected["added"] if token[3]}
    for at, text in enumerate(job["texts"]):
        assert actual["ids"][at] == expected["ids"][at], (name, text)
        # Parakeet's decoding is that of a speech model's frames, which drops repeats.
        if normalized.isdisjoint(actual["ids"][at]) and actual["class"] != "ParakeetTokenizer":
            assert actual["decoded"][at] == expected["decoded"][at], (name, text)
    # A sequence that began on a server that took the files as written goes on.
    as_written = Detokenizer(load_model(job["folder"], "library", like_transformers=False))
    checkpoint = as_written.open(skip_special_tokens=True).checkpoint()
    assert (
        Detokenizer(loaded).open(skip_special_tokens=True, checkpoint=checkpoint).checkpoint() == checkpoint
    )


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
            with pytest.raises(StartupError, match="--no-like-transformers"):
                load_model(source)
        else:
            check(reference, name, load_model(source, "library"))
    expected = choice.ALIASES.get(class_name, class_name if class_name in CLASSES else choice.GENERIC)
    assert expected in [reference["answers"][n]["class"] for n in names]


@pytest.mark.parametrize("name", CONFIGS)
def test_config_keys(reference, name):
    check(reference, name, load_model(reference["jobs"][name]["folder"], "library"))


def test_every_class_is_compared():
    assert set(CLASSES) - {choice.GENERIC} < set(BASE_OF_CLASS)


def test_every_class_that_leaves_the_pipeline_alone_is_served(reference):
    marked = {name: job for name, job in reference["jobs"].items() if job["texts"] == ["a", MARK, "\ue001"]}
    answers = [reference["answers"][name] for name in marked if "error" not in reference["answers"][name]]
    assert len(answers) > 30
    # Only the file's own normalizer makes an "a" of the mark.
    keepers = {each["class"] for each in answers if each["ids"][0] == each["ids"][1] != each["ids"][2]}
    assert keepers == {name for name, each in CLASSES.items() if each.build is None}


def test_the_tables_are_those_of_transformers(reference):
    real = {
        kind: (name or "").removesuffix("Fast") for kind, name in reference["class_of_model_type"].items()
    }
    # Without sentencepiece, which engines have, the reference names no class for a few types.
    assert real.keys() == choice.CLASS_OF_MODEL_TYPE.keys()
    assert {
        kind: name or choice.CLASS_OF_MODEL_TYPE[kind] for kind, name in real.items()
    } == choice.CLASS_OF_MODEL_TYPE
    assert set(reference["classes"]) <= {*choice.MODEL_TYPES, *choice.ALIASES}
    overriding = {kind for kind in reference["overriding_model_types"] if real[kind] != choice.GENERIC}
    assert set(choice.OVERRIDING_MODEL_TYPES) == overriding
    assert set(choice.GENERIC_HUB_IDS) == set(reference["generic_hub_ids"])
    aliases = {k: v.replace("PythonBackend", choice.GENERIC) for k, v in reference["aliases"].items()}
    assert aliases == choice.ALIASES


def test_smollm2_gives_the_engines_ids_unless_taken_as_written():
    as_written = load_model(str(folder("smollm2")), like_transformers=False)
    assert encode(model("smollm2"), "Steps:\n\n1. Go") == [21831, 42, 198, 198, 33, 30, 2351]
    assert encode(as_written, "Steps:\n\n1. Go") == [21831, 42, 1116, 33, 30, 2351]
    assert as_written.fingerprint != model("smollm2").fingerprint


def test_flan_t5_drops_trailing_white_space():
    source = str(_hub_folder("google/flan-t5-small") or missing("the Hub is out of reach for flan-t5"))
    plain, like = load_model(source, like_transformers=False), load_model(source)
    assert (encode(plain, "Hi\n"), encode(like, "Hi\n")) == ([2018, 3, 1], [2018, 1])


def test_gpt2_gets_the_special_ids_of_its_class():
    assert model("gpt2").special_ids["eos_token"] == 50256


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"tokenizer_class": "CodeLlamaTokenizerFast"}, "with CodeLlamaTokenizer, which tokend does not"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "the model's own code"),
        ({"tokenizer_class": "T5Tokenizer"}, "not for a BPE model"),
        ({"additional_special_tokens": [3]}, "malformed"),
    ],
)
def test_what_is_not_reproduced_stops_start_up(tmp_path, config, words):
    source = str(edited_copy(tmp_path, config=config))
    with pytest.raises(StartupError, match=f"{words}.*--no-like-transformers"):
        load_model(source)
    loaded = load_model(source, like_transformers=False)
    assert encode(loaded, " Hello  there") == encode(model("demo"), " Hello  there")
