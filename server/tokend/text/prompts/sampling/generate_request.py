"""Writes a render reply: the request that vLLM's /inference/v1/generate takes."""

import re
from codecs import BOM_UTF8
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import astuple, replace

from tokend.errors import BadField, Unimplemented
from tokend.text.model import Model
from tokend.text.prompts.apis.large_fields import ABSENT
from tokend.text.prompts.apis.requests import Body, Responses
from tokend.text.prompts.apis.response_tools import as_functions
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.sampling.generation_fields import (
    APIS,
    ChatGeneration,
    CompletionGeneration,
    GenerationFields,
    OpenAIGeneration,
    StructuredOutputs,
    read_generation,
)
from tokend.text.prompts.sampling.grammars import harmony_format, tool_grammar
from tokend.text.prompts.sampling.reasoning_parsers import REASONING_PARSERS, ReasoningState
from tokend.text.prompts.sampling.reply_settings import ReplySettings, ToolUse
from tokend.text.prompts.sampling.sampling_params import (
    CONSTRAINTS,
    Sampling,
    sampling_of,
    structured_outputs,
)
from tokend.text.spec import Json
from tokend.text.tasks import Encoded

# These are worked through on the event loop. Harmony's grammar has each tool twelve times.
_MOST_FIELD_BYTES, _MOST_GRAMMAR_BYTES, _MOST_GRAMMAR_TOOLS = 256 << 10, 128 << 10, 256
# Callers repeat their settings, so what follows from them is kept: this many, each of up to this size.
_KEPT_PLANS, _KEPT_PLAN_BYTES = 256, 4096
_STRICT = re.compile(rb'"strict"\s*:\s*true')
_HAS_ITEMS = re.compile(rb"\[\s*[^]\s]")
_to_json = msgspec.json.Encoder().encode


