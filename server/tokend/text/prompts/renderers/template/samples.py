"""Harmless conversations, rendered once to learn what a template writes."""

from tokend.text.spec import Json
from tokend.text.tasks import Chat


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": "Some text."} for role in roles]


_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {"name": "weather", "description": "Tells the weather.", "parameters": _PARAMETERS}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
_TOOL_USE: list[Json] = [
    {"role": "assistant", "content": "", "reasoning_content": "Some text.", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Some text.", "name": "weather", "tool_call_id": _CALL["id"]},
]

PLAIN_CHAT = Chat(_turns("user", "assistant", "user", "assistant", "user"))
SAMPLE_CHATS = (
    PLAIN_CHAT,
    Chat(_turns("system", "user", "assistant"), add_generation_prompt=False),
    Chat(_turns("user") + _TOOL_USE, tools=[{"type": "function", "function": _TOOL}]),
)
