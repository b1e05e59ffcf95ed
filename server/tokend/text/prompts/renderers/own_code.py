"""What vLLM does with a chat before its own code for a model sees it."""

from msgspec import structs

from tokend.errors import BadField, RequestError
from tokend.text.model import Model
from tokend.text.prompts.apis.encode_chat import check_tools
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.renderer import RenderedPrompt, Renderer
from tokend.text.prompts.renderers.template.like_vllm import template_arguments
from tokend.text.prompts.renderers.validation_faults import refuse_bare_strings
from tokend.text.prompts.request_limits import RequestLimits

_ONLY_FOR_TEMPLATES = ("sanitize_control_tokens", "return_dict", "return_tensors")


class OwnCodeRenderer(Renderer):
    def __init__(self, model: Model, limits: RequestLimits) -> None:
        super().__init__(model, limits)
        self.needs_system_first = True
        others = [self._sample(effort) for effort in ("low", "medium", "high", "xhigh", "max")]
        self.lowest_effort = "low" if self._sample("none") in (None, *others) else "none"

    def write(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        """The chat's `template_args` now hold the server's too, and the reasoning effort."""
        raise NotImplementedError

    def render(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        if chat.add_generation_prompt and chat.continue_final_message:
            raise BadField("continue_final_message", "cannot be combined with add_generation_prompt")
        refuse_bare_strings(chat)
        heeded = {
            name: value for name, value in chat.template_args.items() if name not in _ONLY_FOR_TEMPLATES
        }
        chat = structs.replace(chat, template_args=heeded)
        arguments = template_arguments(chat, self.model.render_settings.template_args)
        for name in arguments.keys() & {"messages", "conversation"}:
            raise BadField("chat_template_kwargs", f"cannot hold {name}, which vLLM sets; remove it")
        check_tools(tools := arguments.pop("tools", None))
        chat = structs.replace(chat, tools=chat.tools if tools is None else tools, template_args=arguments)
        return self.write(chat, images, budget)

    def _sample(self, effort: str) -> bytes | None:
        chat = Chat([{"role": "user", "content": "Hi"}], reasoning_effort=effort, api="chat")
        try:
            return self.render(chat, ChatImages(self.model, self.limits), Budget(1 << 20)).text
        except RequestError:
            return None
