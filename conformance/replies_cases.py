"""Seeded short requests with every field that decides how an engine generates, some of them wrong."""

from random import Random
from typing import Any

from conformance.cases.values import Case, Json

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Größe"}}}
# For each field, values that vLLM takes, and then values that it refuses.
_Choices = dict[str, tuple[list[Any], list[Any]]]
_SHARED: _Choices = {
    "temperature": ([0, 0.001, 0.2, 1, 2, "0.5", None], [-5, 2.5, "hot"]),
    "top_p": ([0.1, 1, None], [0, 1.5]),
    "top_k": ([-1, 0, 40, None], [-2, 1.5]),
    "min_tokens": ([0, 3, 20], [-1, 10**6, None]),
    "stream": ([True, False, None], ["maybe"]),
    "cache_salt": (["tenant", None], ["", "a/b", "x" * 129]),
    "watermarking": ([True, False], [3]),
    "vllm_xargs": ([{}, {"a": 1, "b": [True, "x", 0.5], "c": False}], [{"a": {}}]),
    "kv_transfer_params": ([{}, {"do_remote_decode": True, "remote_host": None}], [[]]),
    "ec_transfer_params": ([{"a": [1]}, None], ["x"]),
    "mm_payload": (["none", "metadata"], ["all"]),
    "request_id": (["mine"], []),
    "chat_template_kwargs": ([{"enable_thinking": False}, {"enable_thinking": True, "a": None}], []),
}
_OPENAI: _Choices = _SHARED | {
    "presence_penalty": ([-2, 0.5, None], [3]),
    "frequency_penalty": ([0, 1.5], [-2.1]),
    "repetition_penalty": ([1, 1.2], [0]),
    "min_p": ([0, 0.05], [1.1]),
    "seed": ([7, -1, 0, 2**63 - 1], [2**63]),
    "stop": (["x", ["x", "end", "x"], [], None, ""], [[""], list("abcde"), 5]),
    "stop_token_ids": ([[1, 2, 1], [], None], [list(range(129)), ["a"]]),
    "ignore_eos": ([True, False], [None]),
    "skip_special_tokens": ([True, False, None], []),
    "spaces_between_special_tokens": ([True, False], []),
    "include_stop_str_in_output": ([True, False], []),
    "logit_bias": ([{}, {"5": 200, " 07": -0.5}], [{"a": 1}]),
    "thinking_token_budget": ([0, 64, -1], [-2]),
    "priority": ([-3, 9], [2**31]),
    "structured_outputs": (
        [{"regex": "a+"}, {"choice": ["a", "b"], "disable_any_whitespace": True}, {"json": _SCHEMA}, None],
        [{}, {"regex": "a", "grammar": "b"}],
    ),
}
_COMPLETIONS: _Choices = _OPENAI | {
    "n": ([1, 3], [0, 20000]),
    "max_tokens": ([1, 16, 100, 3000, None], [0, -1]),
    "truncate_prompt_tokens": ([-1, 3], []),
    "echo": ([True, False], []),
    "logprobs": ([0, 2, -1], [-2]),
    "prompt_logprobs": ([0, 1, -1], [-3]),
    "logprob_token_ids": ([[], [4, 5]], []),
    "allowed_token_ids": ([[], [4, 5]], []),
    "bad_words": ([["a", "b", "a"], None], [[""]]),
    "response_format": (
        [
            {"type": "text"},
            {"type": "json_object"},
            {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA, "strict": True}},
        ],
        [{"type": "json_schema"}, {"type": "json_schema", "json_schema": {"name": "n"}}, {"type": "xml"}],
    ),
    "repetition_detection": ([{}, {"max_pattern_size": 4, "min_count": 2}], [{"max_pattern_size": 4}]),
    "stream_options": ([{}, {"include_usage": True, "other": 1}], []),
    "stream_interval": ([1, 5], [0]),
    "routed_experts_prompt_start": ([0, 2], [-1]),
    "use_beam_search": ([False], [True]),
    "return_token_ids": ([True, False], []),
    "return_token_offsets": ([True], []),
}
_CHAT: _Choices = _COMPLETIONS | {
    "max_completion_tokens": ([5, 16, None], [0]),
    "logprobs": ([True, True, False], []),
    "top_logprobs": ([0, 3, -1, None], [-2]),
    "include_reasoning": ([True, False], []),
    "return_tokens_as_token_ids": ([True, False], []),
    "reasoning_effort": (["low", "high", "none"], []),
}
_RESPONSES: _Choices = _OPENAI | {
    "max_output_tokens": ([1, 16, 3000], [0]),
    "text": (
        [
            {"format": {"type": "text"}},
            {"format": {"type": "json_object"}},
            {"format": {"type": "json_schema", "name": "n", "schema": _SCHEMA}},
        ],
        [{"format": {"type": "json_schema", "name": "n"}}],
    ),
    "include": ([["message.output_text.logprobs"], ["reasoning.encrypted_content"]], []),
    "top_logprobs": ([0, 3], []),
    "background": ([True], []),
    "store": ([False], []),
    "reasoning": ([{"effort": "low"}], []),
}
_MESSAGES: _Choices = _SHARED | {
    "max_tokens": ([16, 1100], [0]),
    "stop_sequences": ([["x", "end"], []], [[""], "x"]),
    "thinking": (
        [{"type": "enabled", "budget_tokens": 1024}, {"type": "disabled"}, {"type": "adaptive"}],
        [{"type": "enabled", "budget_tokens": 5}, {"type": "enabled"}],
    ),
    "output_config": ([{"format": {"type": "json_schema", "schema": _SCHEMA}}, {"effort": "high"}], []),
}
_TEXTS = ["Hi", "What is 2 + 2?", "<think>", "a</think>", "<tool_call>", "<|channel>", "<channel|>"]


