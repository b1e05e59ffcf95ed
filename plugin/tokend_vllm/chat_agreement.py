"""Compares tokend with vLLM's renderer, one setup at a time, and renders the chats on which they agree."""

import copy
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tokend_client.client import Client
from tokend_client.errors import InvalidArgument, TokendError, Unimplemented
from tokend_client.results import Encoding
from tokend_vllm.agreement import Agreement, Mismatch
from tokend_vllm.chats import UNSET_FIELDS, Chat, Json, Setup, write_body
from tokend_vllm.log import log_once, vllm_renders

_MAX_SETUPS = 64


class Stock(Protocol):
    """vLLM, as it is without the plugin."""

    tokenizer: Any

    def stock_template(self, setup: Setup) -> str | None:
        """The Jinja source, or None for a model that vLLM renders with its own code."""

    def stock_prompt(self, setup: Setup, messages: list[Json], tools: list[Json] | None) -> Json:
        """`prompt_token_ids`, and `prompt` if vLLM keeps the text. Raises for a chat that it refuses."""


class _Verdict(NamedTuple):
    agrees: bool
    # Without a text, vLLM adds no special tokens either.
    has_text: bool = False


class ChatAgreement:
    """For one fingerprint. Any number of threads may call it."""

    def __init__(self, stock: Stock, texts: Agreement, attributes: Mapping[str, Any]) -> None:
        self._stock, self._texts, self._attributes = stock, texts, attributes
        self._lock = threading.Lock()
        # The least recently used comes first.
        self._verdicts: dict[Setup, _Verdict] = {}
        self._is_probing = False

    def render(self, client: Client, chat: Chat, max_ids: int | None, timeout: float) -> Json | None:
        """vLLM's prompt for the chat, or None. A new setup is probed in the background meanwhile."""
        with self._lock:
            if verdict := self._verdicts.pop(chat.setup, None):
                self._verdicts[chat.setup] = verdict
            elif not self._is_probing:
                self._is_probing = True
                threading.Thread(target=self._judge, args=(client, chat.setup), daemon=True).start()
        if not verdict or not verdict.agrees:
            return None
        encoding = _render(client, chat, verdict.has_text, timeout)
        if encoding is None or not encoding.text:
            vllm_renders("that tokend refuses")
            return None
        # vLLM refuses some of these tokens even in a message that the template leaves out.
        has_local_token = any(token.encode() in chat.body for token in self._texts.local_tokens)
        if has_local_token or not self._texts.covers(encoding.text):
            vllm_renders("with a token that only vLLM adds, or a recent Unicode character")
            return None
        if max_ids is not None and len(encoding) > max_ids:  # vLLM words its refusal by its own count.
            return None
        return {"prompt_token_ids": encoding.ids} | ({"prompt": encoding.text} if verdict.has_text else {})

    def _judge(self, client: Client, setup: Setup) -> None:
        verdict: _Verdict | None = _Verdict(agrees=False)
        try:
            verdict = self._compare(client, setup)
            log_once(f"Whole chats {'with' if setup.has_tools else 'without'} tools go to tokend")
        except Mismatch as difference:
            vllm_renders(f"where {difference}")
        except TokendError:  # That decides nothing, and a later chat starts the probes again.
            verdict = None
        finally:
            with self._lock:
                if verdict:
                    if len(self._verdicts) == _MAX_SETUPS:
                        del self._verdicts[next(iter(self._verdicts))]
                    self._verdicts[setup] = verdict
                self._is_probing = False

    def _compare(self, client: Client, setup: Setup) -> _Verdict:
        if "template_args" not in self._attributes:
            raise Mismatch("tokend is older than the plugin; upgrade it")
        template = self._stock.stock_template(setup)
        if template is not None and template not in self._attributes["chat_templates"].values():
            raise Mismatch("tokend has another template; give both the same --chat-template")
        if "strftime_now" in (template or ""):
            raise Mismatch("the template reads the clock, which need not be the same in tokend")
        if self._attributes["template_args"].keys() - setup.template_arguments().keys():
            raise Mismatch("only tokend has a default; give both the same --default-chat-template-kwargs")
        probes = [(name, messages, _TOOLS if setup.has_tools else None) for name, messages in _probes()]
        if setup.has_tools:  # A template may refuse these, so they have a probe of their own.
            probes.append(("sparse tools", [_message("user")], _SPARSE_TOOLS))
        prompts = [self._stock_prompt(setup, messages, tools) for _, messages, tools in probes]
        has_text, answered = any("prompt" in prompt for prompt in prompts), False
        for (name, messages, tools), prompt in zip(probes, prompts, strict=True):
            ours = _render(client, Chat(setup, write_body(setup, messages, tools)), has_text)
            if ours is None:
                continue
            if ours.ids != prompt.get("prompt_token_ids") or (has_text and ours.text != prompt["prompt"]):
                raise Mismatch(f"tokend differs on a probe ({name}); give both the same chat flags")
            answered = True
        if not answered:
            raise Mismatch("tokend refuses every probe")
        return _Verdict(True, has_text)

    def _stock_prompt(self, setup: Setup, messages: list[Json], tools: list[Json] | None) -> Json:
        try:
            return self._stock.stock_prompt(setup, *copy.deepcopy((messages, tools)))
        except Exception:  # Each renderer refuses in its own way.
            return {}


