"""Finds the control tokens in a prompt that the template itself wrote.

Hunting for markers in the request would miss those that a template assembles from several values. So
the template is marked instead: a copy of it wraps each control token of its own in a random tag. The
copy's output, less the tags, must equal the prompt, and whatever has no tag is the caller's text.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

from jinja2 import nodes

from tokend.errors import InvalidInput
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.escaping.controls import longest_of
from tokend.text.prompts.escaping.escaper import Escaper, Spans
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderers.template.jinja.sandbox import SANDBOX, compile_template, parse_template
from tokend.text.prompts.renderers.template.samples import SAMPLE_CHATS
from tokend.text.prompts.renderers.template.template import ChatTemplate, render
from tokend.text.spec import Json

# Digits come through changes of case and `tojson` unharmed. The only 0 is first, so tags cannot overlap.
_TAG = "0" + "".join(secrets.choice("123456789") for _ in range(23))
_OPEN_LITERAL, _OPEN_ROLE, _CLOSE = (_TAG + digit for digit in "123")
_ANY_TAG = re.compile(_TAG + ".")
_TAGGED_BYTES_PER_BYTE = 16

# Some templates spell a token as '<|' + role + '|>'. Any other role would let a caller pick the token.
_ROLE_TOKEN = re.compile(
    r"(\W+)(?:system|developer|user|assistant|model|tool|function|ipython|observation|environment)(\W+)",
    re.IGNORECASE,
)
# Methods and filters whose first argument is something to search for, and so never reaches the output.
_SEARCHES = {"count", "find", "index", "replace", "rfind", "rindex", "rsplit", "split", "trim"}
_SEARCHES |= {"lstrip", "removeprefix", "removesuffix", "rstrip", "strip", "startswith", "endswith"}


def _untagged(value: Any) -> Any:
    if isinstance(value, str):
        return _ANY_TAG.sub("", value) if _TAG in value else value
    if type(value) in (list, tuple) and value and isinstance(value[0], str):
        return type(value)(map(_untagged, value))
    return value


SANDBOX.filters["_untagged"] = _untagged


class TaggedTemplate:
    def __init__(self, template: ChatTemplate, escaper: Escaper, no_images: ChatImages) -> None:
        self._controls = controls = escaper.controls
        self._role_tokens = {
            token: (match[1], match[2]) for token in controls if (match := _ROLE_TOKEN.fullmatch(token))
        }
        self._written = re.compile(longest_of(token for token in controls if token in template.own_text))
        self._special_tokens = {role: self._tag(token) for role, token in template.special_tokens.items()}
        tree = parse_template(template.source)
        for node in tree.find_all((nodes.Const, nodes.TemplateData)):
            if text := _literal(node):
                _set_literal(node, self._tag(text))
        for joined in tree.find_all((nodes.Output, nodes.Concat, nodes.Add)):
            self._tag_role_tokens(list(_concatenated(joined)))
        _hide_tags_from_tests(tree)
        self._compiled = compile_template(tree)
        self._is_traceable = all(
            self._leaves_whole(template, escaper, chat, no_images) for chat in SAMPLE_CHATS
        )

    def own_tokens(self, chat: Chat, variables: Json, prompt: bytes) -> Spans:
        if not self._is_traceable:
            raise InvalidInput(
                "content cannot be escaped, because the chat template assembles control tokens from parts "
                "or takes them apart; turn content escaping off, or serve a template that writes them whole"
            )
        return self._trace(chat, variables, prompt)

    def _leaves_whole(
        self, template: ChatTemplate, escaper: Escaper, harmless: Chat, images: ChatImages
    ) -> bool:
        variables = template.variables(harmless, template.prepared(harmless, images))
        prompt = template.try_render(harmless, variables)
        try:
            return not prompt or not escaper.cuts(prompt, self._trace(harmless, variables, prompt))
        except InvalidInput:
            return False

    def _trace(self, chat: Chat, variables: Json, prompt: bytes) -> Spans:
        try:
            limit = (len(prompt) + 4096) * _TAGGED_BYTES_PER_BYTE
            tagged = render(self._compiled, chat, self._special_tokens | variables, Budget(limit))
        except InvalidInput:
            raise _untraceable() from None
        first, *rest = tagged.split(_TAG.encode())
        texts = [first, *(piece[1:] for piece in rest)]
        if b"".join(texts) != prompt:
            raise _untraceable()
        spans, start = [], len(first)
        for piece in rest:
            end = start + len(piece) - 1
            known = self._controls if piece[:1] == b"1" else self._role_tokens if piece[:1] == b"2" else ()
            if known and piece[1:].decode() in known:
                spans.append((start, end))
            start = end
        return spans

    def _tag(self, text: str) -> str:
        return self._written.sub(lambda token: _OPEN_LITERAL + token[0] + _CLOSE, text)

    def _tag_role_tokens(self, pieces: list[nodes.Node]) -> None:
        brackets = sorted(set(self._role_tokens.values()), key=lambda pair: -len(pair[0] + pair[1]))
        for before, middle, after in zip(pieces, pieces[1:], pieces[2:], strict=False):
            head, tail = _literal(before), _literal(after)
            for left, right in brackets if _names_role(middle) else ():
                if head.endswith(left) and tail.startswith(right) and not head.endswith(_OPEN_ROLE + left):
                    _set_literal(before, head.removesuffix(left) + _OPEN_ROLE + left)
                    _set_literal(after, right + _CLOSE + tail.removeprefix(right))
                    break


def _literal(node: nodes.Node) -> str:
    value = node.data if isinstance(node, nodes.TemplateData) else getattr(node, "value", None)
    return value if isinstance(value, str) else ""


def _set_literal(node: nodes.Node, text: str) -> None:
    setattr(node, "data" if isinstance(node, nodes.TemplateData) else "value", text)


def _concatenated(node: nodes.Node) -> Iterator[nodes.Node]:
    if isinstance(node, nodes.Output | nodes.Concat | nodes.Add):
        for child in node.iter_child_nodes():
            yield from _concatenated(child)
    else:
        yield node


def _names_role(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Name(name=name) | nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=name)):
            return "role" in str(name)
        case nodes.Filter() | nodes.Getitem():
            return _names_role(node.node if isinstance(node, nodes.Filter) else node.arg)
    return False


def _hide_tags_from_tests(tree: nodes.Template) -> None:
    """So that `'</think>' in content` and the like take the same branch in the copy."""

    def untagged(node: nodes.Expr) -> nodes.Expr:
        return nodes.Filter(node, "_untagged", [], [], None, None, lineno=node.lineno)

    for node in list(tree.find_all(nodes.Expr)):
        match node:
            case nodes.Compare():
                node.expr = untagged(node.expr)
                for operand in node.ops:
                    operand.expr = untagged(operand.expr)
            case nodes.Call(node=nodes.Getattr(attr=name) as method) if name in _SEARCHES and node.args:
                node.args[0] = untagged(node.args[0])
                if name in ("startswith", "endswith"):
                    method.node = untagged(method.node)
            case nodes.Filter(name=name) if name in _SEARCHES and node.args:
                node.args[0] = untagged(node.args[0])


def _untraceable() -> InvalidInput:
    return InvalidInput(
        "content cannot be escaped, because the chat template takes its own control tokens apart; "
        "turn content escaping off, or serve another template"
    )