def generation_request(random: Random) -> Case:
    return random.choice([_chat, _chat, _chat, _completions, _responses, _messages])(random)


def _fields(random: Random, choices: _Choices) -> Json:
    names = random.sample(list(choices), random.choice([0, 1, 2, 3, 5, 8]))
    return {
        name: random.choice(choices[name][bool(choices[name][1]) and random.random() < 0.06])
        for name in names
    }


def _functions(random: Random) -> list[Json]:
    options: list[Json] = [{}, {}, {}, {}, {"strict": True}, {"strict": False}]
    return [
        {"name": name, "description": "Does it.", "parameters": _SCHEMA, **random.choice(options)}
        for name in ("find", "send")[: random.choice([0, 0, 1, 2])]
    ]


def _tool_fields(random: Random, tools: list[Json], choices: list[Any], single: Json) -> Json:
    fields: Json = {"tools": tools} if tools or random.random() < 0.1 else {}
    if random.random() < (0.5 if tools else 0.05):
        fields["tool_choice"] = random.choice(choices)
    return fields | (single if random.random() < 0.1 else {})


def _chat(random: Random) -> Case:
    body: Json = {"messages": [{"role": "user", "content": random.choice(_TEXTS)}]}
    if random.random() < 0.2:
        call = {"id": "call00000", "type": "function", "function": {"name": "find", "arguments": "{}"}}
        body["messages"].append({"role": "assistant", "tool_calls": [call]})
        body["messages"].append({"role": "tool", "tool_call_id": "call00000", "content": "Found."})
    elif random.random() < 0.2:
        body["messages"].append({"role": "assistant", "content": random.choice(_TEXTS)})
        body |= random.choice([{}, {"continue_final_message": True}]) | {"add_generation_prompt": False}
    tools = [{"type": "function", "function": function} for function in _functions(random)]
    named = [{"type": "function", "function": {"name": name}} for name in ("find", "send")]
    body |= _tool_fields(random, tools, ["auto", "none", "required", *named], {"parallel_tool_calls": False})
    return Case("/v1/chat/completions/render", body | _fields(random, _CHAT))


def _completions(random: Random) -> Case:
    prompt = random.choice(["Once upon a time", ["a", "b c"], [5, 6, 7]])
    fields = _fields(random, _COMPLETIONS)
    fields.pop("chat_template_kwargs", None)
    return Case("/v1/completions/render", {"prompt": prompt} | fields)


def _responses(random: Random) -> Case:
    tools = [{"type": "function", **function} for function in _functions(random)]
    choices = ["auto", "none", "required", {"type": "function", "name": "find"}]
    body = {"input": random.choice(_TEXTS)} | _tool_fields(
        random, tools, choices, {"parallel_tool_calls": False}
    )
    return Case("/v1/responses/render", body | _fields(random, _RESPONSES))


def _messages(random: Random) -> Case:
    tools = [{"input_schema": each.pop("parameters"), **each} for each in _functions(random)]
    choices: list[Json] = [{"type": kind} for kind in ("auto", "any", "none")]
    choices += [{"type": "tool", "name": "find"}, {"type": "auto", "disable_parallel_tool_use": True}]
    body = {"max_tokens": 2000, "messages": [{"role": "user", "content": random.choice(_TEXTS)}]}
    return Case(
        "/v1/messages/render", body | _tool_fields(random, tools, choices, {}) | _fields(random, _MESSAGES)
    )
