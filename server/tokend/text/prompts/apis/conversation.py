"""What each API's reader gives: an OpenAI-style conversation, as vLLM makes of all three."""

from typing import Any

from msgspec import Raw, Struct

from tokend.text.prompts.apis.fields import Limits, parse_field
from tokend.text.spec import Json

# A line that some clients put first in the system text. It changes with each request, so vLLM drops it.
BILLING_LINE = "x-anthropic-billing-header"
# Of a tool or a namespace, where one name is copied for many members or results.
LONGEST_NAME = 256


class Message(Struct, gc=False):
    """The keys that vLLM reads. No other reaches a template."""

    role: str
    content: str | list[str | Json] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: list[Json] | None = None
    tool_call_id: Any = None
    name: Any = None
    task: Any = None
    tools: Any = None


class Function(Struct, gc=False):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(Struct, gc=False):
    function: Function
    type: str = "function"
    defer_loading: bool | None = None


class Conversation(Struct, gc=False):
    messages: list[Message]
    tools: list[Tool] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    documents: list[Any] | None = None
    template_args: Json = {}
    # Otherwise a template argument of null or "auto" counts as not given.
    keeps_unset_args: bool = False
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None


def read_template_args(field: Raw, limits: Limits) -> Json:
    return (parse_field(field, "chat_template_kwargs", Json | None, limits) or {}) if field else {}
