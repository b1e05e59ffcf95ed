"""One chat template: a conversation in, the prompt out, as `transformers` renders it."""

from collections.abc import Container, Iterator, Mapping
from datetime import datetime
from typing import Any

from jinja2 import Template, nodes

from tokend.errors import InvalidInput
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.json_input import JsonLimits
from tokend.text.prompts.renderers.template.content_format import detect_formats, loops_over_parts
from tokend.text.prompts.renderers.template.jinja.limits import RenderLimits, current_limits
from tokend.text.prompts.renderers.template.jinja.sandbox import (
    SANDBOX,
    TemplateRefusal,
    compile_template,
    parse_template,
)
from tokend.text.prompts.renderers.template.messages import check_tools, prepare_messages
from tokend.text.prompts.renderers.template.samples import QUESTION, questions
from tokend.text.spec import Json
from tokend.text.tasks import Chat

_RESERVED = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "strftime_now"}
).union(SANDBOX.globals)
# Put after the final message to find its end in the output. Its space shows whether the template trims.
_END_SENTINEL = "TOKEND_END_OF_FINAL_MESSAGE "
_LONGEST_REASON = 1000
_SAMPLE_BYTES = 1 << 20


def choose_template(names: Container[str], has_tools: bool) -> str:
    """The name of the template that a chat gets, as in `transformers`. It may not be among `names`."""
    return "tool_use" if has_tools and "tool_use" in names else "default"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], json_limits: JsonLimits) -> None:
        self.source = source
        self._json_limits = json_limits
        self.special_tokens = special_tokens
        tree = parse_template(source)
        # What the template itself can write.
        self.own_text = "\0".join([*_literals(tree), *self._special_tokens_named(tree)])
        self._compiled = compile_template(parse_template(source))
        self.loops_over_parts = loops_over_parts(tree)
        self._formats = detect_formats(tree, lambda messages: self._try(Chat(messages), messages))

    def variables(self, chat: Chat, images: ChatImages | None = None) -> Json:
        """Checks `chat`. Any number of renders from the result see the same values, the time included."""
        check_tools(chat.tools)
        if chat.is_prepared:
            messages = list(chat.messages)
        else:
            messages = prepare_messages(chat.messages, self._formats, self._json_limits, images)
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise InvalidInput(
                    "continue_final_message and add_generation_prompt cannot both be on; "
                    "turn add_generation_prompt off to continue the final message"
                )
            messages[-1] = _with_end_sentinel(messages[-1])
        return _variables(chat, messages)

    def render(self, chat: Chat, variables: Json, max_bytes: int) -> bytes:
        return render(self._compiled, chat, {**self.special_tokens, **variables}, max_bytes)

    def sample(self, chat: Chat) -> str:
        """The prompt for a chat of tokend's own, or nothing if the template refuses it."""
        return self._try(chat, prepare_messages(chat.messages, self._formats, self._json_limits))

    def drops_user_text(self, has_tools: bool) -> bool:
        """As an empty or cut-off file does. A template that refuses every sample at least says so."""
        for chats in ([] if has_tools else questions(with_tools=False), questions(with_tools=True)):
            prompts = [
                prompt for chat in chats if (prompt := self._render_sample(chat, chat.messages)) is not None
            ]
            if prompts:
                return not any(QUESTION in prompt.lower() for prompt in prompts)
        return False

    def _try(self, chat: Chat, messages: list[Json]) -> str:
        return self._render_sample(chat, messages) or ""

    def _render_sample(self, chat: Chat, messages: list[Json]) -> str | None:
        try:
            return self.render(chat, _variables(chat, messages), _SAMPLE_BYTES).decode()
        except InvalidInput:
            return None

    def _special_tokens_named(self, tree: nodes.Template) -> list[str]:
        names = {node.name for node in tree.find_all(nodes.Name)}
        return [token for role, token in self.special_tokens.items() if role in names]


def render(template: Template, chat: Chat, variables: Json, max_bytes: int) -> bytes:
    limits = RenderLimits(max_bytes)
    restore = current_limits.set(limits)
    try:
        context = template.new_context({**SANDBOX.globals, **variables}, shared=True)
        text = limits.collect(template.root_render_func(context))
    except InvalidInput:
        raise
    except TemplateRefusal as refusal:
        raise InvalidInput(f"the chat template refused this chat: {_quote(refusal)}") from None
    except UnicodeEncodeError:
        raise InvalidInput("the chat has a lone surrogate; send whole characters") from None
    except Exception as error:  # A template can raise anything, given values that it did not expect.
        raise InvalidInput(
            f"the chat template failed on this chat ({type(error).__name__}: {_quote(error)}); "
            "check that the messages, tools and template arguments have the shape that it expects"
        ) from None
    finally:
        current_limits.reset(restore)
    return _cut_at_end_sentinel(text) if chat.continue_final_message else text


def _variables(chat: Chat, messages: list[Json]) -> Json:
    return {
        "documents": None,
        **_checked_arguments(chat.template_args),
        "messages": messages,
        "tools": chat.tools,
        "add_generation_prompt": chat.add_generation_prompt,
        "strftime_now": datetime.now().strftime,
    }


def _quote(error: Exception) -> str:
    return str(error)[:_LONGEST_REASON].encode(errors="replace").decode()


def _checked_arguments(arguments: Any) -> Json:
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise InvalidInput("the template arguments must be an object")
    if not _RESERVED.isdisjoint(arguments):
        name = min(_RESERVED.intersection(arguments))
        raise InvalidInput(f"a template argument cannot replace '{name}'; remove it from the arguments")
    return arguments


def _with_end_sentinel(message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": content + _END_SENTINEL}
    parts = list(content or ())
    for index in reversed(range(len(parts))):
        if "text" in parts[index]:
            parts[index] = parts[index] | {"text": f"{parts[index]['text']}{_END_SENTINEL}"}
            return message | {"content": parts}
    raise InvalidInput("continue_final_message is on, but the final message has no text to continue")


def _cut_at_end_sentinel(text: bytes) -> bytes:
    before, mark, after = text.rpartition(_END_SENTINEL.rstrip().encode())
    if not mark:
        raise InvalidInput(
            "continue_final_message is on, but the chat template leaves out the end of the final message"
        )
    return before if after.startswith(b" ") else before.decode().rstrip().encode()


def _literals(tree: nodes.Template) -> Iterator[str]:
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
