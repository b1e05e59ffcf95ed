"""The system message and the tools, against the Harmony library that vLLM uses."""

import json
from random import Random

import pytest

from tests.text.prompts.renderers.harmony.schemas import TEXTS, number, schema
from tests.text.prompts.test_fit import encode
from tokend.errors import InvalidInput
from tokend.text.prompts import slices
from tokend.text.prompts.chat import function_tool
from tokend.text.prompts.renderers.harmony.harmony import system_text
from tokend.text.prompts.renderers.harmony.tools import tools_text

harmony = pytest.importorskip("openai_harmony")


@pytest.fixture(scope="module")
def library_text():
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)

    def text(role, content, has_functions=True):
        options = harmony.RenderOptions(conversation_has_function_tools=has_functions)
        ids = encoding.render(harmony.Message.from_role_and_content(role, content), options)
        return encoding.decode_utf8(ids[3:-1])

    return text


def assert_same(library_text, functions):
    tools = [
        harmony.ToolDescription.new(f["name"], f["description"] or "", f["parameters"]) for f in functions
    ]
    expected = library_text(harmony.Role.DEVELOPER, harmony.DeveloperContent().with_function_tools(tools))
    assert tools_text(functions, lambda size: None) == expected, json.dumps(functions[0].parameters)


def test_tools(library_text, monkeypatch):
    for seed in range(1000):
        rng = Random(seed)
        monkeypatch.setattr(slices, "SLICE_CHARS", rng.choice([1, 2, 3, 1000]))
        schemas = [schema(rng, 3) | {"type": "object"}, *rng.choice([[], [None], [schema(rng, 1)]])]
        assert_same(
            library_text, [function_tool(*rng.choices(TEXTS, k=2), each)["function"] for each in schemas]
        )


def test_numbers(library_text):
    rng = Random(0)
    members = {str(index): {"default": number(rng)} for index in range(3000)}
    assert_same(
        library_text, [function_tool("f", None, {"type": "object", "properties": members})["function"]]
    )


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
