"""A coding agent's conversation, which is sent again whole at every step, as a body of each API."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, zip_longest
from typing import Literal, TypeVar

from tokend.text.spec import Json

T = TypeVar("T")
AgentApi = Literal["chat", "messages", "responses"]
# Gives a text of about this many bytes.
Writer = Callable[[int], str]

AGENT_BYTES = 400 << 10
_SYSTEM_BYTES, _TOOLS, _STEPS_PER_TURN = 12 << 10, 25, 12
_RESULT_BYTES = 200, 7 << 10


@dataclass(frozen=True)
class _Step:
    """What the model wrote, and the answer to it: a tool's result or, with no tool, the user's next turn."""

    text: str
    answer: str
    tool: str = ""
    call_id: str = ""
    arguments: Json | None = None


class AgentChat:
    def __init__(self, write: Writer, seed: int | str, size: int = AGENT_BYTES) -> None:
        """It grows until its Chat Completions body has `size` bytes."""
        rng = random.Random(seed)
        self._system, self._task = write(_SYSTEM_BYTES), write(400)
        self._tools = [_tool(f"tool_{number}", write) for number in range(_TOOLS)]
        self._steps: list[_Step] = []
        room = size - len(json.dumps(self.body(0)))
        for number in count(1):
            if room <= 0:
                break
            if number % _STEPS_PER_TURN:
                arguments = {"path": write(40), "limit": rng.randint(1, 500)}
                # Mistral takes only ids of nine letters or digits.
                call_id, tool = f"{rng.getrandbits(36):09x}", rng.choice(self._tools)["name"]
                step = _Step(write(120), write(rng.randint(*_RESULT_BYTES)), tool, call_id, arguments)
            else:
                step = _Step(write(600), write(300))
            self._steps.append(step)
            room -= len(json.dumps(_chat_messages(step)))

    def __len__(self) -> int:
        """How many requests it makes."""
        return len(self._steps) + 1

    def bodies(self, api: AgentApi = "chat") -> Iterator[Json]:
        return (self.body(steps, api) for steps in range(len(self)))

    def body(self, steps: int, api: AgentApi = "chat") -> Json:
        """The request after this many steps."""
        history = [{"role": "user", "content": self._task}, *chain(*map(_ITEMS[api], self._steps[:steps]))]
        if api == "responses":
            tools = [{"type": "function", **tool} for tool in self._tools]
            return {"instructions": self._system, "input": history, "tools": tools}
        if api == "messages":
            tools = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in self._tools
            ]
            return {"system": self._system, "messages": history, "tools": tools, "max_tokens": 1}
        tools = [{"type": "function", "function": tool} for tool in self._tools]
        return {"messages": [{"role": "system", "content": self._system}, *history], "tools": tools}


def interleaved(conversations: Iterable[Iterable[T]]) -> Iterator[T]:
    """A step of each in turn, as a server meets them."""
    return (each for turn in zip_longest(*conversations) for each in turn if each is not None)


def writer_of(text: str, seed: int | str) -> Writer:
    """Draws on a corpus of any size, a few words at a time, so that no two texts are alike."""
    rng = random.Random(seed)
    words = text.split(" ")

    def write(size: int) -> str:
        parts: list[str] = []
        while size > 0:
            start = rng.randrange(len(words))
            parts.append(" ".join(words[start : start + 12])[:size] or ".")
            size -= len(parts[-1].encode()) + 1
        return " ".join(parts)

    return write


def _tool(name: str, write: Writer) -> Json:
    properties = {
        "path": {"type": "string", "description": write(80)},
        "limit": {"type": "integer", "description": write(60)},
        "order": {"type": "string", "description": write(60), "enum": ["newest", "oldest"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    return {"name": name, "description": write(300), "parameters": parameters}


def _turns(step: _Step) -> list[Json]:
    return [{"role": "assistant", "content": step.text}, {"role": "user", "content": step.answer}]


def _chat_messages(step: _Step) -> list[Json]:
    if not step.tool:
        return _turns(step)
    function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
    call = {"id": step.call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": step.text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": step.call_id, "content": step.answer},
    ]


def _anthropic_messages(step: _Step) -> list[Json]:
    if not step.tool:
        return _turns(step)
    call = {"type": "tool_use", "id": step.call_id, "name": step.tool, "input": step.arguments}
    result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.answer}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": step.text}, call]},
        {"role": "user", "content": [result]},
    ]


def _response_items(step: _Step) -> list[Json]:
    if not step.tool:
        return _turns(step)
    arguments = json.dumps(step.arguments)
    return [
        {"role": "assistant", "content": step.text},
        {"type": "function_call", "call_id": step.call_id, "name": step.tool, "arguments": arguments},
        {"type": "function_call_output", "call_id": step.call_id, "output": step.answer},
    ]


_ITEMS: dict[AgentApi, Callable[[_Step], list[Json]]] = {
    "chat": _chat_messages,
    "messages": _anthropic_messages,
    "responses": _response_items,
}
