"""Turns a request's generation fields into vLLM's `SamplingParams`, and refuses what vLLM refuses."""

from typing import Any

from msgspec import Struct, structs, to_builtins

from tokend.errors import BadField
from tokend.text.prompts.sampling.generation_fields import (
    ChatGeneration,
    CompletionGeneration,
    GenerationFields,
    MessageGeneration,
    NamedChoice,
    OpenAIGeneration,
    ResponseGeneration,
    StructuredOutputs,
)
from tokend.text.prompts.sampling.reply_settings import NEUTRAL
from tokend.text.spec import Json

_DELTAS, _FINAL_ONLY = 1, 2
_LOWEST_TEMPERATURE = 0.01
_COMPLETION_TOKENS = 16
_LEAST_THINKING = 1024
CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
# A reply leaves out a parameter that has this value, or None.
_OMITTED: Json = {
    "n": 1,
    "top_k": 0,
    "ignore_eos": False,
    "min_tokens": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "output_text_buffer_length": 0,
    "routed_experts_prompt_start": 0,
}
_COPIED = (
    "n", "watermarking", "ignore_eos", "min_tokens", "spaces_between_special_tokens",
    "include_stop_str_in_output", "allowed_token_ids", "stream_interval", "routed_experts_prompt_start",
)  # fmt: skip


class Sampling(Struct):
    """All that does not depend on the prompt."""

    params: Json
    # As the request asks.
    max_tokens: int | None = None
    # vLLM takes the prompt to be no longer than this when it works out the room for output.
    longest_prompt: int | None = None
    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None
    stream_options: Json | None = None
    # In OpenAI's terms. None if the request leaves it open.
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = True
    # Why only the engine can give this reply, if that is so.
    gap: str = ""


def sampling_of(given: GenerationFields, defaults: Json) -> Sampling:
    """Raises BadField."""
    params = {name: getattr(given, name, None) for name in (*NEUTRAL, *_COPIED)}
    params |= {name: defaults.get(name, value) for name, value in NEUTRAL.items() if params[name] is None}
    params |= {"stop": [], "stop_token_ids": [], "bad_words": [], "skip_clone": True}
    params["output_kind"] = _DELTAS if given.stream else _FINAL_ONLY
    sampling = Sampling(params)
    if isinstance(given, OpenAIGeneration):
        _read_openai(given, sampling)
    if isinstance(given, CompletionGeneration):
        _read_completion(given, sampling)
    if isinstance(given, ChatGeneration):
        _read_chat(given, sampling)
    if isinstance(given, ResponseGeneration):
        _read_response(given, sampling)
    if isinstance(given, MessageGeneration):
        _read_message(given, sampling)
    _read_extras(given, sampling)
    _settle(params)
    if sampling.max_tokens is not None and sampling.max_tokens < max(1, given.min_tokens):
        raise BadField("max_tokens", "must be at least 1, and at least min_tokens; raise it")
    sampling.params = {
        name: value for name, value in params.items() if value is not None and value != _OMITTED.get(name)
    }
    return sampling


def structured_outputs(outputs: StructuredOutputs, field: str) -> Json:
    if sum(getattr(outputs, name) is not None for name in CONSTRAINTS) != 1:
        raise BadField(field, f"must leave the request with exactly one of: {', '.join(CONSTRAINTS)}")
    return structs.asdict(outputs) | {"_backend": None, "_backend_was_auto": False}


def _read_openai(given: OpenAIGeneration, sampling: Sampling) -> None:
    params = sampling.params
    if given.stop == "" and not isinstance(given, ResponseGeneration):
        raise BadField("stop", "cannot be an empty string; leave it out")
    params["stop"] = [given.stop] if given.stop and isinstance(given.stop, str) else given.stop or []
    params["stop_token_ids"] = given.stop_token_ids or []
    params["seed"] = None if given.seed == -1 else given.seed
    params["thinking_token_budget"] = (
        None if given.thinking_token_budget == -1 else given.thinking_token_budget
    )
    if given.logit_bias is not None:
        try:
            biases = {str(int(token)): bias for token, bias in given.logit_bias.items()}
        except ValueError:
            raise BadField("logit_bias", "has a key that is no id; use whole numbers") from None
        params["logit_bias"] = {token: min(100.0, max(-100.0, bias)) for token, bias in biases.items()}
    if given.structured_outputs:
        params["structured_outputs"] = structured_outputs(given.structured_outputs, "structured_outputs")
        if given.structured_outputs.structural_tag is not None:
            sampling.gap = "only the engine can check a structural tag"


