"""What `mistral_common` may be given. It has no limits of its own, and no one request may stall a worker."""

from typing import Any

from tokend.errors import InvalidInput, Unimplemented
from tokend.text.prompts.json_output import dumps, is_large
from tokend.text.spec import Json

# It parses and prints JSON in single calls, which hold the GIL.
MAX_JSON_CHARS = 512 << 10
# It makes an object of each part and each call, and validates a message's in a single call.
MAX_PARTS = 16384
# It compiles a schema's patterns, and five characters can take milliseconds.
MAX_PATTERN_CHARS = 8 << 10
# It compares each of these names with every other, if some are not strings.
_NAME_LISTS, _MOST_COMPARED = ("type", "required"), 64


def check_json_size(size: int, what: str) -> None:
    if size > MAX_JSON_CHARS:
        raise Unimplemented(
            f"tokend takes {what} of up to {MAX_JSON_CHARS} characters for Mistral, and got {size}; "
            "send less, or send it to the engine"
        )


def check_parts(messages: list[Json]) -> None:
    lists = (message.get(key) for message in messages for key in ("content", "tool_calls"))
    if (count := sum(len(each) for each in lists if isinstance(each, list))) > MAX_PARTS:
        raise Unimplemented(
            f"tokend takes up to {MAX_PARTS} parts and tool calls for Mistral, and got {count}; "
            "send fewer, or send this chat to the engine"
        )


def check_schemas(value: Any, what: str) -> None:
    """`value` holds JSON schemas."""
    if is_large(value):
        check_json_size(len(dumps(value)), what)
    patterns: set[str] = set()
    pending = [value]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            for key, member in node.items():
                if key == "pattern" and isinstance(member, str):
                    patterns.add(member)
                elif key == "patternProperties" and isinstance(member, dict):
                    patterns.update(member)
                elif key == "dependencies" and isinstance(member, dict):
                    _check_names(*member.values())
                elif key in _NAME_LISTS:
                    _check_names(member)
    if (size := sum(map(len, patterns))) > MAX_PATTERN_CHARS:
        raise Unimplemented(
            f"tokend takes {what} whose patterns have up to {MAX_PATTERN_CHARS} characters for Mistral, and "
            f"these have {size}; send fewer, or send this chat to the engine"
        )


def _check_names(*lists: Any) -> None:
    for names in lists:
        if isinstance(names, list) and len(names) > _MOST_COMPARED and set(map(type, names)) != {str}:
            raise InvalidInput("a schema's type, required and dependencies must list only strings")
