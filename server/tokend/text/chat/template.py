"""One chat template: a conversation in, the prompt out, as `transformers` renders it."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from jinja2 import Template, nodes

from tokend.errors import InvalidInput
from tokend.text.chat.budget import Budget, current_budget
from tokend.text.chat.messages import ContentFormat, check_tools, prepare_messages
from tokend.text.chat.sandbox import SANDBOX, TemplateRefusal, compile_template, parse_template
from tokend.text.spec import Json
from tokend.text.tasks import Chat

_RESERVED = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "strftime_now"}
).union(SANDBOX.globals)
# Put after the final message to find its end in the output. Its space shows whether the template trims.
_END_MARK = "TOKEND_END_OF_FINAL_MESSAGE "
_LONGEST_REASON = 1000
_PROBE_TEXT = "a probe of the template"
_PROBE_BYTES = 1 << 20


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.special_tokens = special_tokens
        tree = parse_template(source)
        self._format = ContentFormat.EITHER if _loops_over_content(tree) else ContentFormat.STRING
        # What the template itself can write.
        self.own_text = "\0".join([*_literals(tree), *self._special_tokens_named(tree)])
        self._compiled = compile_template(tree)
        if self._format is ContentFormat.EITHER and _PROBE_TEXT not in self.sample():
            self._format = ContentFormat.PARTS
            if _PROBE_TEXT not in self.sample():
                self._format = ContentFormat.EITHER

    def variables(self, chat: Chat) -> Json:
        """Checks `chat`. Any number of renders from the result see the same values, the time included."""
        check_tools(chat.tools)
        messages = prepare_messages(chat.messages, self._format)
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise InvalidInput(
                    "continue_final_message and add_generation_prompt cannot both be on; "
                    "turn add_generation_prompt off to continue the final message"
                )
            messages[-1] = _with_end_mark(messages[-1])
        return {
            "documents": None,
            **_checked_arguments(chat.template_args),
            "messages": messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
            "strftime_now": datetime.now().strftime,
        }

    def render(self, chat: Chat, variables: Json, max_bytes: int) -> bytes:
        return render(self._compiled, chat, {**self.special_tokens, **variables}, max_bytes)

    @staticmethod
    def sample_chat() -> Chat:
        roles = ("user", "assistant", "user", "assistant", "user")
        return Chat([{"role": role, "content": _PROBE_TEXT} for role in roles])

    def sample(self) -> str:
        """The prompt for `sample_chat`, or nothing if the template refuses it."""
        chat = self.sample_chat()
        try:
            return self.render(chat, self.variables(chat), _PROBE_BYTES).decode()
        except InvalidInput:
            return ""

    def _special_tokens_named(self, tree: nodes.Template) -> list[str]:
        names = {node.name for node in tree.find_all(nodes.Name)}
        return [token for role, token in self.special_tokens.items() if role in names]


def render(template: Template, chat: Chat, variables: Json, max_bytes: int) -> bytes:
    budget = Budget(max_bytes)
    restore = current_budget.set(budget)
    try:
        context = template.new_context({**SANDBOX.globals, **variables}, shared=True)
        text = budget.collect(template.root_render_func(context))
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
        current_budget.reset(restore)
    return _cut_at_end_mark(text) if chat.continue_final_message else text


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


def _with_end_mark(message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": content + _END_MARK}
    parts = list(content or ())
    for index in reversed(range(len(parts))):
        if "text" in parts[index]:
            parts[index] = parts[index] | {"text": f"{parts[index]['text']}{_END_MARK}"}
            return message | {"content": parts}
    raise InvalidInput("continue_final_message is on, but the final message has no text to continue")


def _cut_at_end_mark(text: bytes) -> bytes:
    before, mark, after = text.rpartition(_END_MARK.rstrip().encode())
    if not mark:
        raise InvalidInput(
            "continue_final_message is on, but the chat template leaves out the end of the final message"
        )
    return before if after.startswith(b" ") else before.decode().rstrip().encode()


def _literals(tree: nodes.Template) -> Iterator[str]:
    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's sign that a template takes parts: a loop over content, directly or in a macro given it."""
    if any(_is_content(loop.iter) for loop in tree.find_all(nodes.For)):
        return True
    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        given_content = set(_parameters_given_content(macro, tree))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in given_content:
                return True
    return any(
        id(loop) not in in_macros and isinstance(loop.iter, nodes.Name) and loop.iter.name == "content"
        for loop in tree.find_all(nodes.For)
    )


def _parameters_given_content(macro: nodes.Macro, tree: nodes.Template) -> Iterator[str]:
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            yield from (
                name.name for name, value in zip(macro.args, call.args, strict=False) if _is_content(value)
            )
            yield from (keyword.key for keyword in call.kwargs if _is_content(keyword.value))


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return isinstance(node.node, nodes.Name)
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
    return False
