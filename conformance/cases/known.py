"""Requests on which vLLM surprises. docs/chat.md lists what it does with them."""

from conformance.cases.values import Case, Json

_CHAT, _MESSAGES, _RESPONSES = "/v1/chat/completions/render", "/v1/messages/render", "/v1/responses/render"
_HI = {"role": "user", "content": "Hi"}
_TEXTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
_OUTPUTS = [part | {"type": "output_text", "annotations": []} for part in _TEXTS]


def _between_users(**fields: object) -> list[Json]:
    return [_HI, {"role": "assistant", **fields}, _HI]


def _call(arguments: str) -> list[Json]:
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "ok"}
    return [_HI, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


KNOWN = [
    Case(_CHAT, {"messages": [{"role": "system", "content": "Be brief."}, _HI]}),
    Case(_CHAT, {"messages": [{"role": "system", "content": ["Be brief."]}, _HI]}),
    Case(_CHAT, {"messages": _call("{}")}),
    Case(_CHAT, {"messages": _call("[1]")}),
    Case(_CHAT, {"messages": [_HI], "truncate_prompt_tokens": 2}),
    Case("/tokenize", {"system": "Be brief.", "messages": [_HI]}),
    Case("/tokenize", {"messages": [_HI, {"role": "assistant", "content": "a", "reasoning_content": "Hm."}]}),
    Case(_MESSAGES, {"max_tokens": 1, "system": _TEXTS, "messages": [_HI]}),
    Case(
        _MESSAGES,
        {"max_tokens": 1, "messages": _between_users(content=[{"type": "tool_result", "content": _TEXTS}])},
    ),
    Case(_RESPONSES, {"input": "Hi"}),
    Case(_RESPONSES, {"input": _between_users(type="message", id="m", status="completed", content=_OUTPUTS)}),
]
