"""Runs in the neighbours' environment. It prints what each SDK makes of tokend's replies, as JSON."""

import asyncio
import json
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

anthropic, litellm, openai = map(import_module, ["anthropic", "litellm", "openai"])


def _error(call: Callable[[], object]) -> str | None:
    try:
        call()
    except (anthropic.APIError, openai.APIError) as error:
        return type(error).__name__
    return None


def main(url: str, key: str, bodies: dict[str, Any]) -> dict[str, object]:
    def litellm_count(provider: str, base: str) -> object:
        name, messages = f"{provider}/{bodies['chat']['model']}", bodies["chat"]["messages"]
        count = asyncio.run(litellm.acount_tokens(name, messages, api_key=key, api_base=base))
        # After any failure, LiteLLM quietly counts with a tokenizer of its own.
        return count.tokenizer_type if "local" in count.tokenizer_type else count.total_tokens

    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
    count_input, count_messages = gpt.responses.input_tokens.count, claude.messages.count_tokens
    stranger = claude.with_options(api_key="another")
    return {
        "OpenAI's SDK lists the models": [model.id for model in gpt.models.list()],
        "OpenAI's SDK counts a response's input": count_input(**bodies["responses"]).input_tokens,
        "OpenAI's SDK reads a 404": _error(lambda: count_input(model="absent", input="Hi")),
        "Anthropic's SDK counts messages": count_messages(**bodies["messages"]).input_tokens,
        "Anthropic's SDK reads a 401": _error(lambda: stranger.messages.count_tokens(**bodies["messages"])),
        "LiteLLM counts through OpenAI's API": litellm_count("openai", f"{url}/v1"),
        "LiteLLM counts through Anthropic's API": litellm_count("anthropic", url),
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], json.load(sys.stdin))))
