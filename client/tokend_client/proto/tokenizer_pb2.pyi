from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TruncationSide(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRUNCATION_SIDE_UNSPECIFIED: _ClassVar[TruncationSide]
    TRUNCATION_SIDE_RIGHT: _ClassVar[TruncationSide]
    TRUNCATION_SIDE_LEFT: _ClassVar[TruncationSide]

class OffsetUnit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OFFSET_UNIT_UNSPECIFIED: _ClassVar[OffsetUnit]
    OFFSET_UNIT_BYTES: _ClassVar[OffsetUnit]
    OFFSET_UNIT_CHARS: _ClassVar[OffsetUnit]
    OFFSET_UNIT_UTF16: _ClassVar[OffsetUnit]

class Api(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    API_UNSPECIFIED: _ClassVar[Api]
    API_CHAT: _ClassVar[Api]
    API_COMPLETIONS: _ClassVar[Api]
    API_MESSAGES: _ClassVar[Api]
    API_RESPONSES: _ClassVar[Api]
TRUNCATION_SIDE_UNSPECIFIED: TruncationSide
TRUNCATION_SIDE_RIGHT: TruncationSide
TRUNCATION_SIDE_LEFT: TruncationSide
OFFSET_UNIT_UNSPECIFIED: OffsetUnit
OFFSET_UNIT_BYTES: OffsetUnit
OFFSET_UNIT_CHARS: OffsetUnit
OFFSET_UNIT_UTF16: OffsetUnit
API_UNSPECIFIED: Api
API_CHAT: Api
API_COMPLETIONS: Api
API_MESSAGES: Api
API_RESPONSES: Api

class EncodeOptions(_message.Message):
    __slots__ = ("add_special_tokens", "split_special_tokens", "max_tokens", "truncation_side", "count_only", "return_tokens", "offsets")
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_SIDE_FIELD_NUMBER: _ClassVar[int]
    COUNT_ONLY_FIELD_NUMBER: _ClassVar[int]
    RETURN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    add_special_tokens: bool
    split_special_tokens: bool
    max_tokens: int
    truncation_side: TruncationSide
    count_only: bool
    return_tokens: bool
    offsets: OffsetUnit
    def __init__(self, add_special_tokens: bool = ..., split_special_tokens: bool = ..., max_tokens: _Optional[int] = ..., truncation_side: _Optional[_Union[TruncationSide, str]] = ..., count_only: bool = ..., return_tokens: bool = ..., offsets: _Optional[_Union[OffsetUnit, str]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("text", "model", "options", "fingerprint")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    text: str
    model: str
    options: EncodeOptions
    fingerprint: str
    def __init__(self, text: _Optional[str] = ..., model: _Optional[str] = ..., options: _Optional[_Union[EncodeOptions, _Mapping]] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("ids", "count", "truncated", "tokens", "offsets", "images", "dropped_messages")
    IDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    count: int
    truncated: bool
    tokens: _containers.RepeatedScalarFieldContainer[str]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    dropped_messages: int
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., truncated: bool = ..., tokens: _Optional[_Iterable[str]] = ..., offsets: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ..., dropped_messages: _Optional[int] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("offset", "length", "hash")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    hash: str
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ..., hash: _Optional[str] = ...) -> None: ...

class EncodeBatchRequest(_message.Message):
    __slots__ = ("texts", "model", "options", "fingerprint")
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    model: str
    options: EncodeOptions
    fingerprint: str
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., model: _Optional[str] = ..., options: _Optional[_Union[EncodeOptions, _Mapping]] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class EncodeBatchResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[EncodeResult]
    def __init__(self, results: _Optional[_Iterable[_Union[EncodeResult, _Mapping]]] = ...) -> None: ...

class EncodeResult(_message.Message):
    __slots__ = ("encoding", "error")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    encoding: EncodeResponse
    error: Error
    def __init__(self, encoding: _Optional[_Union[EncodeResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "json")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    json: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., json: _Optional[str] = ...) -> None: ...

class EncodeChatRequest(_message.Message):
    __slots__ = ("messages", "model", "options", "fingerprint", "tools_json", "add_generation_prompt", "continue_final_message", "template_args_json", "escape_content", "return_text", "mm_processor_kwargs_json", "fit_tokens", "cache_salt")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    ADD_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_ARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    ESCAPE_CONTENT_FIELD_NUMBER: _ClassVar[int]
    RETURN_TEXT_FIELD_NUMBER: _ClassVar[int]
    MM_PROCESSOR_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    FIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    model: str
    options: EncodeOptions
    fingerprint: str
    tools_json: str
    add_generation_prompt: bool
    continue_final_message: bool
    template_args_json: str
    escape_content: bool
    return_text: bool
    mm_processor_kwargs_json: str
    fit_tokens: int
    cache_salt: str
    def __init__(self, messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., model: _Optional[str] = ..., options: _Optional[_Union[EncodeOptions, _Mapping]] = ..., fingerprint: _Optional[str] = ..., tools_json: _Optional[str] = ..., add_generation_prompt: bool = ..., continue_final_message: bool = ..., template_args_json: _Optional[str] = ..., escape_content: bool = ..., return_text: bool = ..., mm_processor_kwargs_json: _Optional[str] = ..., fit_tokens: _Optional[int] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class EncodeChatResponse(_message.Message):
    __slots__ = ("encoding", "text")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    encoding: EncodeResponse
    text: str
    def __init__(self, encoding: _Optional[_Union[EncodeResponse, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class RenderRequest(_message.Message):
    __slots__ = ("body", "model", "options", "fingerprint", "api", "default_model", "escape_content", "return_text", "fit_tokens")
    BODY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    API_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MODEL_FIELD_NUMBER: _ClassVar[int]
    ESCAPE_CONTENT_FIELD_NUMBER: _ClassVar[int]
    RETURN_TEXT_FIELD_NUMBER: _ClassVar[int]
    FIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    model: str
    options: EncodeOptions
    fingerprint: str
    api: Api
    default_model: str
    escape_content: bool
    return_text: bool
    fit_tokens: int
    def __init__(self, body: _Optional[bytes] = ..., model: _Optional[str] = ..., options: _Optional[_Union[EncodeOptions, _Mapping]] = ..., fingerprint: _Optional[str] = ..., api: _Optional[_Union[Api, str]] = ..., default_model: _Optional[str] = ..., escape_content: bool = ..., return_text: bool = ..., fit_tokens: _Optional[int] = ...) -> None: ...

class RenderResponse(_message.Message):
    __slots__ = ("prompts", "text")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[EncodeResponse]
    text: str
    def __init__(self, prompts: _Optional[_Iterable[_Union[EncodeResponse, _Mapping]]] = ..., text: _Optional[str] = ...) -> None: ...

class EncodeStreamRequest(_message.Message):
    __slots__ = ("requests", "cancel")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[TaggedRequest]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, requests: _Optional[_Iterable[_Union[TaggedRequest, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class TaggedRequest(_message.Message):
    __slots__ = ("tag", "encode", "chat", "render", "timeout_ms", "request_id", "traceparent", "tracestate")
    TAG_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    RENDER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    tag: int
    encode: EncodeRequest
    chat: EncodeChatRequest
    render: RenderRequest
    timeout_ms: int
    request_id: str
    traceparent: str
    tracestate: str
    def __init__(self, tag: _Optional[int] = ..., encode: _Optional[_Union[EncodeRequest, _Mapping]] = ..., chat: _Optional[_Union[EncodeChatRequest, _Mapping]] = ..., render: _Optional[_Union[RenderRequest, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class EncodeStreamResponse(_message.Message):
    __slots__ = ("responses",)
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[TaggedResponse]
    def __init__(self, responses: _Optional[_Iterable[_Union[TaggedResponse, _Mapping]]] = ...) -> None: ...

class TaggedResponse(_message.Message):
    __slots__ = ("tag", "encode", "chat", "error", "render")
    TAG_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RENDER_FIELD_NUMBER: _ClassVar[int]
    tag: int
    encode: EncodeResponse
    chat: EncodeChatResponse
    error: Error
    render: RenderResponse
    def __init__(self, tag: _Optional[int] = ..., encode: _Optional[_Union[EncodeResponse, _Mapping]] = ..., chat: _Optional[_Union[EncodeChatResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., render: _Optional[_Union[RenderResponse, _Mapping]] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("ids", "model", "skip_special_tokens", "fingerprint")
    IDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    model: str
    skip_special_tokens: bool
    fingerprint: str
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., skip_special_tokens: bool = ..., fingerprint: _Optional[str] = ...) -> None: ...

class DecodeResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class IdSequence(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DecodeBatchRequest(_message.Message):
    __slots__ = ("sequences", "model", "skip_special_tokens", "fingerprint")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[IdSequence]
    model: str
    skip_special_tokens: bool
    fingerprint: str
    def __init__(self, sequences: _Optional[_Iterable[_Union[IdSequence, _Mapping]]] = ..., model: _Optional[str] = ..., skip_special_tokens: bool = ..., fingerprint: _Optional[str] = ...) -> None: ...

class DecodeBatchResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[DecodeResult]
    def __init__(self, results: _Optional[_Iterable[_Union[DecodeResult, _Mapping]]] = ...) -> None: ...

class DecodeResult(_message.Message):
    __slots__ = ("text", "error")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    text: str
    error: Error
    def __init__(self, text: _Optional[str] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class DecodeStreamRequest(_message.Message):
    __slots__ = ("model", "fingerprint", "open", "prefill", "sequences", "ids", "id_counts", "finish")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ID_COUNTS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    model: str
    fingerprint: str
    open: _containers.RepeatedCompositeFieldContainer[OpenSequence]
    prefill: _containers.RepeatedCompositeFieldContainer[Prefill]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    id_counts: _containers.RepeatedScalarFieldContainer[int]
    finish: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., fingerprint: _Optional[str] = ..., open: _Optional[_Iterable[_Union[OpenSequence, _Mapping]]] = ..., prefill: _Optional[_Iterable[_Union[Prefill, _Mapping]]] = ..., sequences: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., id_counts: _Optional[_Iterable[int]] = ..., finish: _Optional[_Iterable[int]] = ...) -> None: ...

class OpenSequence(_message.Message):
    __slots__ = ("sequence", "skip_special_tokens", "stop_strings", "stop_ids", "checkpoint")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    STOP_IDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    skip_special_tokens: bool
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    stop_ids: _containers.RepeatedScalarFieldContainer[int]
    checkpoint: bytes
    def __init__(self, sequence: _Optional[int] = ..., skip_special_tokens: bool = ..., stop_strings: _Optional[_Iterable[str]] = ..., stop_ids: _Optional[_Iterable[int]] = ..., checkpoint: _Optional[bytes] = ...) -> None: ...

class Prefill(_message.Message):
    __slots__ = ("sequence", "ids", "echo")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    echo: bool
    def __init__(self, sequence: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., echo: bool = ...) -> None: ...

class DecodeStreamResponse(_message.Message):
    __slots__ = ("texts", "updates")
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    updates: _containers.RepeatedCompositeFieldContainer[SequenceUpdate]
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., updates: _Optional[_Iterable[_Union[SequenceUpdate, _Mapping]]] = ...) -> None: ...

class SequenceUpdate(_message.Message):
    __slots__ = ("sequence", "error", "echo", "flushed", "stop_string", "stop_id", "unknown_ids", "checkpoint", "has_context")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    STOP_ID_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_IDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    HAS_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    error: Error
    echo: str
    flushed: str
    stop_string: str
    stop_id: int
    unknown_ids: int
    checkpoint: bytes
    has_context: bool
    def __init__(self, sequence: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., echo: _Optional[str] = ..., flushed: _Optional[str] = ..., stop_string: _Optional[str] = ..., stop_id: _Optional[int] = ..., unknown_ids: _Optional[int] = ..., checkpoint: _Optional[bytes] = ..., has_context: bool = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("models", "limits", "version", "workers", "worker", "server_id")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    limits: _containers.ScalarMap[str, int]
    version: str
    workers: int
    worker: int
    server_id: str
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ..., limits: _Optional[_Mapping[str, int]] = ..., version: _Optional[str] = ..., workers: _Optional[int] = ..., worker: _Optional[int] = ..., server_id: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "special_ids", "engine", "engine_reason", "fingerprint", "has_chat_template", "max_length", "all_special_ids", "full_fingerprint", "aliases", "warnings", "uses_tools", "serves_images")
    class SpecialIdsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_IDS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_REASON_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    HAS_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    ALL_SPECIAL_IDS_FIELD_NUMBER: _ClassVar[int]
    FULL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    USES_TOOLS_FIELD_NUMBER: _ClassVar[int]
    SERVES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    vocab_size: int
    special_ids: _containers.ScalarMap[str, int]
    engine: str
    engine_reason: str
    fingerprint: str
    has_chat_template: bool
    max_length: int
    all_special_ids: _containers.RepeatedScalarFieldContainer[int]
    full_fingerprint: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    uses_tools: bool
    serves_images: bool
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., special_ids: _Optional[_Mapping[str, int]] = ..., engine: _Optional[str] = ..., engine_reason: _Optional[str] = ..., fingerprint: _Optional[str] = ..., has_chat_template: bool = ..., max_length: _Optional[int] = ..., all_special_ids: _Optional[_Iterable[int]] = ..., full_fingerprint: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., warnings: _Optional[_Iterable[str]] = ..., uses_tools: bool = ..., serves_images: bool = ...) -> None: ...

class GetVocabularyRequest(_message.Message):
    __slots__ = ("first_id", "model", "fingerprint")
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    first_id: int
    model: str
    fingerprint: str
    def __init__(self, first_id: _Optional[int] = ..., model: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class GetVocabularyResponse(_message.Message):
    __slots__ = ("tokens", "attributes_json")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_JSON_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[str]
    attributes_json: str
    def __init__(self, tokens: _Optional[_Iterable[str]] = ..., attributes_json: _Optional[str] = ...) -> None: ...