def _read_completion(given: CompletionGeneration, sampling: Sampling) -> None:
    params = sampling.params
    if given.use_beam_search:
        raise BadField("use_beam_search", "cannot be rendered; send the request to the engine's own route")
    if given.stream_options and not given.stream:
        raise BadField("stream_options", "needs a stream; set stream to true")
    if given.stream and given.prompt_logprobs:
        raise BadField("prompt_logprobs", "cannot be streamed; set stream to false")
    if given.stream and given.stream_options is not None:
        sampling.stream_options = {"include_usage": False, "continuous_usage_stats": False}
        sampling.stream_options |= given.stream_options
    echoed: int | None
    if isinstance(given, ChatGeneration):
        top = given.top_logprobs or 0
        if top and not given.logprobs:
            raise BadField("top_logprobs", "needs logprobs; set that to true")
        logprobs, echoed = top if given.logprobs else None, top
    else:
        logprobs = echoed = given.logprobs
        sampling.max_tokens = _COMPLETION_TOKENS if given.max_tokens is None else given.max_tokens
        if given.echo and given.max_tokens == 0 and not given.logprob_token_ids:
            sampling.max_tokens, sampling.longest_prompt = 1, 0
    if given.logprob_token_ids and logprobs is None:
        raise BadField("logprob_token_ids", "needs logprobs; set that too")
    params["logprobs"] = None if given.logprob_token_ids else logprobs
    params["logprob_token_ids"] = given.logprob_token_ids or None
    params["prompt_logprobs"] = (
        echoed if given.prompt_logprobs is None and given.echo else given.prompt_logprobs
    )
    params["bad_words"] = given.bad_words or []
    if sampling.longest_prompt is None and given.truncate_prompt_tokens != -1:
        sampling.longest_prompt = given.truncate_prompt_tokens
    if repetition := given.repetition_detection:
        if repetition.min_pattern_size > repetition.max_pattern_size:
            raise BadField("repetition_detection", "has a min_pattern_size over its max_pattern_size")
        if repetition.max_pattern_size and repetition.min_count < 2:
            raise BadField("repetition_detection", "needs a min_count of 2 or more")
        params["repetition_detection"] = structs.asdict(repetition)
    _read_response_format(given, sampling)


def _read_response_format(given: CompletionGeneration, sampling: Sampling) -> None:
    if (wanted := given.response_format) is None or wanted.type == "text":
        return
    if wanted.type == "structural_tag":
        sampling.gap = "only the engine can check a structural tag"
        return
    outputs = given.structured_outputs or StructuredOutputs()
    if wanted.type == "json_object":
        outputs = structs.replace(outputs, json_object=True)
    elif wanted.json_schema is None:
        raise BadField("response_format", "has the type json_schema, so give it a json_schema")
    else:
        outputs = structs.replace(outputs, json=wanted.json_schema.schema)
    sampling.params["structured_outputs"] = structured_outputs(outputs, "response_format")


def _read_chat(given: ChatGeneration, sampling: Sampling) -> None:
    limit = given.max_completion_tokens
    sampling.max_tokens = given.max_tokens if limit is None else limit
    sampling.tool_choice, sampling.parallel_tool_calls = (
        to_builtins(given.tool_choice),
        given.parallel_tool_calls,
    )
    outputs = given.structured_outputs or StructuredOutputs()
    if (
        isinstance(given.tool_choice, NamedChoice)
        and (outputs.json, outputs.regex, outputs.choice) != (None,) * 3
    ):
        raise BadField("structured_outputs", "cannot go with a named tool_choice; leave one out")
    if given.continue_final_message and given.add_generation_prompt is None:
        sampling.gap = "vLLM wants add_generation_prompt to be false with continue_final_message"


