"""Seeded conversations that are sent again and again: they grow, are edited, and change their settings."""

import base64
import io
import json
from collections.abc import Iterator
from random import Random
from typing import Any

from tokend.text.spec import Json

APIS = ("chat", "messages", "responses", "encode_chat")

_WORDS = [
    "go",
    " on",
    "\n",
    " ",
    "naïve",
    "日本",
    "🙂",
    '"',
    "<b>",
    "42",
    "<",
    "</think>",
    "<|im_end|>",
    "<bos>",
]
# To `==` some of these are the same, and to a template none are.
_ARGUMENTS: list[Json] = [{"n": 1}, {"n": 1.0}, {"n": True}, {"n": 1, "s": "a"}, {"s": "a", "n": 1}, {}]
_SETTINGS: list[Json] = [
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
    {"preserve_thinking": True},
]


def history(
    random: Random, api: str, steps: int, has_images: bool = False, thinks: bool = True
) -> Iterator[Json]:
    """The bodies of one conversation's requests. Mistral refuses reasoning, and template arguments."""
    writer, choices = _Writer(random, api, has_images, thinks), _SETTINGS if thinks else [{}]
    # Many templates refuse tools, or a system message.
    tools = writer.tools() if random.random() < 0.7 else None
    system = writer.text() if random.random() < 0.6 else None
    turns, settings = [writer.question()], random.choice(choices)

    def turn() -> list[Json]:
        return writer.calls() if tools and random.random() < 0.7 else writer.answer() + writer.question()

    for _ in range(steps):
        change, at = random.random(), random.randrange(len(turns))
        if change < 0.62:
            turns += [turn() for _ in range(random.choice([1, 1, 1, 2, 6]))]
        elif change < 0.70:
            turns[at] = turn() if at else writer.question()
        elif change < 0.75:
            turns[at] = json.loads(json.dumps(turns[at]).replace(": 1}", ": 1.0}"))
        elif change < 0.80:
            del turns[max(at, 1) : at + random.randint(1, 4)]
        elif change < 0.85:
            del turns[max(len(turns) - random.randint(1, 3), 1) :]
        elif change < 0.89:
            tools = tools and tools[: random.randint(1, 3)] + writer.tools()[:1]
        elif change < 0.93:
            settings = random.choice(choices)
        elif change < 0.96:
            system = system and writer.text()
        messages = [message for each in turns for message in each]
        if random.random() < 0.15:  # It ends inside a turn.
            messages = messages[:-1] or messages
        if random.random() < 0.3:  # As with Anthropic's clients, whose mark moves to the newest message.
            messages[-1] = messages[-1] | {"cache_control": {"type": "ephemeral"}}
        body: Json = {"tools": tools, "chat_template_kwargs": settings or None}
        if api == "responses":
            yield body | {"instructions": system, "input": messages}
        elif api == "messages":
            yield body | {"system": system, "messages": messages}
        else:
            yield body | {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


class _Writer:
    def __init__(self, random: Random, api: str, has_images: bool, thinks: bool) -> None:
        self._random, self._api, self._has_images, self._thinks = random, api, has_images, thinks

    def text(self) -> str:
        return "a" + "".join(self._random.choices(_WORDS, k=self._random.choice([0, 3, 30])))

    def tools(self) -> list[Json]:
        schema = {"type": "object", "properties": {"n": {"type": "number", "description": self.text()}}}
        tools = [{"name": f"f{number}", "description": self.text()} for number in range(3)]
        if self._api == "messages":
            return [tool | {"input_schema": schema} for tool in tools]
        if self._api == "responses":
            return [{"type": "function", **tool, "parameters": schema} for tool in tools]
        return [{"type": "function", "function": tool | {"parameters": schema}} for tool in tools]

    def question(self) -> list[Json]:
        has_image = self._has_images and self._random.random() < 0.5
        return [{"role": "user", "content": [self._image()] if has_image else self.text()}]

    def answer(self) -> list[Json]:
        return self._assistant(self.text(), [])

    def calls(self) -> list[Json]:
        random, count = self._random, self._random.choice([1, 1, 1, 1, 2, 3])
        # Ids repeat, as with clients that count from zero in each reply.
        ids = [f"call0000{number}" for number in random.sample(range(6), count)]
        calls = [(each, f"f{random.randrange(3)}", random.choice(_ARGUMENTS)) for each in ids]
        messages = self._assistant(random.choice(["", self.text()]), calls)
        if self._api == "messages":
            results = [{"type": "tool_result", "tool_use_id": each, "content": self.text()} for each in ids]
            return [*messages, {"role": "user", "content": results}]
        fixed = {"type": "function_call_output"} if self._api == "responses" else {"role": "tool"}
        id_key, text_key = ("call_id", "output") if self._api == "responses" else ("tool_call_id", "content")
        return messages + [fixed | {id_key: each, text_key: self.text()} for each in ids]

    def _assistant(self, text: str, calls: list[tuple[str, str, Json]]) -> list[Json]:
        thoughts = [self.text()] * (self._thinks and self._random.random() < 0.4)
        blocks: list[Json]
        if self._api == "messages":
            blocks = [{"type": "thinking", "thinking": thought} for thought in thoughts]
            blocks += [{"type": "text", "text": text}]
            blocks += [
                {"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls
            ]
            return [{"role": "assistant", "content": blocks}]
        functions = {id: {"name": name, "arguments": json.dumps(given)} for id, name, given in calls}
        if self._api == "responses":
            blocks = [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": t}]} for t in thoughts
            ]
            blocks += [{"role": "assistant", "content": text}] * bool(text)
            return blocks + [{"type": "function_call", "call_id": id, **f} for id, f in functions.items()]
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": f} for id, f in functions.items()
            ]
        return [message | {"reasoning_content": thoughts[0]} if thoughts else message]

    def _image(self) -> Json:
        from PIL import Image

        file = io.BytesIO()
        Image.new("L", (self._random.randint(30, 200), self._random.randint(30, 200))).save(file, "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        if self._api == "messages":
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        kind = "input_image" if self._api == "responses" else "image_url"
        return {"type": kind, "image_url": f"data:image/png;base64,{data}"}
