"""One chat template: a conversation in, the prompt out, as `transformers` renders it."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from jinja2 import Template, nodes

from tokend.errors import InvalidInput
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderers.template.content_format import detect_formats, loops_over_parts
from tokend.text.prompts.renderers.template.jinja.growth import current_budget
from tokend.text.prompts.renderers.template.jinja.resuming import RenderContext
from tokend.text.prompts.renderers.template.jinja.sandbox import (
    SANDBOX,
    TemplateRefusal,
    compile_template,
    parse_template,
)
from tokend.text.prompts.renderers.template.samples import QUESTION, questions
from tokend.text.prompts.renderers.template.template_messages import prepare_messages
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.spec import Json

_RESERVED = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "strftime_now"}
).union(SANDBOX.globals)
# Put after the final message to find its end in the output. Its space shows whether the template trims.
_END_SENTINEL = "TOKEND_END_OF_FINAL_MESSAGE "
_LONGEST_REASON = 1000
_SAMPLE_BYTES = 1 << 20


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], limits: RequestLimits) -> None:
        self.source = source
        self._limits = limits
        self.special_tokens = special_tokens
        tree = parse_template(source)
        # What the template itself can write.
        self.own_text = "\0".join([*_literals(tree), *self._special_tokens_named(tree)])
        self._compiled = compile_template(parse_template(source))
        self.knows_developer = '"developer"' in source or "'developer'" in source
        self.loops_over_parts = loops_over_parts(tree)
        self._formats = detect_formats(tree, lambda messages: self._sample(Chat(messages)) or "")

    def prepared(self, chat: Chat, images: ChatImages) -> list[Json]:
        return prepare_messages(chat.messages, self._formats, self._limits, images, chat.memo)

    def variables(self, chat: Chat, messages: list[Json]) -> Json:
        """Any number of renders from the result see the same values, the time included."""
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise InvalidInput(
                    "continue_final_message and add_generation_prompt cannot both be on; "
                    "turn add_generation_prompt off to continue the final message"
                )
            messages = [*messages[:-1], _with_end_sentinel(messages[-1])]
        if not _RESERVED.isdisjoint(chat.template_args):
            name = min(_RESERVED.intersection(chat.template_args))
            raise InvalidInput(f"a template argument cannot replace '{name}'; remove it from the arguments")
        return {
            "documents": None,
            **chat.template_args,
            "messages": messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
            "strftime_now": datetime.now().strftime,
        }

    def render(self, chat: Chat, variables: Json, budget: Budget) -> bytes:
        return render(self._compiled, chat, {**self.special_tokens, **variables}, budget)

    def try_render(self, chat: Chat, variables: Json) -> bytes | None:
        """For a chat of tokend's own. None if the template refuses it."""
        try:
            return self.render(chat, variables, Budget(_SAMPLE_BYTES))
        except InvalidInput:
            return None

    def drops_user_text(self, has_tools: bool) -> bool:
        """As an empty or cut-off file does. A template that refuses every sample at least says so."""
        for chats in ([] if has_tools else questions(with_tools=False), questions(with_tools=True)):
            prompts = [prompt for chat in chats if (prompt := self._sample(chat)) is not None]
            if prompts:
                return not any(QUESTION in prompt.lower() for prompt in prompts)
        return False

    def _sample(self, chat: Chat) -> str | None:
        prompt = self.try_render(chat, self.variables(chat, chat.messages))
        return None if prompt is None else prompt.decode()

    def _special_tokens_named(self, tree: nodes.Template) -> list[str]:
        names = {node.name for node in tree.find_all(nodes.Name)}
        return [token for role, token in self.special_tokens.items() if role in names]


def render(template: Template, chat: Chat, variables: Json, budget: Budget) -> bytes:
    restore = current_budget.set(budget)
    context = RenderContext(SANDBOX, {**SANDBOX.globals, **variables}, None, template.blocks)
    try:
        text = context.run(template, budget, chat.memo)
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
        context.close()
        current_budget.reset(restore)
    if not chat.continue_final_message:
        return text
    # vLLM refuses a final message that the template has changed. EncodeChat continues what is left of it.
    final = "" if chat.api == "encode_chat" else _final_text(variables["messages"][-1]["content"])
    return _cut_at_end_sentinel(text, final)


def _quote(error: Exception) -> str:
    return str(error)[:_LONGEST_REASON].encode(errors="replace").decode()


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


def _final_text(content: str | list[Json]) -> str:
    text: str = content if isinstance(content, str) else [p["text"] for p in content if "text" in p][-1]
    return text.removesuffix(_END_SENTINEL).strip()


def _cut_at_end_sentinel(text: bytes, final: str) -> bytes:
    before, mark, after = text.rpartition(_END_SENTINEL.rstrip().encode())
    if not mark or final.encode() not in text:
        raise InvalidInput(
            "continue_final_message is on, but the chat template leaves out some of the final message"
        )
    return before if after.startswith(b" ") else before.decode().rstrip().encode()


def _literals(tree: nodes.Template) -> Iterator[str]:
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
