"""Harmless conversations, rendered once to learn what a template writes."""

from tokend.text.prompts.chat import Chat
from tokend.text.spec import Json


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": "Some text."} for role in roles]


_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {"name": "weather", "description": "Tells the weather.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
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
    Chat(_turns("user") + _TOOL_USE, tools=_TOOLS),
)
# One word, so that no quoting or escaping changes it.
QUESTION = "anyquestion"


def questions(with_tools: bool) -> list[Chat]:
    """A user asks QUESTION, in each shape that some template insists on."""

    def turn(role: str, text: str, as_parts: bool) -> Json:
        return {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}

    return [
        Chat([*opening, turn("user", QUESTION, as_parts)], _TOOLS if with_tools else None)
        for as_parts in (False, True)
        for opening in ([], [turn("system", "Some text.", as_parts)])
    ]
