"""The fields of vLLM's requests that tokend reads. Any other field is skipped, and never built."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

ABSENT = Raw()


class Request(Struct, gc=False):
    model: str | None = None
    # tokend's own, as in gRPC.
    fingerprint: str = ""


class Detokenize(Request, gc=False):
    tokens: Raw = ABSENT


class Encode(Request, gc=False):
    """A prompt or a chat."""

    prompt: Raw = ABSENT
    # By default, on for a prompt and off for a chat.
    add_special_tokens: bool | None = None
    messages: Raw = ABSENT
    tools: Raw = ABSENT
    documents: Raw = ABSENT
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Raw = ABSENT
    # tokend's own, as in gRPC.
    escape_content: bool | None = None


class Tokenize(Encode, gc=False):
    return_token_strs: bool | None = None


class KvTransfer(Struct, gc=False):
    prompt_token_ids: Raw = ABSENT


class Render(Encode, gc=False):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_offsets: bool | None = None
    # Only to be refused.
    suffix: Raw = ABSENT
    prompt_embeds: Raw = ABSENT
    kv_transfer_params: KvTransfer | None = None
    # Only to be repeated in the reply.
    request_id: Annotated[str, Meta(max_length=1024)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool | None = None
    priority: int | None = None


def is_set(field: Raw) -> bool:
    return bool(field) and field != Raw(b"null")
