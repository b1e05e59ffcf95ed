"""Makes a chat of an OpenAI request, with the changes that vLLM makes before its template runs."""

from typing import Any, TypeVar

from tokend.scheduling.service import Service
from tokend.text.model import Model
from tokend.text.spec import Json
from tokend.text.tasks import Chat
from tokend.transport.http.parsing import parse_field
from tokend.transport.http.replies import BadField
from tokend.transport.http.schema import Encode, Render

T = TypeVar("T")

# In vLLM the request's own fields always win over template arguments with these names.
_OVERRIDDEN = ("add_generation_prompt", "continue_final_message")
# A line that some gateways put first. It changes on every request, and would defeat a prefix cache.
_BILLING_LINE = "x-anthropic-billing-header"


async def chat_of(request: Encode, service: Service, model: Model) -> Chat:
    if request.chat_template is not None:
        raise BadField("chat_template", "cannot come with a request; give it to the server's --chat-template")
    limits = service.limits
    messages = await parse_field(request.messages, "messages", list, limits)
    if not messages:
        raise BadField("messages", "must be a list of at least one message")
    service.check_chat_length(len(messages))
    messages = [_message(message) if isinstance(message, dict) else message for message in messages]
    tools = await parse_field(request.tools, "tools", list, limits)
    if tools == [] and isinstance(request, Render):
        tools = None
    template = model.chat_templates.get("tool_use") if tools is not None else None
    return Chat(
        _without_developer(messages, template or model.chat_templates.get("default", "")),
        tools and [_tool(tool) for tool in tools],
        add_generation_prompt=_or(request.add_generation_prompt, not request.continue_final_message),
        continue_final_message=bool(request.continue_final_message),
        template_args=_template_args(
            await parse_field(request.chat_template_kwargs, "chat_template_kwargs", dict, limits) or {},
            await parse_field(request.documents, "documents", list, limits),
            request.reasoning_effort,
        ),
        escape_content=_or(request.escape_content, service.escape_content),
    )


def _or(given: T | None, default: T) -> T:
    return default if given is None else given


def _template_args(given: Json, documents: list[Any] | None, effort: str | None) -> Json:
    if given.get("chat_template") is not None:
        raise BadField(
            "chat_template_kwargs", "cannot hold a chat_template; use the server's --chat-template"
        )
    arguments = dict(given)
    if documents is not None:
        arguments["documents"] = documents
    if effort is not None:
        arguments["reasoning_effort"] = effort
        arguments.setdefault("enable_thinking", effort != "none")
    return {
        name: value
        for name, value in arguments.items()
        if value not in (None, "auto") and name not in _OVERRIDDEN
    }


def _message(message: Json) -> Json:
    if "reasoning" in message or "reasoning_content" in message:
        reasoning = _or(message.get("reasoning"), message.get("reasoning_content"))
        message = message | {"reasoning": reasoning, "reasoning_content": reasoning}
    if isinstance(parts := message.get("content"), list):
        message = message | {"content": list(map(_thinking_as_text, parts))}
    role, content = message.get("role"), message.get("content")
    if role == "assistant" and not content and isinstance(message.get("refusal"), str):
        return message | {"content": message["refusal"]}
    if role == "tool" and isinstance(content, list) and None not in (texts := list(map(_text_of, content))):
        return message | {"content": "\n".join(filter(None, texts))}
    if role == "system" and isinstance(content, str) and content.startswith(_BILLING_LINE):
        return message | {"content": content.partition("\n")[2]}
    if role == "system" and isinstance(content, list):
        return message | {"content": [kept for part in content for kept in _without_billing_line(part)]}
    return message


def _thinking_as_text(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str):
        return {"type": "text", "text": part["thinking"]}
    return part


def _without_billing_line(part: Any) -> list[Any]:
    text = _text_of(part)
    if text is None or not text.startswith(_BILLING_LINE):
        return [part]
    rest = text.partition("\n")[2]
    return [{"type": "text", "text": rest}] if rest else []


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
    return text if isinstance(text, str) else None


def _tool(tool: Any) -> Json:
    """Templates print tools as JSON, so vLLM's choice of keys, and their order, decide the ids."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and tool.get("type", "function") == "function"
    ):
        raise BadField("tools", 'must each look like {"type": "function", "function": {"name": "..."}}')
    deferred = _present(tool, "defer_loading")
    described = {key: function.get(key) for key in ("name", "description", "parameters")}
    described |= _present(function, "strict") | deferred | _present(function, "defer_loading")
    return {"type": "function", "function": described, **deferred}


def _present(source: Json, key: str) -> Json:
    return {} if source.get(key) is None else {key: source[key]}


def _without_developer(messages: list[Any], template: str) -> list[Any]:
    """For a template that does not know the role, it joins the system messages in one, at the start."""
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    if "developer" not in roles or '"developer"' in template or "'developer'" in template:
        return messages
    instructions: list[Json] = []
    others: list[Any] = []
    for role, message in zip(roles, messages, strict=True):
        (instructions if role in ("system", "developer") else others).append(message)
    if len(instructions) == 1 and roles[0] == "developer":
        return [messages[0] | {"role": "system", "tools": None}, *others]
    texts = [_text(message.get("content")) for message in instructions]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _text(content: Any) -> str:
    texts = list(map(_text_of, content if isinstance(content, list) else [content or ""]))
    if None in texts:
        raise BadField("messages", "may hold only text in the system and developer roles")
    return "\n".join(filter(None, texts))