def _render(client: Client, chat: Chat, has_text: bool, timeout: float | None = None) -> Encoding | None:
    special = has_text and chat.setup.add_special_tokens
    try:
        return client.render(
            chat.body, timeout=timeout, add_special_tokens=special, escape_content=False, return_text=True
        )
    except (InvalidArgument, Unimplemented):
        return None


_VALUES = {"z": 'é "q" <&>\n', "n": -7, "x": 1.0, "e": 1e-07, "ok": True, "no": None, "list": [1, {"a": []}]}
_SCHEMA = {
    "type": "object",
    "properties": {
        "z": {"type": "string", "description": 'A "café" <&>.', "enum": ["b", "a"]},
        "x": {"type": "number", "description": "How far.", "default": 1.0, "minimum": 1e-07},
        "list": {"type": "array", "description": "The rest.", "items": {"type": "integer"}},
    },
    "required": ["z"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _SCHEMA} | more}
    for more in ({}, {"name": "check", "strict": True})
]
_SPARSE_TOOLS = [{"type": "function", "function": {"name": "wait", "description": None, "parameters": None}}]


def _message(role: str, **fields: Any) -> Json:
    return {"role": role, "content": f" The {role}'s <b>café</b>,\n\nin 東京. ", **fields}


def _calls(*arguments: str, **fields: Any) -> list[Json]:
    """An assistant's calls, and their results in the opposite order."""
    calls = [
        {"id": f"call0000{number}", "function": {"arguments": each, "name": "find"}, "type": "function"}
        for number, each in enumerate(arguments)
    ]
    results = [_message("tool", tool_call_id=call["id"], content=f"For {call['id']}.") for call in calls]
    return [_message("assistant", tool_calls=calls, **fields), *reversed(results)]


def _probes() -> Iterator[tuple[str, list[Json]]]:
    """Every form that chats.py lets through. Each has its own chat, so that a refusal hides no other."""
    system, user, assistant = map(_message, ("system", "user", "assistant"))
    values, thought = json.dumps(_VALUES), {"reasoning": "Let me think."}
    turns, loop = [system, user, assistant, user], [system, user, *_calls(values)]
    parts = [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}]
    yield "one message", [user]
    yield "turns", turns
    yield "a final answer", turns[:3]
    yield "a repeated role", [user, user, assistant, assistant, user]
    yield "a late system message", [user, assistant, system, user]
    yield "a billing header", [_message("system", content="x-anthropic-billing-header: a\nBe brief."), user]
    yield "reasoning", [user, assistant | thought, user, *_calls(values, **thought)]
    yield "thinking in content", [user, _message("assistant", content="<think>\nHm.\n</think>\n\nSo."), user]
    yield "unset fields", [user, assistant | UNSET_FIELDS, user]
    yield "null fields", [user, assistant | dict.fromkeys([*UNSET_FIELDS, "content"]), user]
    yield "no calls", [user, assistant | {"tool_calls": []}, user]
    yield "null calls", [user, assistant | {"tool_calls": None, "reasoning": None}, user]
    yield "a tool loop", [*loop, *_calls("{}"), assistant, user]
    yield "parallel calls", [user, *_calls(values, "{}")]
    yield "a call with null content", [user, *_calls(values, content=None)]
    yield (
        "a call without content",
        [user, {"role": "assistant", "tool_calls": loop[2]["tool_calls"]}, loop[3]],
    )
    yield "a result without an id", [*loop[:3], _message("tool")]
    yield "malformed arguments", [user, *_calls(""), *_calls("{"), *_calls("[1]")]
    for chat, index in [(turns, 0), (turns, 1), (turns, 2), (loop, 3), ([_message("developer"), user], 0)]:
        changes: list[Json] = [{"content": ""}, {"name": "find"}]
        changes += [] if chat[index] is assistant else [{"content": parts[:1]}, {"content": parts}]
        for change in changes:
            name = f"the {chat[index]['role']}'s {next(iter(change))}"
            yield name, [*chat[:index], chat[index] | change, *chat[index + 1 :]]
