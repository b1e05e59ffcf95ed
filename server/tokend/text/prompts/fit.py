"""Fits a chat to a number of ids, by dropping the fewest oldest turns, and then the oldest tool calls.

It works on the caller's own list, whichever API that is for. So the result is exactly what the shorter
chat would have given, with its images and whatever the renderer makes of it.

Dropping messages is taken never to add ids. A bisection of whole chats would render a long one ten times,
so the cut is first estimated from samples that add up to about one render. Two whole chats confirm it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, structs

from tokend.errors import BadField, InvalidInput
from tokend.text.prompts.apis.encode_chat import parsed_message
from tokend.text.prompts.apis.large_fields import ABSENT, parse_field
from tokend.text.prompts.apis.requests import Request, Responses
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions

T = TypeVar("T")

# Stands for the last user turn in a sample, since templates treat what is before and after it differently.
_SHORT_QUESTION = b'{"role":"user","content":"?"}'
_NOT_IN_SAMPLES = ("tools", "documents", "system", "instructions")
_SAMPLE_OPTIONS = EncodeOptions(add_special_tokens=False, count_only=True)
_INSTRUCTING = ("system", "developer")
_SPEAKING = ("user", "assistant")
_RESULT_ROLES = ("tool", "function", "ipython")


def fit_request(
    encode: Callable[[Request, EncodeOptions], Encoded],
    request: Request,
    limit: int,
    options: EncodeOptions,
    limits: RequestLimits,
) -> Encoded:
    """Each try is the same body with fewer of its messages, each still as the caller wrote it."""
    body, name = request.body, "input" if isinstance(request.body, Responses) else "messages"
    field = getattr(body, name)
    is_list = isinstance(field, list)
    extras = {each: getattr(body, each) for each in _NOT_IN_SAMPLES if hasattr(body, each)}
    bare = {each: ABSENT if isinstance(value, Raw) else None for each, value in extras.items()}

    def encode_only(messages: list[Any], options: EncodeOptions, is_sample: bool) -> Encoded:
        changes = {name: messages if is_list else Raw(b"[%b]" % b",".join(messages))}
        shorter = structs.replace(body, **changes, **(bare if is_sample else {}))
        # With no size, it stays out of the cache, where it would take the place of the whole.
        return encode(structs.replace(request, body=shorter, size=0, estimated_image_bytes=0), options)

    def read() -> tuple[list[Any], list[Any]]:
        if is_list:
            return field, [parsed_message(message, limits) for message in field]
        parsed = parse_field(field, name, Any, limits)
        return (msgspec.json.decode(field, type=list[Raw]), parsed) if isinstance(parsed, list) else ([], [])

    return fit(encode(request, options), limit, options, read, encode_only, _SHORT_QUESTION)


def fit(
    whole: Encoded,
    limit: int,
    options: EncodeOptions,
    read: Callable[[], tuple[list[T], list[Json]]],
    encode_only: Callable[[list[T], EncodeOptions, bool], Encoded],
    question: T,
) -> Encoded:
    """Raises InvalidInput.

    Args:
        whole: The chat with all its messages, which are thereby known to be valid.
        limit: The most ids.
        options: Those that `whole` was encoded with.
        read: Gives the messages as `encode_only` takes them, and as JSON objects.
        encode_only: The chat with only these messages. If told that it is a sample, with no tools either.
        question: A short user turn, as `encode_only` takes it.
    """
    if options.max_tokens is not None:
        raise BadField("fit_tokens", "cannot be combined with truncation; ask for only one of them")
    whole.dropped_messages = 0
    if whole.count <= limit:
        return whole
    messages, parsed = read()
    cuts = _possible_cuts(parsed)
    starts = cuts.starts
    keeps_tools = any(map(_sets_tools, parsed[starts[-1] :]))
    # Memory was set aside for one encode, and the tries would come on top of these.
    del parsed
    whole.ids, whole.offsets, whole.text, whole.tokens = b"", b"", b"", None

    def count_between(start: int, end: int) -> int:
        turns, calls = messages[start : min(end, cuts.turn.start)], messages[max(start, cuts.turn.stop) : end]
        return encode_only([*turns, question, *calls], _SAMPLE_OPTIONS, True).count

    # The chat is too long from starts[low], and fits from starts[high].
    low, high, step = 0, len(starts), 1
    count, best = whole.count, None
    index = _estimate(count_between, starts, whole.count - limit, whole.count)
    while high - low > 1:
        encoded = encode_only(kept := cuts.kept(messages, starts[index]), options, False)
        encoded.dropped_messages = len(messages) - len(kept)
        if encoded.count <= limit:
            high, best, index = index, encoded, index - step
        else:
            low, count, index = index, encoded.count, index + step
        index, step = index if low < index < high else (low + high) // 2, 2 * step
    if best is None:
        raise BadField(
            "fit_tokens",
            f"is {limit}, but the least possible chat needs {count} ids; allow more, or shorten the system "
            "messages, the tools, the last user turn or the last tool results"
            + (". A message that changes the tools is never dropped" if keeps_tools else ""),
        )
    best.chat = whole.chat
    return best


def _estimate(count_between: Callable[[int, int], int], starts: list[int], excess: int, total: int) -> int:
    """The first of `starts` that drops `excess` ids, if the ids of messages simply add up."""
    low, high = 0, len(starts) - 1
    # When little has to go, the whole chats cost the most, so the samples stay near the start.
    reach = 1 + 2 * high * excess // total
    try:
        overhead = count_between(0, 0) if high > 1 else 0
        while high - low > 1:
            middle, reach = min((low + high) // 2, low + reach), 2 * reach
            ids = count_between(starts[low], starts[middle]) - overhead
            if ids >= excess:
                high = middle
            else:
                low, excess = middle, excess - ids
    except InvalidInput:  # The template wants its tools, say. The search will only take longer.
        pass
    return high


class _Cuts(NamedTuple):
    # Where a chat may go on after its leading system messages. The first is where those end.
    starts: list[int]
    # The last user turn, which stays: one message, or none in a chat that has no such turn.
    turn: slice

    def kept(self, messages: list[T], start: int) -> list[T]:
        turn = messages[self.turn] if start > self.turn.start else []
        return messages[: self.starts[0]] + turn + messages[start:]


def _possible_cuts(messages: Sequence[Json]) -> _Cuts:
    """A chat may go on at each user turn and, after the last, at each reply to tool results."""
    head = sum(1 for _ in takewhile(_is_instruction, messages))
    starts, latest_call, follows_result = [head], None, False
    calls: dict[str, int] = {}
    first_to_keep = len(messages)
    for index, message in enumerate(messages[head:], head):
        is_start = index > head and (follows_result or message.get("role") == "user")
        follows_result = False
        if not _is_plain(message):
            for call_id in _results(message):
                is_start, follows_result = False, True
                # Some clients give no ids. Nowhere between a call and its result is a place to start.
                call = calls.get(call_id, latest_call)
                while call is not None and starts[-1] > call:
                    starts.pop()
            for call_id in _calls(message):
                calls[call_id] = latest_call = index
            if _sets_tools(message):
                first_to_keep = min(first_to_keep, index)
        if is_start:
            starts.append(index)
    turns = [start for start in starts if start < len(messages) and messages[start].get("role") == "user"]
    turn = slice(turns[-1], turns[-1] + 1) if turns else slice(head, head)
    allowed = sorted({head, *turns, *(start for start in starts if start > turn.start)})
    return _Cuts([start for start in allowed if start <= first_to_keep], turn)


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
