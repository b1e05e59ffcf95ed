"""The system message and the tools, against the Harmony library that vLLM uses."""

import json
import struct
from random import Random

import pytest

from tests.text.prompts.test_fit import encode
from tokend.errors import InvalidInput
from tokend.text.prompts import slices
from tokend.text.prompts.apis.conversation import Function
from tokend.text.prompts.renderers.harmony.encoder import system_text
from tokend.text.prompts.renderers.harmony.tools import tools_text

harmony = pytest.importorskip("openai_harmony")

TEXTS = [
    "",
    "a",
    "b",
    "null",
    "é🦜",
    'say "x"\\',
    "1\n2",
    "1\r\n\r\n2\r",
    "\n",
    "\r\r\n",
    "\0\x1f\x7f\u2028\t\b",
]
TYPES = ["object"] * 4 + ["string", "string", "array", "array", "integer", "number", "boolean", "null", "x"]


@pytest.fixture(scope="module")
def library_text():
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)

    def text(role, content, has_functions=True):
        options = harmony.RenderOptions(conversation_has_function_tools=has_functions)
        ids = encoding.render(harmony.Message.from_role_and_content(role, content), options)
        return encoding.decode_utf8(ids[3:-1])

    return text


def number(rng):
    bits = struct.unpack("d", struct.pack("Q", rng.randrange(0x7FE << 52)))[0]
    scaled = round(rng.random(), rng.randint(0, 17)) * 10.0 ** rng.randint(-9, 23)
    whole = rng.choice([0, 7, 2**63, 2**64, 10 ** rng.randrange(40), rng.getrandbits(90)]) + rng.randint(
        -1, 1
    )
    return rng.choice([bits, scaled, whole, 0.0, 1e-5, 1e15, 1e16, 5e-324]) * rng.choice([1, -1])


def value(rng, depth=2):
    if depth and rng.random() < 0.3:
        members = {rng.choice(TEXTS): value(rng, depth - 1) for _ in range(rng.randrange(4))}
        return rng.choice([members, list(members.values())])
    return rng.choice([None, True, False, number(rng), number(rng), *rng.choices(TEXTS, k=3)])


def schema(rng, depth):
    def some(make):
        return [value(rng) if rng.random() < 0.1 else make() for _ in range(rng.randrange(4))]

    def text():
        return rng.choice(TEXTS[: rng.choice([3, 99])])

    def inner():
        return schema(rng, depth - 1)

    keywords = {
        "type": (0.9, lambda: rng.choice(TYPES) if rng.random() < 0.9 else some(lambda: rng.choice(TYPES))),
        "description": (0.5, text),
        "default": (0.4, lambda: value(rng)),
        "nullable": (0.3, lambda: True),
        **dict.fromkeys(("title", "format", "const", "$ref"), (0.1, text)),
        **dict.fromkeys(("enum", "examples", "required"), (0.3, lambda: some(text))),
        "properties": (0.8 * bool(depth), lambda: {text(): each for each in some(inner)}),
        "items": (0.6 * bool(depth), inner),
        **dict.fromkeys(("oneOf", "anyOf", "allOf"), (0.2 * bool(depth), lambda: some(inner))),
    }
    chosen = [(name, make) for name, (chance, make) in keywords.items() if rng.random() < chance]
    return {name: value(rng) if rng.random() < 0.05 else make() for name, make in chosen}


def assert_same(library_text, functions):
    tools = [harmony.ToolDescription.new(f.name, f.description or "", f.parameters) for f in functions]
    expected = library_text(harmony.Role.DEVELOPER, harmony.DeveloperContent().with_function_tools(tools))
    assert tools_text(functions, lambda size: None) == expected, json.dumps(functions[0].parameters)


def test_tools(library_text, monkeypatch):
    for seed in range(1000):
        rng = Random(seed)
        monkeypatch.setattr(slices, "SLICE_CHARS", rng.choice([1, 2, 3, 1000]))
        schemas = [schema(rng, 3) | {"type": "object"}, *rng.choice([[], [None], [schema(rng, 1)]])]
        assert_same(library_text, [Function(*rng.choices(TEXTS, k=2), each) for each in schemas])


def test_numbers(library_text):
    rng = Random(0)
    members = {str(index): {"default": number(rng)} for index in range(3000)}
    assert_same(library_text, [Function("f", None, {"type": "object", "properties": members})])


@pytest.mark.parametrize("effort", ["low", "medium", "high"])
@pytest.mark.parametrize("has_functions", [False, True])
def test_system_message(library_text, effort, has_functions):
    content = harmony.SystemContent(conversation_start_date="2026-01-02", reasoning_effort=effort.title())
    expected = library_text(harmony.Role.SYSTEM, content, has_functions)
    assert system_text("2026-01-02", effort, has_functions) == expected


def with_property(member):
    parameters = {"type": "object", "properties": {"grid": member}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return encode("gptoss", "chat", [{"role": "user", "content": "Hi"}], tools=tools)


def test_a_default_that_is_one_long_word_is_served():
    grid = [["."] * 225] * 225
    assert (
        f"// default: {json.dumps(grid, separators=',:')}\n".encode() in with_property({"default": grid}).text
    )


def test_indentation_cannot_fill_memory():
    member = {"examples": [""] * 900_000}
    for _ in range(25):
        member = {"type": "object", "properties": {"a": member}}
    refusal = with_property(member)
    assert isinstance(refusal, InvalidInput) and "--max-render-bytes" in str(refusal)