def _read_response(given: ResponseGeneration, sampling: Sampling) -> None:
    params = sampling.params
    if given.background and not given.store:
        raise BadField("background", "needs store; set that to true")
    sampling.max_tokens = given.max_output_tokens
    sampling.tool_choice, sampling.parallel_tool_calls = given.tool_choice, given.parallel_tool_calls
    if "message.output_text.logprobs" in (given.include or ()):
        params["logprobs"] = given.top_logprobs or 0
        if params["logprobs"] < -1:
            raise BadField("top_logprobs", "must be -1 or more")
    if wanted := given.text and given.text.format:
        if given.structured_outputs:
            raise BadField("structured_outputs", "cannot go with text.format; leave one out")
        if wanted.type == "json_schema" and None in (wanted.name, wanted.schema):
            raise BadField("text", "has a format of the type json_schema, so give that a name and a schema")
        if wanted.type != "text":
            is_any = wanted.type == "json_object"
            outputs = StructuredOutputs(json_object=True) if is_any else StructuredOutputs(wanted.schema)
            params["structured_outputs"] = structured_outputs(outputs, "text")


def _read_message(given: MessageGeneration, sampling: Sampling) -> None:
    params, sampling.max_tokens = sampling.params, given.max_tokens
    params["stop"] = given.stop_sequences or []
    if given.max_tokens is None:
        sampling.gap = "vLLM wants max_tokens in this API"
    if given.stream:
        sampling.stream_options = {"include_usage": True, "continuous_usage_stats": True}
    if given.thinking and given.thinking.type == "enabled":
        budget = params["thinking_token_budget"] = given.thinking.budget_tokens
        only_prefills = (given.kv_transfer_params or {}).get("do_remote_decode")
        if budget < _LEAST_THINKING or (budget >= (given.max_tokens or budget + 1) and not only_prefills):
            raise BadField("thinking", f"needs a budget_tokens from {_LEAST_THINKING} to under max_tokens")
    if given.output_config and given.output_config.format and (schema := given.output_config.format.schema):
        params["structured_outputs"] = structured_outputs(StructuredOutputs(schema), "output_config")
    if choice := given.tool_choice:
        if choice.type == "tool" and not choice.name:
            raise BadField("tool_choice", "has the type tool, so give it a name")
        named = {"function": {"name": choice.name}, "type": "function"}
        choices: dict[str, str | Json] = {"any": "required", "tool": named}
        sampling.tool_choice = choices.get(choice.type, choice.type)
        sampling.parallel_tool_calls = not choice.disable_parallel_tool_use


def _read_extras(given: GenerationFields, sampling: Sampling) -> None:
    """The two kinds of transfer parameters travel at the top level, however they came."""
    extras: Json = {name: _without_bools(value) for name, value in (given.vllm_xargs or {}).items()}
    transfers = {name: getattr(given, name) for name in ("kv_transfer_params", "ec_transfer_params")}
    extras |= {name: value for name, value in transfers.items() if value}
    if not extras:
        sampling.params["extra_args"] = {} if isinstance(given, ResponseGeneration) else None
        return
    sampling.kv_transfer_params = extras.pop("kv_transfer_params", None)
    sampling.ec_transfer_params = extras.pop("ec_transfer_params", None)
    sampling.params["extra_args"] = extras or None
    if {"prompt_token_ids", "prompt_features"} & (given.kv_transfer_params or {}).keys():
        sampling.gap = "the engine may take the prompt from kv_transfer_params"
    if transfers.keys() & (given.vllm_xargs or {}).keys():
        sampling.gap = "vllm_xargs holds transfer parameters"


def _without_bools(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_bools, value))
    return int(value) if isinstance(value, bool) else value


def _settle(params: Json) -> None:
    """What vLLM derives from the parameters, or changes in them."""
    for name in ("stop", "stop_token_ids", "bad_words"):
        params[name] = list(dict.fromkeys(params[name]))
    if params["stop"] and not params["include_stop_str_in_output"]:
        params["output_text_buffer_length"] = max(map(len, params["stop"])) - 1
    params["skip_reading_prefix_cache"] = params.get("prompt_logprobs") is not None
    if params["temperature"]:
        params["temperature"] = max(params["temperature"], _LOWEST_TEMPERATURE)
    elif (params["n"] or 1) > 1:
        raise BadField("n", "must be 1 at a temperature of 0, where every sample is the same")
    else:
        params |= dict.fromkeys(("top_p", "top_k", "min_p"))
