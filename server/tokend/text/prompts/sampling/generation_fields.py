"""The fields of each API that decide how an engine generates, typed and bounded as vLLM has them."""

import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from tokend.errors import BadField
from tokend.text.prompts.apis import requests
from tokend.text.prompts.apis.large_fields import ABSENT
from tokend.text.spec import Json

_INT64 = 1 << 63
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Count = Annotated[int, Meta(ge=0)]
# -1 stands for all, or for no limit.
_CountOrAll = Annotated[int, Meta(ge=-1, le=_INT64 - 1)]
_Word = Annotated[str, Meta(min_length=1)]
_Stops = Annotated[list[_Word], Meta(max_length=4)]
_Priority = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
_Scalar = str | bool | int | float


class StructuredOutputs(Struct):
    json: str | Json | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class _NamedSchema(Struct):
    name: str
    schema: Json | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _NamedSchema | None = None


class _Repetition(Struct):
    max_pattern_size: _Count = 0
    min_pattern_size: _Count = 0
    min_count: int = 0


class GenerationFields(Struct):
    """What all the APIs have."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: _CountOrAll | None = None
    min_tokens: _Count = 0
    watermarking: bool | None = None
    stream: bool | None = False
    cache_salt: Annotated[str, Meta(pattern=r"\A[^@/\\\x00]{1,128}\Z")] | None = None
    vllm_xargs: dict[str, _Scalar | list[_Scalar]] | None = None
    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None
    mm_payload: Literal["tensors", "metadata", "none"] | None = None
    return_mm_kwargs: bool | None = None


class OpenAIGeneration(GenerationFields):
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-_INT64, le=_INT64 - 1)] | None = None
    stop: str | _Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=128)] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logit_bias: dict[str, float] | None = None
    thinking_token_budget: _CountOrAll | None = None
    structured_outputs: StructuredOutputs | None = None
    priority: _Priority = 0


class CompletionGeneration(OpenAIGeneration):
    n: Annotated[int, Meta(ge=1, le=16384)] | None = 1
    max_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    echo: bool | None = False
    logprobs: _CountOrAll | None = None
    prompt_logprobs: _CountOrAll | None = None
    logprob_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[_Word], Meta(max_length=128)] | None = None
    response_format: _ResponseFormat | None = None
    repetition_detection: _Repetition | None = None
    stream_options: Json | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    routed_experts_prompt_start: _Count = 0
    use_beam_search: bool = False
    return_token_ids: bool | None = None


class _FunctionName(Struct):
    name: _Word


class NamedChoice(Struct):
    function: _FunctionName
    type: Literal["function"] = "function"


class ChatGeneration(CompletionGeneration):
    max_completion_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: _CountOrAll | None = 0
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = True
    include_reasoning: bool = True
    return_tokens_as_token_ids: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None


class _Text(Struct):
    format: _TextFormat | None = None


class ResponseGeneration(OpenAIGeneration):
    max_output_tokens: int | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = 0
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool | None = True
    background: bool | None = False
    store: bool | None = True


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Budget(Struct):
    type: str
    budget_tokens: int = 0


class _OutputFormat(Struct):
    schema: Json | None = None
    type: Literal["json_schema"] = "json_schema"


class _OutputConfig(Struct):
    format: _OutputFormat | None = None


class MessageGeneration(GenerationFields):
    max_tokens: int | None = None
    stop_sequences: _Stops | None = None
    tool_choice: _Choice | None = None
    thinking: _Budget | None = None
    output_config: _OutputConfig | None = None


class _ThinkingAndBudget(Struct, gc=False):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int = 0


class _EffortAndFormat(Struct, gc=False):
    effort: requests.Effort | None = None
    format: Raw = Raw(b"null")


def _widened(body: type[requests.Body], fields: type[GenerationFields], **replaced: Any) -> Any:
    """The body with the missing fields, unparsed, so that one pass over the request finds them all."""
    added: list[tuple[str, Any, Any]] = [
        (name, Raw, ABSENT) for name in fields.__struct_fields__ if name not in body.__struct_fields__
    ]
    added += [(name, kind, None) for name, kind in replaced.items()]
    return msgspec.defstruct(f"{body.__name__}ToRun", added, bases=(body,), kw_only=True, gc=False)


class Api(NamedTuple):
    fields: type[GenerationFields]
    body: type[requests.Body]
    # Gives a subclass of `body`, whose last fields are those of `fields` that it lacked.
    parse: requests.Parser[requests.Body]


def _api(fields: type[GenerationFields], body: type[requests.Body], **replaced: Any) -> Api:
    return Api(fields, body, requests.parser(_widened(body, fields, **replaced)))


_MANY = _api(CompletionGeneration, requests.ManyPrompts)
APIS = {
    "chat": _api(ChatGeneration, requests.ChatCompletions),
    "completions": _MANY._replace(
        parse=requests.parser(_widened(requests.OnePrompt, CompletionGeneration), _MANY.parse)
    ),
    "messages": _api(
        MessageGeneration,
        requests.Messages,
        thinking=_ThinkingAndBudget | None,
        output_config=_EffortAndFormat | None,
    ),
    "responses": _api(ResponseGeneration, requests.Responses),
}


def read_generation(kind: type[GenerationFields], values: dict[str, Any]) -> GenerationFields:
    """`values` are a widened body's, where None, like an empty Raw, is a field that is absent."""
    given = {name: value for name, value in values.items() if value is not None and value != ABSENT}
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)", str(error))
        raise BadField(field[1] if field else "body", f"is wrong ({str(error)[:200]})") from None
    except RecursionError:
        raise BadField("body", "is nested too deeply; flatten it") from None
