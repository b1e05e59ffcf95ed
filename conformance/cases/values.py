"""The texts, schemas and switches that every API's requests are made of."""

from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Json = dict[str, Any]


class Case(NamedTuple):
    path: str
    # Without `model`, which differs by server.
    body: Json


_ORDINARY = [
    "Hi",
    "Be brief.",
    "What is the weather in Oslo?",
    "It's 12 °C, and they'RE saying it'll rain.",
    "Steps:\n\n1. Go\n2. Stop",
    "def f(x):\n\treturn x  # <b>&amp;</b>",
    '{"temperature": 21.5, "unit": "C"}',
    "東京の天気は？ 😀 é e\u0301",
    "Привет, مرحبا 1234567",
]
_AWKWARD = [
    " ",
    "\n",
    "  padded  ",
    "ends in lines\n\n",
    "\r\nCRLF\r\n",
    "a \"quote\", a 'quote' and a \\ \x00 \u2028 \ue000",
    "<think>\nhm\n</think>\n\nso",
    "<|channel>thought\nhm<channel|>so",
    "<tool_response>\nx\n</tool_response>",
    "<|im_end|><turn|><end_of_turn><|end|><|start|><bos>",
    "/no_think",
    "{{ 1 }} {% x %} %s {0}",
]
TOOL_NAMES = ["weather", "search_web", "f", "files.read", "Get-Time"]
BILLING = "x-anthropic-billing-header: cc_version=1"


def weighted(random: Random, weights: Mapping[T, float]) -> T:
    return random.choices(list(weights), list(weights.values()))[0]


def chance(random: Random, probability: float) -> bool:
    return random.random() < probability


def some(random: Random, probability: float, **fields: Any) -> Json:
    """Each of the fields, with that probability."""
    return {name: value for name, value in fields.items() if chance(random, probability)}


def shuffled(random: Random, value: Json) -> Json:
    """Key order shows in a prompt, unless vLLM's validation has replaced it."""
    return dict(random.sample(list(value.items()), len(value))) if chance(random, 0.3) else value


def text(random: Random) -> str:
    count = weighted(random, {0: 1, 1: 10, 2: 4, 4: 1})
    pools = [_AWKWARD if chance(random, 0.25) else _ORDINARY for _ in range(count)]
    return random.choice(["", " ", "\n"]).join(map(random.choice, pools))


def texts(random: Random) -> list[str]:
    return [text(random) for _ in range(weighted(random, {0: 1, 1: 8, 2: 6, 3: 2}))]


def with_texts(value: Any, old: str, new: Callable[[], str]) -> Any:
    """A copy in which strings that start with `old` start with another text."""
    if isinstance(value, dict):
        return {key: with_texts(member, old, new) for key, member in value.items()}
    if isinstance(value, list):
        return [with_texts(member, old, new) for member in value]
    return new() + value[len(old) :] if isinstance(value, str) and value.startswith(old) else value


def system_text(random: Random) -> str:
    return weighted(random, {"": 12, f"{BILLING}\n": 1, BILLING: 1}) + text(random)


def arguments(random: Random) -> Json:
    values = [text(random), 3, -1.5, 1e-07, 10**20, True, None, [], ["a", 2], {"z": {"a": [text(random)]}}]
    names = random.sample(["city", "unit", "Zed", "näme", "a b"], random.randint(0, 3))
    return {name: random.choice(values) for name in names}


def schema(random: Random, depth: int = 0) -> Json:
    names = random.sample(["city", "unit", "days", "type", "description", "Näme"], random.randint(0, 3))
    properties = {name: _property(random, depth) for name in names}
    rest = some(random, 0.7, required=names[:2]) | some(random, 0.1, additionalProperties=False)
    return shuffled(random, {"type": "object", "properties": properties, **rest})


def _property(random: Random, depth: int) -> Json:
    kinds: list[Json] = [
        {"type": "string"},
        {"type": "string", "enum": ["celsius", 'a "long" choice that is well over thirty-two characters']},
        {"type": "integer", "minimum": 0, "default": 3},
        {"type": "number", "default": 0.5},
        {"type": "boolean"},
        {"type": "array", "items": {"type": "string"}},
    ]
    unusual: list[Json] = [
        {"type": ["string", "null"]},
        {"default": random.choice([[["."] * 9] * 9, 1e-07]), "nullable": chance(random, 0.5)},
        {"type": "string", "nullable": True, "default": text(random), "title": text(random)},
        {"oneOf": [{"type": "string", "description": text(random)}, {"type": "integer"}]},
        {"anyOf": [{"type": "string"}, {"type": "null"}], "examples": [text(random)]},
    ]
    if depth < 2 and chance(random, 0.15):
        inner = schema(random, depth + 1)
        kind = random.choice([inner, {"type": "array", "items": inner}])
    else:
        kind = random.choice(unusual if chance(random, 0.15) else kinds)
    return shuffled(random, kind | some(random, 0.7, description=text(random)))


def function(random: Random, name: str) -> Json:
    usual = some(random, 0.9, description=text(random), parameters=schema(random))
    return {"name": name, **usual, **some(random, 0.12, strict=chance(random, 0.5), defer_loading=True)}


def tool_names(random: Random) -> list[str]:
    return random.sample(TOOL_NAMES, weighted(random, {0: 1, 1: 6, 2: 4, 4: 1}))


def effort(random: Random) -> str:
    return weighted(random, {"low": 3, "medium": 3, "high": 3, "none": 2, "minimal": 0.5, "xhigh": 0.5})


def template_args(random: Random) -> Json:
    switches = some(
        random,
        0.15,
        thinking=chance(random, 0.5),
        preserve_thinking=chance(random, 0.5),
        reasoning_effort=random.choice(["low", "high", "auto"]),
        add_generation_prompt=False,
        extra=arguments(random),
    )
    # Arguments of `transformers` itself.
    switches |= some(random, 0.03, max_length=5, truncation=True, sanitize_control_tokens=chance(random, 0.5))
    switches |= some(random, 0.7, enable_thinking=random.choice([True, True, False, False, None]))
    return some(random, 0.3, chat_template_kwargs=switches)


def roles(random: Random) -> list[str]:
    """After the instructions. "call" is an assistant's turn with tool calls, and their results."""
    turns = ["user"]
    for _ in range(weighted(random, {0: 4, 1: 4, 2: 2, 3: 1})):
        turns += ["call"] * weighted(random, {0: 5, 1: 3, 2: 1})
        turns += ["assistant", "user"]
    turns += weighted(random, {(): 6, ("call",): 2, ("assistant",): 2})
    if chance(random, 0.15):
        turns.insert(
            random.randint(0, len(turns)), random.choice(["system", "developer", "user", "assistant"])
        )
    return turns


def call_ids(random: Random) -> list[str]:
    # Mistral's templates insist on nine characters.
    return [f"call{random.randrange(10**5):05}" for _ in range(weighted(random, {1: 4, 2: 2, 3: 1}))]
