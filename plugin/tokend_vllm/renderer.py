"""vLLM's own renderer, but for two steps: from a chat to its ids, and from a text to its ids.

Length checks, truncation, images and detokenization all run vLLM's code.
"""

import asyncio
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from vllm.renderers import hf
from vllm.renderers.params import ChatParams

from tokend_vllm.chats import Chat, Json, Setup, has_long_call_ids, read_chat
from tokend_vllm.log import vllm_renders, vllm_tokenizes
from tokend_vllm.offloader import Offloader
from tokend_vllm.settings import Settings


def offloading(stock: type) -> type:
    """It keeps the stock class's name and module, which vLLM puts in the render fingerprint."""
    return type(stock.__name__, (_Offloading, stock), {"__module__": stock.__module__})


class _Offloading(hf.BaseHfRenderer):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any) -> None:
        model, self._settings = config.model_config, Settings.read(os.environ)
        super().__init__(config, tokenizer)
        self._uses_harmony = model.hf_config.model_type == "gpt_oss"
        if self._uses_harmony:
            vllm_renders("for gpt-oss, where no plugin can step in; only plain prompts can go to tokend")
        elif model.enable_prompt_embeds:
            vllm_tokenizes(
                "of the chats that it renders, as it does that in one step with prompt embeddings on"
            )
        self._offloader = Offloader(self, self._settings, [model.tokenizer, model.served_model_name])

    async def render_chat_async(
        self, conversations: Sequence[list[Json]], chat_params: Any, tok_params: Any = None, **options: Any
    ) -> Any:
        limits = tok_params or self.default_chat_tok_params
        salt = (options.get("prompt_extras") or {}).get("cache_salt")
        chat = self._read(conversations[0], chat_params, limits, salt) if len(conversations) == 1 else None
        prompt = (
            await asyncio.to_thread(self._offloader.render, chat, limits.max_input_tokens) if chat else None
        )
        if prompt is None:
            return await super().render_chat_async(conversations, chat_params, tok_params, **options)
        if "prompt" in prompt:
            limits.apply_pre_tokenization(self.tokenizer, prompt)
        # vLLM reads the conversation only to echo its last message, and takes that as it was sent too.
        return list(conversations), await self.render_cmpl_async([prompt], limits, **options)

    def _read(self, messages: list[Json], params: Any, limits: Any, salt: str | None) -> Chat | None:
        if self._uses_harmony:
            return None
        if limits.truncate_prompt_tokens is not None or limits.do_lower_case:
            vllm_renders("that are to be truncated or put in lower case")
        elif limits.return_token_offsets or limits.needs_detokenization:
            vllm_renders("that ask for offsets or an echo")
        elif params.chat_template != self.chat_template_config.chat_template:
            vllm_renders("that bring their own template")
        elif chat := read_chat(messages, params, limits.add_special_tokens, salt):
            if self.is_mistral_tokenizer and (params.response_format or has_long_call_ids(messages)):
                vllm_renders("for Mistral that have a response_format, or tool call ids that are too long")
            elif len(chat.body) >= self._settings.min_chars:
                return chat
        return None

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        """vLLM's server runs this in its pool of threads."""
        offsets = self._wants_offsets(prompt, params)
        return hf.tokenize_prompt(self._encode, prompt, params, want_offsets=offsets)

    def _encode(self, text: str, **arguments: Any) -> Any:
        """Stands in for the tokenizer, so it is vLLM that chooses the arguments and reads the result."""
        return self._offloader.encode(text, arguments) or self.tokenizer(text, **arguments)

    def stock_template(self, setup: Setup) -> str | None:
        if not isinstance(self, hf.HfRenderer):
            return None
        tools: list[Json] | None = [] if setup.has_tools else None
        source = hf.resolve_chat_template(
            self.tokenizer, setup.template, tools, model_config=self.model_config
        )
        return str(source or "")

    def stock_prompt(self, setup: Setup, messages: list[Json], tools: list[Json] | None) -> Json:
        arguments = setup.template_arguments() | ({"tools": tools} if tools else {})
        _, prompt = self.render_messages(
            messages, ChatParams(setup.template, setup.content_format, arguments)
        )
        if "prompt_token_ids" not in prompt:
            encoding = self.tokenizer(prompt["prompt"], add_special_tokens=setup.add_special_tokens)
            prompt["prompt_token_ids"] = encoding["input_ids"]
        return dict(prompt)

    def set_fingerprint_settings(self, settings: Any) -> None:
        """The ids are those of a stock vLLM, so a router must see the same fingerprint."""
        super().set_fingerprint_settings(dataclasses.replace(settings, tokenizer_mode="auto"))

    def shutdown(self) -> None:
        self._offloader.close()
        super().shutdown()
