"""Fits a chat to a number of ids, by dropping the fewest oldest turns.

It works on the caller's own list, whichever API that is for. So the result is exactly what the shorter
chat would have given, with its images and whatever the template or Harmony makes of it.

Dropping a turn is taken never to add ids. A bisection of whole chats would render a long one ten times,
so the cut is first estimated from samples that add up to about one render. Two whole chats confirm it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from msgspec import structs

from tokend.errors import BadField, InvalidInput
from tokend.text.spec import Json
from tokend.text.tasks import Chat, Encoded, EncodeOptions

T = TypeVar("T")

# Ends each sample, so that a template treats the turns before it as history.
SHORT_QUESTION: Json = {"role": "user", "content": "?"}
SAMPLE_OPTIONS = EncodeOptions(add_special_tokens=False, count_only=True)

_INSTRUCTING = ("system", "developer")
_SPEAKING = ("user", "assistant")
_RESULT_ROLES = ("tool", "function", "ipython")


def refuse_truncation(options: EncodeOptions) -> None:
    if options.max_tokens is not None:
        raise BadField("fit_tokens", "cannot be combined with truncation; ask for only one of them")


def fit_chat(
    encode: Callable[[Chat, EncodeOptions], Encoded], chat: Chat, limit: int, options: EncodeOptions
) -> Encoded:
    refuse_truncation(options)
    shorter = partial(structs.replace, chat, estimated_image_bytes=0)
    return fit(
        encode(chat, options),
        limit,
        lambda: (chat.messages, chat.messages),
        lambda kept: encode(shorter(messages=kept), options),
        lambda some: encode(shorter(messages=[*some, SHORT_QUESTION], tools=None), SAMPLE_OPTIONS).count,
    )


def fit(
    whole: Encoded,
    limit: int,
    read: Callable[[], tuple[list[T], list[Json]]],
    encode: Callable[[list[T]], Encoded],
    count_sample: Callable[[list[T]], int],
) -> Encoded:
    """Raises InvalidInput.

    Args:
        whole: The chat with all its messages, which are thereby known to be valid.
        limit: The most ids.
        read: Gives the messages as the next two take them, and as JSON objects.
        encode: The chat with only these messages.
        count_sample: The ids of these messages and SHORT_QUESTION, with no tools or instructions.
    """
    whole.dropped_messages = 0
    if whole.count <= limit:
        return whole
    messages, parsed = read()
    starts = _possible_starts(parsed)
    head, last = starts[0], len(starts) - 1
    keeps_tools = any(map(_sets_tools, parsed[starts[last] :]))
    # Memory was set aside for one encode, and the tries would come on top of these.
    del parsed
    whole.ids, whole.offsets, whole.text, whole.tokens = b"", b"", b"", None
    # The chat is too long from starts[low], and fits from starts[high].
    low, high, step = 0, last + 1, 1
    count, best = whole.count, None
    index = _estimate(count_sample, messages, starts, whole.count - limit, whole.count)
    while high - low > 1:
        encoded = encode(messages[:head] + messages[starts[index] :])
        if encoded.count <= limit:
            high, best, index = index, encoded, index - step
        else:
            low, count, index = index, encoded.count, index + step
        index, step = index if low < index < high else (low + high) // 2, 2 * step
    if best is None:
        raise BadField(
            "fit_tokens",
            f"is {limit}, but the least possible chat needs {count} ids; allow more, or shorten the system "
            "messages, the tools or the last turn"
            + (". A message that changes the tools is never dropped" if keeps_tools else ""),
        )
    best.dropped_messages = starts[high] - head
    return best


def _estimate(
    count: Callable[[list[T]], int], messages: list[T], starts: list[int], excess: int, total: int
) -> int:
    """The first of `starts` that drops `excess` ids, if the ids of turns simply add up."""
    low, high = 0, len(starts) - 1
    # When little has to go, the whole chats cost the most, so the samples stay near the start.
    reach = 1 + 2 * high * excess // total
    try:
        overhead = count([]) if high > 1 else 0
        while high - low > 1:
            middle, reach = min((low + high) // 2, low + reach), 2 * reach
            ids = count(messages[starts[low] : starts[middle]]) - overhead
            if ids >= excess:
                high = middle
            else:
                low, excess = middle, excess - ids
    except InvalidInput:  # The template wants its tools, say. The search will only take longer.
        pass
    return high


def _possible_starts(messages: Sequence[Json]) -> list[int]:
    """Where the leading system messages end, and then each user's turn at which a chat may start again."""
    head = sum(1 for _ in takewhile(_is_instruction, messages))
    starts, latest_call = [head], None
    calls: dict[str, int] = {}
    first_to_keep = len(messages)
    for index, message in enumerate(messages[head:], head):
        is_start = index > head and message.get("role") == "user"
        if not _is_plain(message):
            for call_id in _results(message):
                is_start = False
                # Some clients give no ids. A turn that began after the call is no place to start.
                call = calls.get(call_id, latest_call)
                while call is not None and starts[-1] > call:
                    starts.pop()
            for call_id in _calls(message):
                calls[call_id] = latest_call = index
            if _sets_tools(message):
                first_to_keep = min(first_to_keep, index)
        if is_start:
            starts.append(index)
    return [start for start in starts if start <= first_to_keep]


def _is_plain(message: Json) -> bool:
    """Most of a long history is, and a closer look at each would cost as much as a render."""
    return len(message) == 2 and type(message.get("content")) is str and message.get("role") in _SPEAKING


# Each of these reads OpenAI's messages, Anthropic's, and the items of the Responses API.


def _is_instruction(message: Json) -> bool:
    return message.get("role") in _INSTRUCTING or message.get("type") == "additional_tools"


def _sets_tools(message: Json) -> bool:
    return _is_instruction(message) and bool(
        message.get("tools") or _blocks(message, "tool_addition") or _blocks(message, "tool_removal")
    )


def _calls(message: Json) -> Iterator[str]:
    for call in _objects(message.get("tool_calls")) + _blocks(message, "tool_use"):
        yield str(call.get("id"))
    if message.get("function_call") or str(message.get("type")).endswith("_call"):
        yield str(message.get("call_id"))


def _results(message: Json) -> Iterator[str]:
    if message.get("role") in _RESULT_ROLES:
        yield str(message.get("tool_call_id"))
    elif str(message.get("type")).endswith("_output"):
        yield str(message.get("call_id"))
    for block in _blocks(message, "tool_result"):
        yield str(block.get("tool_use_id"))


def _blocks(message: Json, kind: str) -> list[Json]:
    return [block for block in _objects(message.get("content")) if block.get("type") == kind]


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
