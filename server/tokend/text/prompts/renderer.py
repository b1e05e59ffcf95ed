"""How a chat becomes a prompt. A model's renderer is a subclass, and a line in renderers/table.py.

A renderer only writes. Fitting, escaping, tokenizing, images' ids and truncation are chat_encoder.py's.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import ClassVar

from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from tokend.errors import Unimplemented
from tokend.text.model import Model
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.escaping.escaper import Escaper, Spans
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.request_limits import RequestLimits


class RenderedPrompt(Struct, gc=False):
    text: bytes
    # From a format that is defined in ids: control ids, and texts that are each encoded apart as plain text.
    # Nothing is then left to escape, and no special token is added.
    pieces: list[int | bytes] | None = None
    # For escaping a text: all that the renderer itself can write, and where in `text` its control tokens are.
    own_text: str = ""
    own_tokens: Callable[[Escaper], Spans] | None = None
    # From a format that escapes unasked: the control tokens that it keeps. None if nothing needs it.
    kept_tokens: Callable[[Escaper], Spans] | None = None
    # Whether add_special_tokens applies to `text`.
    takes_special_tokens: bool = True


class Renderer:
    """Thread-safe, and built before the workers fork."""

    # It takes a Responses request as `Chat.items`, and not as messages.
    reads_items: ClassVar[bool] = False
    # With it, vLLM overlooks a request's truncate_prompt_tokens, max_tokens and chat_template.
    overlooks_options: ClassVar[bool] = False
    # With it, /tokenize reads a message's `reasoning_content`, as the other routes always do.
    tokenizes_reasoning_content: ClassVar[bool] = False
    # It renders a Messages request whose turns are all empty, and so give no message.
    takes_empty_chats: ClassVar[bool] = False

    uses_tools = True
    # What a Messages request that turns thinking off gets as its reasoning effort.
    lowest_effort = "none"
    # A Messages request's later system turns are moved to the start.
    needs_system_first: bool
    # It looks up the tools that a search has found, so a Responses request need only name them.
    prints_references = False

    def __init__(self, model: Model, limits: RequestLimits) -> None:
        self.model, self.limits = model, limits
        # vLLM asks the template, even of a model that it renders otherwise.
        sources = [model.chat_templates.get("default"), model.chat_templates.get("tool_use")]
        self.needs_system_first = not sources[0] or not all(map(_takes_late_system, filter(None, sources)))

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        """Raises RequestError. It gives `images` each image part, and `budget` the size of what it writes."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises RequestError if it would refuse every chat."""


class NoRenderer(Renderer):
    """For a mode that tokend lacks."""

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        raise self._refusal()

    def check(self) -> None:
        raise self._refusal()

    def _refusal(self) -> Unimplemented:
        return Unimplemented(
            f"vLLM renders chats for the model '{self.model.name}' with its own code (--tokenizer-mode "
            f"{self.model.tokenizer_mode}), which tokend does not have; send this request to the engine"
        )


@lru_cache(maxsize=8)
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
