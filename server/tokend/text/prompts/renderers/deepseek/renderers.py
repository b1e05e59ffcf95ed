"""The renderer of each version: which switches it reads, and which of its text is the caller's."""

import re
from collections.abc import Callable, Collection
from functools import partial
from io import BytesIO
from typing import Any

from tokend.errors import BadField, InvalidInput, Unimplemented
from tokend.text.backends.kernel.patterns import find_pattern
from tokend.text.model import Model
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.escaping.controls import longest_of
from tokend.text.prompts.escaping.escaper import Escaper, Spans
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.json_input import ArgumentsParser
from tokend.text.prompts.renderer import RenderedPrompt
from tokend.text.prompts.renderers.deepseek.markup import Turn, Written
from tokend.text.prompts.renderers.deepseek.turns import schemas_of, turn_of, v41_turns, with_tools
from tokend.text.prompts.renderers.deepseek.v4 import GROUNDING, write_v4, write_v41
from tokend.text.prompts.renderers.deepseek.v32 import write_v32
from tokend.text.prompts.renderers.own_code import OwnCodeRenderer
from tokend.text.prompts.renderers.validation_faults import refuse_counted_calls
from tokend.text.prompts.renderers.vllm_messages import vllm_messages
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.spec import Json, steps_of

_V4_EFFORTS = {"none": None, "minimal": "low", "low": "low", "medium": "low", "max": "max"}
_V41_EFFORTS = {"low": 50, "high": 75, "xhigh": 75, "max": 100}
_MOST_OWN_TOKENS = 250_000
# DeepSeek's pre-tokenizer always splits between the two, so escaping cuts there at no cost in ids.
_NATURAL_CUT = re.compile(r"[A-Za-z0-9][^\w\s]")


class _DeepSeekRenderer(OwnCodeRenderer):
    takes_empty_chats = True

    def __init__(self, model: Model, limits: RequestLimits) -> None:
        self._own_text = _own_text(model)
        self._tokens = re.compile(longest_of(token.content for token in model.added_tokens).encode())
        super().__init__(model, limits)

    def _prompt(self, write: Callable[[], Written], budget: Budget) -> tuple[RenderedPrompt, BytesIO]:
        """Also the caller's share of it."""
        whole, callers = BytesIO(), BytesIO()
        try:
            for own, text in write():
                whole.write(own.encode())
                if text:
                    whole.write(data := text.encode())
                    callers.writelines((data, b"\0"))
                    budget.check_size(whole.tell())
        except UnicodeEncodeError:
            raise InvalidInput(
                "a tool call's arguments have a lone surrogate; send whole characters"
            ) from None
        budget.check_size(whole.tell())
        own_tokens = partial(self._own_tokens, write, GROUNDING)
        return RenderedPrompt(whole.getvalue(), own_text=self._own_text, own_tokens=own_tokens), callers

    def _own_tokens(self, write: Callable[[], Written], left_out: Collection[str], escaper: Escaper) -> Spans:
        spans: Spans = []
        start = 0
        for own, text in write():
            data = own.encode()
            for token in self._tokens.finditer(data) if own not in left_out else ():
                if token[0].decode() in escaper.controls:
                    spans.append((start + token.start(), start + token.end()))
            if len(spans) > _MOST_OWN_TOKENS:
                raise InvalidInput(
                    f"a chat that is escaped may have {_MOST_OWN_TOKENS} control tokens; send fewer"
                )
            start += len(data) + len(text.encode())
        return spans


class DeepSeekV32Renderer(_DeepSeekRenderer):
    def write(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        turns = list(map(turn_of, vllm_messages(chat.messages, False, images, self.limits)))
        if chat.tools:
            turns.insert(0, Turn("system", tools=schemas_of(chat.tools)))
        thinks = _thinks(chat.template_args, by_default=False)
        write = partial(write_v32, turns, thinks, chat.add_generation_prompt, _continues(chat))
        return self._prompt(write, budget)[0]


class DeepSeekV4Renderer(_DeepSeekRenderer):
    def write(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        turns = list(map(turn_of, vllm_messages(chat.messages, True, images, self.limits)))
        arguments, effort = chat.template_args, None
        if _thinks(arguments, by_default=True):
            asked = arguments.get("reasoning_effort")
            effort = _V4_EFFORTS.get(asked, "high") if isinstance(asked, str) else "high"
        write = partial(
            write_v4, with_tools(turns, schemas_of(chat.tools)), effort, _drops_reasoning(arguments)
        )
        return self._prompt(write, budget)[0]


class DeepSeekV41Renderer(_DeepSeekRenderer):
    """No added token in the caller's text gets its id, even if escaping was not asked for."""

    def __init__(self, model: Model, limits: RequestLimits) -> None:
        pattern = find_pattern(steps_of(model.pipeline, "pre_tokenizer"))
        self._escapes_exactly = pattern == ("DeepSeek V3", False) and all(
            _NATURAL_CUT.search(token.content) for token in model.added_tokens
        )
        self._escaper = Escaper(model, _own_text(model))
        super().__init__(model, limits)
        self.needs_system_first = False

    def write(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        refuse_counted_calls(chat)
        turns = v41_turns(chat.messages, chat.tools, ArgumentsParser(self.limits))
        arguments = chat.template_args
        effort = _v41_effort(arguments.get("reasoning_effort"))
        write = partial(
            write_v41,
            turns,
            effort if _thinks(arguments, by_default=True) else None,
            _drops_reasoning(arguments),
            chat.add_generation_prompt,
            _continues(chat),
        )
        prompt, callers = self._prompt(write, budget)
        prompt.takes_special_tokens = False
        if self._escaper.cuts(callers.getvalue(), []):
            budget.check_time()
            if not self._escapes_exactly:
                raise Unimplemented(
                    "the chat's text has an added token, which tokend cannot spell out as vLLM does with "
                    "this tokenizer.json; send this chat to the engine"
                )
            prompt.kept_tokens = partial(self._own_tokens, write, ())
        return prompt


def _own_text(model: Model) -> str:
    """With this, the escaper takes every added token for a control token."""
    return " ".join(token.content for token in model.added_tokens)


def _thinks(arguments: Json, by_default: bool) -> bool:
    switches = [arguments[name] for name in ("thinking", "enable_thinking") if name in arguments]
    return any(switches) if switches else by_default


def _drops_reasoning(arguments: Json) -> bool:
    return bool(arguments.get("drop_thinking", True))


def _continues(chat: Chat) -> bool:
    if chat.continue_final_message and chat.messages[-1]["role"] != "assistant":
        raise BadField("continue_final_message", "needs the last message to be the assistant's")
    return chat.continue_final_message


def _v41_effort(asked: Any) -> int | None:
    if asked == "none":
        return None
    if type(asked) is int and 1 <= asked <= 100:
        return asked
    if asked is None or (isinstance(asked, str) and asked in _V41_EFFORTS):
        return _V41_EFFORTS[asked or "high"]
    raise BadField(
        "reasoning_effort",
        "must be none, low, high, xhigh or max for DeepSeek V4.1, or from 1 to 100 in chat_template_kwargs",
    )
