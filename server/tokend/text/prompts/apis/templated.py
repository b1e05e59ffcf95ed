"""Renders a conversation with the model's chat template, after the changes that vLLM makes to it."""

from functools import cached_property

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokend.errors import BadField, InvalidInput, checked
from tokend.text.model import Model
from tokend.text.prompts.apis.content import content_of
from tokend.text.prompts.apis.conversation import Conversation, Function, Message, Tool
from tokend.text.prompts.json_input import ArgumentsParser, JsonLimits
from tokend.text.prompts.renderers.template import ChatEncoder
from tokend.text.prompts.renderers.template.messages import with_parsed_arguments
from tokend.text.spec import Json
from tokend.text.tasks import Chat, Encoded, EncodeOptions

# Template arguments with these names have no effect: the request's own fields, or the server, decide.
_OVERRIDDEN = ("add_generation_prompt", "continue_final_message", "chat_template")
# vLLM passes these to `transformers` itself.
_SERVER_ARGUMENTS = frozenset(
    {"tokenize", "padding", "max_length", "tokenizer_kwargs", "return_dict", "return_tensors"}
)
_NO_PARAMETERS = {"type": "object", "properties": {}}


class TemplateRenderer:
    def __init__(self, model: Model, chats: ChatEncoder, json_limits: JsonLimits) -> None:
        self._model, self._chats, self._json_limits = model, chats, json_limits

    def encode(self, chat: Chat, options: EncodeOptions, threads: int) -> Encoded:
        return checked(self._chats.encode([chat], options, threads)[0])

    def chat_of(self, conversation: Conversation) -> Chat:
        arguments = self._arguments(conversation)
        tools = arguments.pop("tools", None)
        if tools is None and conversation.tools is not None:
            tools = list(map(_tool, conversation.tools))
        source = self._chats.template(has_tools=tools is not None).source
        as_parts, parser = self._takes_parts(tools is not None), ArgumentsParser(self._json_limits)
        images = self._chats.new_images(conversation.mm_processor_kwargs, conversation.media_io_kwargs)
        messages = [
            _message(message, content_of(message, as_parts, images, index), parser)
            for index, message in enumerate(conversation.messages)
        ]
        if any(message.role == "developer" for message in conversation.messages) and not (
            '"developer"' in source or "'developer'" in source
        ):
            messages = _developer_as_system(messages)
        return Chat(
            messages,
            tools,
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            arguments,
            is_prepared=True,
            images=images,
        )

    def prints_references(self) -> bool:
        return "tool_reference" in self._chats.template(has_tools=True).source and self._takes_parts(True)

    def uses_tools(self) -> bool:
        return self._sample(tools=[Tool(Function("f", "Does it.", _NO_PARAMETERS))]) not in (
            None,
            self._sample(),
        )

    @cached_property
    def lowest_effort(self) -> str:
        """For a request that turns thinking off: "none", if the template tells that from every other."""
        others = [self._sample(effort) for effort in ("low", "medium", "high", "xhigh", "max")]
        return "low" if self._sample("none") in (None, *others) else "none"

    @cached_property
    def needs_system_first(self) -> bool:
        sources = [self._model.chat_templates.get("default"), self._model.chat_templates.get("tool_use")]
        return not sources[0] or not all(map(_takes_late_system, filter(None, sources)))

    def _sample(self, effort: str | None = None, tools: list[Tool] | None = None) -> str | None:
        conversation = Conversation([Message("user", "Hi")], tools, reasoning_effort=effort)
        try:
            return self._chats.render(self.chat_of(conversation))
        except InvalidInput:
            return None

    def _takes_parts(self, has_tools: bool) -> bool:
        forced = self._model.render_settings.content_format
        return self._chats.template(has_tools).loops_over_parts if forced == "auto" else forced == "openai"

    def _arguments(self, conversation: Conversation) -> Json:
        given = dict(conversation.template_args)
        if given.get("chat_template") is not None:
            raise BadField(
                "chat_template_kwargs", "cannot hold a chat_template; use the server's --chat-template"
            )
        if reserved := _SERVER_ARGUMENTS.intersection(given):
            raise BadField("chat_template_kwargs", f"cannot hold {min(reserved)}, which vLLM sets; remove it")
        if given.get("sanitize_control_tokens"):
            raise BadField(
                "chat_template_kwargs", "cannot turn sanitize_control_tokens on; use escape_content"
            )
        if conversation.documents is not None:
            given["documents"] = conversation.documents
        if (effort := conversation.reasoning_effort) is not None:
            given["reasoning_effort"] = effort
            given.setdefault("enable_thinking", effort != "none")
        defaults = self._model.render_settings.template_args
        if defaults or not conversation.keeps_unset_args:
            given = {name: value for name, value in given.items() if value not in (None, "auto")}
        return {name: value for name, value in (defaults | given).items() if name not in _OVERRIDDEN}


def _message(given: Message, content: str | list[Json], parser: ArgumentsParser) -> Json:
    """Some templates print a whole message, so even the order of its keys is vLLM's."""
    role = given.role
    message: Json = {"role": role, "content": content}
    if role == "assistant":
        if given.tool_calls:
            message["tool_calls"] = with_parsed_arguments(given.tool_calls, parser)
        if (text := given.reasoning) is not None:
            message = {"thinking": text, **message, "reasoning": text, "reasoning_content": text}
    elif role == "tool" and given.tool_call_id is not None:
        message["tool_call_id"] = given.tool_call_id
    if isinstance(given.name, str):
        message["name"] = given.name
    if isinstance(given.task, str):
        message["task"] = given.task
    if role == "developer" and given.tools is not None:
        message["tools"] = given.tools
    return message


def _tool(tool: Tool) -> Json:
    given = tool.function
    function: Json = {"name": given.name, "description": given.description, "parameters": given.parameters}
    if given.strict is not None:
        function["strict"] = given.strict
    if given.defer_loading is not None:
        function["defer_loading"] = given.defer_loading
    if tool.defer_loading is None:
        return {"type": "function", "function": function}
    function.setdefault("defer_loading", tool.defer_loading)
    return {"type": "function", "function": function, "defer_loading": tool.defer_loading}


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Unless that leaves one system message, at the start, they are all joined into such a one."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        messages[0].pop("tools", None)
        return [messages[0] | {"role": "system"}, *others]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        for content in (message["content"] for message in instructions)
    ]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _takes_late_system(source: str) -> bool:
    """vLLM asks plain Jinja, where a template also fails if it needs a special token or `strftime_now`."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    messages = [{"role": role, "content": "t"} for role in ("system", "user", "system", "user")]
    try:
        jinja.from_string(source).render(messages=messages, add_generation_prompt=False)
    except Exception:  # A template can raise anything.
        return False
    return True
