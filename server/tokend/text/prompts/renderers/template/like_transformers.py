"""Renders a chat with the model's template, as `apply_chat_template` does."""

import logging
from functools import partial
from weakref import WeakKeyDictionary

from tokend.text.model import Model
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.escaping.escaper import Escaper, Spans
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderer import RenderedPrompt, Renderer
from tokend.text.prompts.renderers.template.jinja.sandbox import BrokenTemplate
from tokend.text.prompts.renderers.template.provenance import TaggedTemplate
from tokend.text.prompts.renderers.template.template import ChatTemplate
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.refusals import NeedsEngine
from tokend.text.spec import Json

logger = logging.getLogger(__name__)

# By name: a template, or what is wrong with it. A model's renderers share them.
_COMPILED = WeakKeyDictionary[Model, dict[RequestLimits, dict[str, ChatTemplate | str]]]()


class TemplateRenderer(Renderer):
    def __init__(self, model: Model, limits: RequestLimits) -> None:
        super().__init__(model, limits)
        compiled = _COMPILED.setdefault(model, {})
        if limits not in compiled:
            names = model.chat_templates.keys() & {"default", "tool_use"}
            compiled[limits] = {name: _compile(model, name, limits) for name in names}
        self._templates = compiled[limits]
        self._tagged: dict[ChatTemplate, TaggedTemplate] = {}

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        template = self.template(chat.tools is not None)
        return self._write(template, chat, template.prepared(chat, images), budget)

    def template(self, has_tools: bool) -> ChatTemplate:
        """The one that `transformers` would choose. Raises InvalidInput if the model has none."""
        found = self._templates.get("tool_use" if has_tools and "tool_use" in self._templates else "default")
        if isinstance(found, ChatTemplate):
            return found
        names = sorted(self.model.chat_templates)
        absent = f"has no default chat template, only {names}" if names else "has no chat template"
        fix = "send text instead, or start the server with --chat-template"
        if self.model.tokenizer_mode and not names:
            fix = "call Render with a request body"
        raise NeedsEngine(f"the model '{self.model.name}' {found or absent}; {fix}")

    def _write(
        self, template: ChatTemplate, chat: Chat, messages: list[Json], budget: Budget
    ) -> RenderedPrompt:
        variables = template.variables(chat, messages)
        text = template.render(chat, variables, budget)
        return RenderedPrompt(
            text, None, template.own_text, partial(self._trace, template, chat, variables, text)
        )

    def _trace(
        self, template: ChatTemplate, chat: Chat, variables: Json, text: bytes, escaper: Escaper
    ) -> Spans:
        if template not in self._tagged:
            self._tagged[template] = TaggedTemplate(template, escaper, ChatImages(self.model, self.limits))
        return self._tagged[template].own_tokens(chat, variables, text)


def _compile(model: Model, name: str, limits: RequestLimits) -> ChatTemplate | str:
    try:
        template = ChatTemplate(model.chat_templates[name], model.special_tokens, limits)
    except BrokenTemplate as error:
        fault = f"is not valid Jinja ({error})"
    else:
        if not template.drops_user_text(has_tools=name == "tool_use"):
            return template
        fault = "leaves out the user's text, as an empty or cut-off file does"
    logger.warning(f"the model has a chat template that {fault}", extra={"model": model.name})
    return f"has a chat template that {fault}"
