"""What is sent to both sides: built-in probes, or the user's prompts."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tokend.cli.bodies import api_of
from tokend.cli.inputs import decode_file
from tokend_client.requests import Api

# They choose or tune a server, and the flags do that here.
_NOT_SENT = ("model", "fingerprint", "escape_content", "stream", "stream_options")
_BLANK = re.compile(r"[\s\ufeff]*")

_TEXTS = {
    "plain text": "The quick brown fox jumps over the lazy dog.",
    "leading space": " hello",
    "leading spaces": "   hello",
    "leading newline": "\nhello",
    "trailing space": "hello ",
    "white space": "a  b   c\td\n\n\ne\r\nf",
    "numbers": "In 2024, 1234567 items cost $3.14 (-0.5%). Steps:\n\n1. Go",
    "contractions": "I'm sure they'LL say it isn't x != y .",
    "code": 'def f(x):\n    if x > 0:\n        return {"k": [x]}  # <b> </b>\n',
    "accents": "café cafe\u0301 Ångström ﬁn ＡＢＣ",
    "other scripts": "你好，世界。こんにちは 안녕하세요 Привет مرحبا नमस्ते",
    "emoji and rare characters": "👩\u200d💻 🇩🇪 𝔘 \u00a0\U000e0041",
    "long text": "Routers match prefixes, so one token matters. " * 100,
}


def _turns(*turns: tuple[str, str]) -> list[dict[str, Any]]:
    return [{"role": role, "content": content} for role, content in turns]


_WEATHER = {
    "name": "weather",
    "description": "Today's weather, in °C",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Köln"}'},
}
_CHATS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": _turns(("user", "Hi"))},
    "system message": {"messages": _turns(("system", "Be brief."), ("user", "Name a colour."))},
    "several turns": {"messages": _turns(("user", " Hi\n"), ("assistant", "Hello! "), ("user", "Go on."))},
    "tools": {
        "messages": [
            *_turns(("user", "Is it warm in Köln?")),
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "21", "tool_call_id": _CALL["id"]},
        ],
        "tools": [{"type": "function", "function": _WEATHER}],
    },
}


@dataclass(frozen=True)
class Probe:
    name: str
    # A request body, without the model's name.
    request: dict[str, Any]
    # The name that the body had. Anthropic's API requires one.
    model: str | None = None

    @property
    def api(self) -> Api:
        return api_of(self.request)

    @property
    def is_chat(self) -> bool:
        return self.api != "completions"


def built_in(special_token: str | None) -> list[Probe]:
    texts = _TEXTS | (
        {"special token in text": f"a{special_token}b {special_token} c"} if special_token else {}
    )
    return [
        *(Probe(name, {"prompt": text}) for name, text in texts.items()),
        *(Probe(f"chat: {name}", chat) for name, chat in _CHATS.items()),
    ]


def read_probes(path: Path) -> list[Probe]:
    text = decode_file(path.read_bytes(), str(path))
    if "\0" in text:
        raise click.ClickException(f"{path} has NUL bytes, as UTF-16 or a binary file does; save it as UTF-8")
    if _is_json(path, text):
        probes = [_probe(name, record) for name, record in _records(path, text)]
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), 1)
        probes = [Probe(f"{path}:{number}", {"prompt": line}) for number, line in lines if line.strip()]
    if not probes:
        raise click.ClickException(f"{path} has no prompts; put one on each line")
    return probes


def _is_json(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return True
    opening = r'\s*(\[\s*)?\{\s*"'
    if path.suffix.lower() == ".txt":  # Here a prompt may itself start like JSON.
        opening += r'(.*")?(prompt|messages|input)"\s*:'
    return re.match(opening, text) is not None


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """JSON Lines, but also values that span lines, and lists of them."""
    decode, line, start, end = json.JSONDecoder().raw_decode, 1, 0, 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        line, start = line + text.count("\n", start, blank.end()), blank.end()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise click.ClickException(
                f"{path}:{line} is not valid JSON ({error}); mend it, or name a file of plain lines *.txt"
            ) from None
        if not isinstance(value, list):
            yield f"{path}:{line}", value
        elif value and all(isinstance(item, dict) and "role" in item for item in value):
            yield f"{path}:{line}", {"messages": value}
        else:
            yield from ((f"{path}:{line}[{index}]", item) for index, item in enumerate(value))


def _probe(name: str, record: Any) -> Probe:
    fields = record if isinstance(record, dict) else {"prompt": record}
    if fields.get("messages") is None and isinstance(fields.get("prompt"), str):
        return Probe(name, {"prompt": fields["prompt"]})
    if api_of(fields) == "completions":
        raise click.ClickException(f'{name} has no prompt; give it a "prompt" string, "messages" or "input"')
    if not isinstance(fields.get("messages"), list | None):
        raise click.ClickException(f'"messages" at {name} has the wrong type; write it as a list')
    chat = {key: value for key, value in fields.items() if value is not None and key not in _NOT_SENT}
    if "messages" in chat:
        chat.pop("prompt", None)
    if chat.get("continue_final_message"):
        chat.setdefault("add_generation_prompt", False)
    return Probe(name, chat, fields.get("model"))
