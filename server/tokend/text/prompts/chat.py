"""What every API's reader gives, and every renderer takes: a conversation in OpenAI's style."""

from typing import Any, Literal

from msgspec import Raw, Struct

from tokend.text.prompts.reuse.memo import NO_MEMO, Memo
from tokend.text.spec import Json

# A line that some clients put first in the system text. It changes with each request, so vLLM drops it.
BILLING_LINE = "x-anthropic-billing-header"
# Of a tool or a namespace, where one name is copied for many members or results.
LONGEST_NAME = 256


class Chat(Struct, gc=False):
    """Its messages and tools may be shared with other requests, so nothing may change them."""

    # Each has a "role". A body's have only the keys that vLLM reads: see apis/openai_chat.py.
    messages: list[Json]
    # A body's are as `function_tool` writes them.
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_args: Json = {}
    reasoning_effort: str | None = None
    documents: list[Any] | None = None
    # vLLM treats a few things differently from one route to the next.
    api: Literal["encode_chat", "chat", "tokenize", "messages", "responses"] = "encode_chat"
    # A ResponseInput in place of the messages and tools, for a renderer that `reads_items`.
    items: Any = None
    # Where a renderer may keep its work, and find what it did for the conversation's last request.
    memo: Memo = NO_MEMO
    # Whether the request has chat_template_kwargs, even empty ones.
    has_template_args: bool = False
    # As sent. For a Messages request, output_config.format.
    response_format: Raw | None = None


def function_tool(
    name: str,
    description: str | None = None,
    parameters: Json | None = None,
    strict: bool | None = None,
    defer_loading: bool | None = None,
) -> Json:
    """Templates print tools whole, so the keys and their order are vLLM's."""
    function: Json = {"name": name, "description": description, "parameters": parameters}
    if strict is not None:
        function["strict"] = strict
    if defer_loading is not None:
        function["defer_loading"] = defer_loading
    return {"type": "function", "function": function}
