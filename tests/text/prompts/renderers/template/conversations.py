"""Seeded conversations, and small ways to encode them."""

import functools
import random

from tests.tokenizer_files import model
from tokend.text.backends.interface import view_ids
from tokend.text.prompts.apis.requests import EncodeChat, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.renderers.template.samples import QUESTION
from tokend.text.tasks import EncodeOptions

BARE = EncodeOptions(add_special_tokens=False)
CHAT_MODELS = ["demo", "gemma4", "gemma3", "qwen3", "smollm2"]
HARMLESS = [
    *["Hello", " world", "naïve", "日本語", "🙂", "e\u0301", "x != y", "42", "it's", '"', "\\", "▁"],
    *[" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "<b>", "</table>", "a < b > c", "[1]", "{{ 1 }}"],
]
MARKERS = [
    *[
        "<start_of_turn>",
        "<end_of_turn>",
        "<bos>",
        "<|im_start|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<unused7>",
    ],
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>", "</tool_response>"],
    *["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def ids_of(encoded):
    assert not isinstance(encoded, Exception), encoded
    return view_ids(encoded.ids).tolist()


@functools.cache
def uncached(name):
    return ChatEncoder(model(name))


def body(messages, tools=None, **fields):
    return EncodeChat(messages=messages, tools=tools, **fields)


def request(messages, tools=None, escape_content=False, return_text=False, **fields):
    return Request(body(messages, tools, **fields), escape_content, return_text)


def encode(encoder, messages, options=BARE, **fields):
    [encoded] = encoder.encode([request(messages, return_text=True, **fields)], options)
    return encoded


def generate(name, seed, words):
    """The fields of a request, in a form that `transformers` takes as it is."""
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(words, k=rng.randrange(8)))

    def content():
        # Of these templates, only Gemma's reads parts.
        return parts(text(), text()) if name.startswith("gemma") and rng.random() < 0.3 else text()

    messages = [{"role": "system", "content": content()}] if rng.random() < 0.4 else []
    for _ in range(rng.randrange(4)):
        messages.append(user(content()))
        if name != "gemma3" and rng.random() < 0.4:
            function = {"name": text(), "arguments": {"z": text(), text(): [1, 2.5, None, 10**20]}}
            messages.append(assistant(text(), tool_calls=[{"type": "function", "function": function}]))
            messages += [{"role": "tool", "content": text()} for _ in range(rng.randint(1, 2))]
        reasoning = {rng.choice(["reasoning", "reasoning_content"]): text()} if rng.random() < 0.3 else {}
        messages.append(assistant(content(), **reasoning, tool_calls=None))
    messages.append(user(content()))
    fields = {"messages": messages, "add_generation_prompt": rng.random() < 0.7}
    if not fields["add_generation_prompt"] and rng.random() < 0.6:
        messages.append(assistant(content()))
        fields["continue_final_message"] = True
    if rng.random() < 0.4:
        schema = {"type": "object", "properties": {text(): {"description": text(), "maximum": 5}}}
        fields["tools"] = [{"type": "function", "function": {"name": text(), "parameters": schema}}]
    if rng.random() < 0.3:
        fields["template_args"] = {"enable_thinking": rng.random() < 0.5}
    return fields


def usable(fragment):
    """A template that writes only `fragment`, yet passes the check that a user's text reaches the prompt."""
    return f"{{{{ messages[-1].content if messages[-1].content == '{QUESTION}' }}}}{fragment}"
