"""Seeded calls of a tokenizer. As a program, it prints what `transformers` gives: COUNT CLASS=FOLDER..."""

import copy
import json
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from random import Random
from typing import Any, NamedTuple

from conformance.cases.values import Json, chance, function, some, text, weighted

_ATTRIBUTES = ["all_special_ids", "all_special_tokens", "special_tokens_map", "chat_template", "vocab_size"]
_ATTRIBUTES += ["model_input_names", "model_max_length", "padding_side", "truncation_side", "__len__"]
_ATTRIBUTES += [
    "extra_special_tokens_ids",
    "added_tokens_encoder",
    "get_added_vocab",
    "num_special_tokens_to_add",
]
_ATTRIBUTES += [f"{role}_token{end}" for role in ("bos", "eos", "pad", "unk", "mask") for end in ("", "_id")]


class Call(NamedTuple):
    name: str
    arguments: list[Any]
    options: Json
    # Attributes that are set for this call.
    settings: Json


def calls(count: int, size: int, tensors: str = "np") -> Iterator[Call]:
    """`size` is that of the vocabulary."""
    yield from (Call(name, [], {}, {}) for name in _ATTRIBUTES)
    for index in range(count):
        random = Random(index)
        sides = {name: random.choice(["left", "right"]) for name in ("padding_side", "truncation_side")}
        settings = some(random, 0.4, **sides, pad_token_id=1) | some(random, 0.1, model_max_length=16)
        make = weighted(random, {_encode: 5, _chat: 3, _decode: 3, _look_up: 1})
        yield Call(*make(random, size, tensors), settings)


def _lengths(random: Random, tensors: str) -> Json:
    return some(
        random,
        0.4,
        padding=random.choice([True, False, "longest", "max_length"]),
        truncation=random.choice([True, False, "longest_first"]),
        max_length=random.choice([3, 8, 24]),
        return_tensors=tensors,
    )


def _encode(random: Random, size: int, tensors: str) -> tuple[str, list[Any], Json]:
    options = some(random, 0.3, add_special_tokens=chance(random, 0.5), split_special_tokens=True)
    name = weighted(random, {"__call__": 6, "encode": 1, "tokenize": 1})
    if name == "tokenize":
        return name, [text(random)], options
    options |= _lengths(random, tensors)
    options |= some(random, 0.2, pad_to_multiple_of=8, padding_side=random.choice(["left", "right"]))
    columns = ["attention_mask", "token_type_ids", "special_tokens_mask", "offsets_mapping", "length"]
    options |= some(random, 0.2, **{f"return_{column}": chance(random, 0.8) for column in columns})
    texts = [text(random) for _ in range(random.randint(1, 4))]
    return name, [texts if name == "__call__" and chance(random, 0.7) else texts[0]], options


def _chat(random: Random, size: int, tensors: str) -> tuple[str, list[Any], Json]:
    def chat() -> list[Json]:
        roles = ["system", "user", "assistant", "user"][random.randint(0, 1) : random.randint(2, 4)]
        return [{"role": role, "content": text(random)} for role in roles]

    options = _lengths(random, tensors) | some(random, 0.4, add_generation_prompt=True)
    options |= some(random, 0.25, tokenize=False, return_dict=False, enable_thinking=chance(random, 0.5))
    options |= some(random, 0.2, tools=[{"type": "function", "function": function(random, "weather")}])
    options |= some(random, 0.1, continue_final_message=True, documents=[{"title": "A", "text": "B"}])
    return "apply_chat_template", [chat() if chance(random, 0.7) else [chat(), chat()]], options


def _ids(random: Random, size: int) -> list[int]:
    """Special tokens and punctuation are at the ends of a vocabulary. A few ids are past it."""
    ranges = [(0, 20), (0, 1100), (0, size), (size - 30, size + 3)]
    return [random.randrange(*random.choice(ranges)) for _ in range(random.randint(0, 12))]


def _decode(random: Random, size: int, tensors: str) -> tuple[str, list[Any], Json]:
    options = some(random, 0.4, skip_special_tokens=True, clean_up_tokenization_spaces=chance(random, 0.7))
    rows = [_ids(random, size) for _ in range(random.randint(0, 3))]
    if chance(random, 0.3):
        return "batch_decode", [rows], options
    return "decode", [random.choice([_ids(random, size), rows, random.randrange(size)])], options


def _look_up(random: Random, size: int, tensors: str) -> tuple[str, list[Any], Json]:
    tokens = random.sample(["a", "the", "Ġthe", "▁the", "no such token", "<eos>", "</s>", "[SEP]"], 3)
    choices: list[tuple[str, list[Any], Json]] = [
        ("convert_ids_to_tokens", [_ids(random, size)], some(random, 0.5, skip_special_tokens=True)),
        ("convert_ids_to_tokens", [random.randrange(size)], {}),
        ("convert_tokens_to_ids", [random.choice([tokens, tokens[0]])], {}),
        ("convert_tokens_to_string", [random.choices("abc.", k=4)], {}),
    ]
    return random.choice(choices)


def outcome(tokenizer: Any, call: Call) -> Any:
    """As JSON values. An error is "refused" if it says that something is unsupported, and else "error"."""
    before = {name: getattr(tokenizer, name) for name in call.settings}
    try:
        for name, value in call.settings.items():
            setattr(tokenizer, name, value)
        member = getattr(tokenizer, call.name)
        result = member(*copy.deepcopy(call.arguments), **call.options) if callable(member) else member
        if call.name == "tokenize":  # The one stated difference: Unigram spells an unknown token as its text.
            result = tokenizer.convert_ids_to_tokens(tokenizer.convert_tokens_to_ids(result))
        return {"value": _plain(result)}
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) or "offsets" in str(error)
        return "refused" if is_refusal else "error"
    finally:
        for name, value in before.items():
            setattr(tokenizer, name, value)


def _plain(value: Any) -> Any:
    if hasattr(value, "dtype"):
        if str(value.dtype) == "torch.float32":
            raise ValueError("ragged rows: if the first is empty, torch drops the rest where it should raise")
        return [str(value.dtype), _plain(value.tolist())]
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def differences(remote: Any, expected: list[Any], tensors: str = "np") -> tuple[list[Any], int]:
    """The calls that differ, and how many gave equal values."""
    made = list(calls(len(expected) - len(_ATTRIBUTES), len(remote), tensors))
    rows = [(call, outcome(remote, call), theirs) for call, theirs in zip(made, expected, strict=True)]
    different = [row for row in rows if row[1] not in (row[2], "refused")]
    return different, sum(ours == theirs and isinstance(ours, dict) for _, ours, theirs in rows)


def expected(kind: str, folder: str, count: int, tensors: str = "np") -> list[Any]:
    local = getattr(import_module("transformers"), kind).from_pretrained(folder)
    return [outcome(local, call) for call in calls(count, len(local), tensors)]


if __name__ == "__main__":
    jobs = [job.split("=", 1) for job in sys.argv[2:]]
    print(json.dumps([expected(kind, folder, int(sys.argv[1])) for kind, folder in jobs]))