class _ParseContext(Struct, gc=False):
    tools: list[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    include_reasoning: bool
    return_tokens_as_token_ids: bool | UnsetType
    chat_template_kwargs: Json
    history_tool_call_cnt: int


class GenerateRequest(Struct, gc=False):
    request_id: str
    token_ids: object
    model: str | None
    stream: bool
    cache_salt: str | None
    priority: int
    return_token_ids: bool | None
    stream_options: Json | None
    kv_transfer_params: Json | None
    ec_transfer_params: Json | None
    token_offsets: object = None
    features: Json | None = None
    content_parts: None = None
    # An engine refuses a request without it.
    sampling_params: Raw | UnsetType = UNSET
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: Json | None = None
    return_prompt_features: bool = False
    output_mode: str = "tokens"
    parse_context: _ParseContext | None = None
    # tokend's own.
    dropped_messages: int | UnsetType = UNSET


class ReplyPlan:
    """What follows from a request's generation fields alone."""

    def __init__(self, given: GenerationFields, sampling: Sampling, size: int = 0) -> None:
        # `size` is that of the fields, as JSON.
        self.given, self.sampling, self.size = given, sampling, size
        # The fields of a GenerateRequest from `stream` on.
        self.repeated: tuple[Any, ...] = (
            bool(given.stream),
            given.cache_salt,
            given.priority if isinstance(given, OpenAIGeneration) else 0,
            given.return_token_ids if isinstance(given, CompletionGeneration) else None,
            sampling.stream_options,
            sampling.kv_transfer_params,
            sampling.ec_transfer_params,
        )
        chat = given if isinstance(given, ChatGeneration) else ChatGeneration()
        self.include_reasoning = chat.include_reasoning
        self.ids_as_tokens = (
            UNSET if chat.return_tokens_as_token_ids is None else chat.return_tokens_as_token_ids
        )
        payload = given.mm_payload or ("none" if given.return_mm_kwargs is False else "tensors")
        self.wants_pixels = payload != "none"
        # By the use of tools: the parameters as JSON, without the closing brace.
        self.written: dict[ToolUse | None, bytes] = {}


class _Transfer(Struct, gc=False):
    kv_transfer_params: Raw


_read_transfer = msgspec.json.Decoder(_Transfer).decode


class ReplyWriter:
    """For one model and one API. Not thread-safe."""

    def __init__(self, api: str, model: Model, settings: ReplySettings, is_harmony: bool) -> None:
        self._kind, self._api, self._model, self._settings = APIS[api].fields, api, model, settings
        self._is_harmony = is_harmony
        own = [name for name in self._kind.__struct_fields__ if name in APIS[api].body.__struct_fields__]
        self._own_fields = attrgetter(*own)
        self._absent = (ABSENT,) * (len(self._kind.__struct_fields__) - len(own))
        # Such a body keeps only the part of that field that bears on the ids.
        self._narrows_transfer = "kv_transfer_params" in own
        self._plans: dict[bytes, ReplyPlan] = {}
        rule = REASONING_PARSERS.get(settings.reasoning_parser or "")
        self._reasoning = ReasoningState(rule, model) if rule else None

    def plan(self, body: Body, data: bytes) -> ReplyPlan:
        """`body` was parsed from `data` by this API's parser in APIS. Raises BadField."""
        # A slice is quicker than a look-up for each of some forty fields, which are often all absent.
        added = astuple(body)[-len(self._absent) :]
        values = self._own_fields(body), None if added == self._absent else added
        has_transfer = self._narrows_transfer and body.kv_transfer_params is not None  # type: ignore[attr-defined]
        if not has_transfer and (plan := self._plans.get(key := _to_json(values))):
            return plan
        named = {name: getattr(body, name) for name in self._kind.__struct_fields__}
        if has_transfer:
            named["kv_transfer_params"] = _read_transfer(data.removeprefix(BOM_UTF8)).kv_transfer_params
            key = _to_json(list(named.values()))
        if len(key) > _MOST_FIELD_BYTES:
            return ReplyPlan(
                self._kind(), Sampling({}, gap=f"its parameters are over {_MOST_FIELD_BYTES} bytes")
            )
        given = read_generation(self._kind, named)
        plan = ReplyPlan(given, sampling_of(given, self._settings.defaults or {}), len(key))
        if self._settings.defaults is None:
            plan.sampling.gap = "the model's generation_config.json is not at hand"
        if len(key) <= _KEPT_PLAN_BYTES and not has_transfer:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def complete(
        self, reply: GenerateRequest, plan: ReplyPlan, body: Body, data: bytes, prompt: Encoded
    ) -> None:
        """Raises BadField, or Unimplemented and then leaves `sampling_params` out."""
        sampling, chat = plan.sampling, prompt.chat
        use = tools = grammar = None
        if sampling.gap:
            raise _gap(sampling.gap)
        if isinstance(body, Responses):
            assert chat is not None
            use, tools = _use_in_response(sampling, body, data, chat)
            self._add_reasoning(reply, self._template_args(_with_ending(chat)), None)
        elif chat is not None:
            use, context = self._read_chat(plan, chat)
            reply.parse_context, arguments, tools = context, context.chat_template_kwargs, chat.tools
            if self._is_harmony:
                context.chat_template_kwargs = {}
            if self._settings.reasoning_parser:
                self._add_reasoning(reply, arguments, prompt.ids)
        if tools and use == "constrained" and (name := self._settings.effects.grammar):
            if len(tools) > _MOST_GRAMMAR_TOOLS or len(_to_json(tools)) > _MOST_GRAMMAR_BYTES:
                raise _gap(f"its tools are over {_MOST_GRAMMAR_TOOLS}, or over {_MOST_GRAMMAR_BYTES} bytes")
            is_single = sampling.parallel_tool_calls is False
            grammar = tool_grammar(name, tools, sampling.tool_choice or "auto", is_single)
        if prompt.offsets and (self._model.tokenizer_mode or (chat is not None and self._is_harmony)):
            raise _gap("vLLM gives no offsets with this renderer")
        if prompt.images and plan.wants_pixels:
            raise _gap('it has images, and tokend makes no tensors; set mm_payload to "none"')
        if grammar:
            written = self._write_params(sampling, use, grammar)
        else:
            written = plan.written.get(use) or plan.written.setdefault(use, self._write_params(sampling, use))
        limit = self._max_tokens(plan, prompt.count)
        reply.sampling_params = Raw(
            written + b"}" if limit is None else b'%b,"max_tokens":%d}' % (written, limit)
        )

    def _write_params(self, sampling: Sampling, use: ToolUse | None, grammar: str | None = None) -> bytes:
        """`use` is None for a plain prompt, which no parser sees."""
        params, effects = sampling.params, self._settings.effects
        if use is not None:
            if use not in effects.overrides:
                raise _gap("the engine's parsers may change it")
            if use == "constrained" and effects.grammar and not grammar:
                raise _gap("the engine's tool parser gives it a grammar")
            params = params | effects.overrides[use]
            if outputs := params.get("structured_outputs"):
                params["structured_outputs"] = self._output_format(outputs, use)
        if grammar:
            params["structured_outputs"] = structured_outputs(
                StructuredOutputs(structural_tag=grammar), "tools"
            )
        return _to_json(params)[:-1]

    def _output_format(self, outputs: Json, use: ToolUse) -> Json:
        formats = None if use == "constrained" else self._settings.effects.formats
        if formats == "kept":
            return outputs
        if formats == "harmony" and (tag := harmony_format(outputs)):
            return outputs | dict.fromkeys(CONSTRAINTS) | {"structural_tag": tag}
        raise _gap("the engine's parsers may change its output format")

    def _max_tokens(self, plan: ReplyPlan, prompt_tokens: int) -> int | None:
        """None leaves it to the engine."""
        sampling, settings, length = plan.sampling, self._settings, self._model.max_length
        limit = sampling.max_tokens or (settings.defaults or {}).get("max_tokens")
        if length is not None:
            if sampling.longest_prompt is not None:
                prompt_tokens = min(prompt_tokens, sampling.longest_prompt)
            if prompt_tokens >= length:
                raise _gap("its prompt fills the context")
            limit = min(limit or length, length - prompt_tokens)
        if settings.most_tokens is not None:
            limit = min(limit or settings.most_tokens, settings.most_tokens)
        if limit is not None and limit < plan.given.min_tokens:
            raise BadField("min_tokens", f"is over the {limit} ids that this request may generate; lower it")
        return limit

    def _read_chat(self, plan: ReplyPlan, chat: Chat) -> tuple[ToolUse, _ParseContext]:
        sampling, tools, choice = plan.sampling, chat.tools, plan.sampling.tool_choice
        use: ToolUse
        if not tools and self._api == "messages":
            choice = choice or (None if tools is None else "auto")
            use = "none" if choice == "none" else "unset"
            # An engine with no tool parser refuses "auto" even so.
            if choice not in (None, "none") and (
                choice != "auto" or "auto" not in self._settings.effects.overrides
            ):
                raise _gap("it chooses among no tools")
        elif tools is None and choice in (None, "none", "auto"):
            use, choice = "none", "none"
        elif not tools:
            raise BadField("tool_choice", "needs tools; give some, or leave it out")
        elif choice == "none":
            use = "declined"
        else:
            choice = choice or "auto"
            if isinstance(choice, dict) and choice["function"]["name"] not in (
                each["function"]["name"] for each in tools
            ):
                if self._api == "messages":
                    raise _gap("its tool_choice names no tool")
                raise BadField("tool_choice", "names a function that is not in tools; add it there")
            use = _use_of(tools, choice, sampling)
        calls = 0
        for message in chat.messages:
            if "tool_calls" in message and message["role"] == "assistant":
                calls += len(message["tool_calls"] or ())
        return use, _ParseContext(
            tools,
            choice,
            sampling.parallel_tool_calls,
            plan.include_reasoning,
            plan.ids_as_tokens,
            self._template_args(chat),
            calls,
        )

    def _template_args(self, chat: Chat) -> Json:
        """As vLLM reports them to its parsers, which is before it drops any that the template may not get."""
        arguments = chat.template_args | {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        if chat.documents is not None:
            arguments["documents"] = chat.documents
        if (effort := chat.reasoning_effort) is not None:
            arguments["reasoning_effort"] = effort
            arguments.setdefault("enable_thinking", effort != "none")
        if defaults := self._model.render_settings.template_args:
            return defaults | {
                name: value for name, value in arguments.items() if value not in (None, "auto")
            }
        return arguments

    def _add_reasoning(self, reply: GenerateRequest, template_args: Json, ids: bytes | None) -> None:
        if not self._settings.reasoning_parser:
            return
        if self._reasoning is None:
            raise _gap("the engine's reasoning parser may change it")
        reply.reasoning_parser_kwargs = {"chat_template_kwargs": template_args}
        if ids is not None:
            reply.reasoning_ended = self._reasoning.has_ended(ids, template_args)


def _use_in_response(
    sampling: Sampling, body: Responses, data: bytes, chat: Chat
) -> tuple[ToolUse, list[Json] | None]:
    """And all the functions that it may call, if the chat shows them. Input items can add tools too."""
    has_searched = b'"tool_search_output"' in data
    may_add_tools = has_searched or b'"additional_tools"' in data
    has_tools = bool(chat.tools or _HAS_ITEMS.match(body.tools))
    if isinstance(sampling.tool_choice, dict) or (may_add_tools and not has_tools):
        raise _gap("only the engine can tell which tools it may call")
    if not has_tools:
        if sampling.tool_choice == "required":
            raise BadField("tool_choice", "needs tools; give some, or leave it out")
        return "none", None
    if sampling.tool_choice == "none":
        return "declined", None
    tools = chat.tools
    if chat.items and all(tool.type == "function" for tool in chat.items.tools):
        tools = as_functions(chat.items.tools)
    if tools and not has_searched:
        return _use_of(tools, sampling.tool_choice, sampling), tools
    is_strict = _STRICT.search(data if may_add_tools else body.tools)
    return "constrained" if is_strict else _use_of([], sampling.tool_choice, sampling), None


def _with_ending(chat: Chat) -> Chat:
    """Harmony continues no message, but vLLM still tells its parsers that an unfinished one is continued."""
    last = chat.items.items[-1] if chat.items and chat.items.items else None
    if last and last.type in ("message", "reasoning") and last.status in ("in_progress", "incomplete"):
        return replace(chat, add_generation_prompt=False, continue_final_message=True)
    return chat


def _use_of(tools: list[Json], choice: object, sampling: Sampling) -> ToolUse:
    is_free = choice == "auto" and sampling.parallel_tool_calls is not False
    return "auto" if is_free and not any(tool["function"].get("strict") for tool in tools) else "constrained"


def _gap(reason: str) -> Unimplemented:
    return Unimplemented(f"tokend cannot write this request's sampling_params, since {reason}")
