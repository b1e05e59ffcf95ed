"""Renders a conversation with the model's chat template, after the changes that vLLM makes to it."""

from contextlib import suppress
from operator import itemgetter

from msgspec import structs

from tokend.errors import BadField, InvalidInput
from tokend.text.model import Model
from tokend.text.prompts.apis.encode_chat import check_tools
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat, function_tool
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderer import RenderedPrompt
from tokend.text.prompts.renderers.template.like_transformers import TemplateRenderer
from tokend.text.prompts.renderers.template.template import ChatTemplate
from tokend.text.prompts.renderers.vllm_messages import vllm_messages
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.spec import Json

# Template arguments with these names have no effect: the request's own fields, or the server, decide.
_OVERRIDDEN = ("add_generation_prompt", "continue_final_message", "chat_template")
# vLLM passes these to `transformers` itself.
_SERVER_ARGUMENTS = frozenset(
    {"tokenize", "padding", "max_length", "tokenizer_kwargs", "return_dict", "return_tensors"}
)
_ROLE = itemgetter("role")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class VllmTemplateRenderer(TemplateRenderer):
    def __init__(self, model: Model, limits: RequestLimits) -> None:
        super().__init__(model, limits)
        tool = function_tool("f", "Does it.", _NO_PARAMETERS)
        self.uses_tools = self._sample(tools=[tool]) not in (None, self._sample())
        # "none", if the template tells that from every other.
        others = [self._sample(effort) for effort in ("low", "medium", "high", "xhigh", "max")]
        self.lowest_effort = "low" if self._sample("none") in (None, *others) else "none"
        with suppress(InvalidInput):
            template = self.template(has_tools=True)
            self.prints_references = "tool_reference" in template.source and self._takes_parts(template)

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        defaults = self.model.render_settings.template_args
        if defaults or chat.template_args or chat.reasoning_effort or chat.documents is not None:
            arguments = template_arguments(chat, defaults)
            tools = arguments.pop("tools", None)
            check_tools(tools)
            chat = structs.replace(
                chat, tools=chat.tools if tools is None else tools, template_args=arguments
            )
        template = self.template(chat.tools is not None)
        messages = vllm_messages(chat.messages, self._takes_parts(template), images, self.limits, chat.memo)
        if not template.knows_developer and "developer" in map(_ROLE, messages):
            messages = _developer_as_system(messages)
        return self._write(template, chat, messages, budget)

    def _sample(self, effort: str | None = None, tools: list[Json] | None = None) -> bytes | None:
        chat = Chat([{"role": "user", "content": "Hi"}], tools, reasoning_effort=effort, api="chat")
        try:
            return self.render(chat, ChatImages(self.model, self.limits), Budget(1 << 20)).text
        except InvalidInput:
            return None

    def _takes_parts(self, template: ChatTemplate) -> bool:
        forced = self.model.render_settings.content_format
        return template.loops_over_parts if forced == "auto" else forced == "openai"


def template_arguments(chat: Chat, defaults: Json) -> Json:
    """The request's own, with those that its other fields imply, over the server's."""
    given = dict(chat.template_args)
    if given.get("chat_template") is not None:
        raise FieldNeedsEngine(
            "chat_template_kwargs", "cannot hold a chat_template; use the server's --chat-template"
        )
    if reserved := _SERVER_ARGUMENTS.intersection(given):
        raise BadField("chat_template_kwargs", f"cannot hold {min(reserved)}, which vLLM sets; remove it")
    if given.get("sanitize_control_tokens"):
        raise FieldNeedsEngine(
            "chat_template_kwargs", "cannot turn sanitize_control_tokens on; use escape_content"
        )
    if chat.documents is not None:
        given["documents"] = chat.documents
    if (effort := chat.reasoning_effort) is not None:
        given["reasoning_effort"] = effort
        given.setdefault("enable_thinking", effort != "none")
    # An argument of null or "auto" counts as not given, in all but one case.
    if defaults or chat.api != "responses":
        given = {name: value for name, value in given.items() if value not in (None, "auto")}
    return {name: value for name, value in (defaults | given).items() if name not in _OVERRIDDEN}


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Unless that leaves one system message, at the start, they are all joined into such a one."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        first = {key: value for key, value in messages[0].items() if key != "tools"}
        return [first | {"role": "system"}, *others]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        for content in (message["content"] for message in instructions)
    ]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
