"""The formats of a prompt, plain or chat, each encoded as the server would encode it."""

from collections.abc import Sequence

from tokend.errors import StartupError
from tokend.text.backends.interface import view_ids
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import EncodeChat, Request
from tokend.text.prompts.chat_encoder import ChatEncoder, Rendered
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.tasks import Encoded, EncodeOptions

Messages = list[dict[str, str]]

# Engines cache prefixes in blocks of this many tokens.
BLOCK_SIZE = 16

_MAX_RENDER_BYTES = 1 << 28
_NO_SPECIALS = EncodeOptions(add_special_tokens=False)


class PromptFormat:
    """A plain prompt: the content of a lone message, with the specials that Encode adds."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # How many ids come before a prompt's start, and after it when it has no body.
        self.before, self.after = len(model.prefix_ids), len(model.suffix_ids)

    def messages(self, start: str, body: str = "") -> Messages:
        return [{"role": "user", "content": start + body}]

    def encode(self, messages: Messages) -> memoryview:
        [result] = self._model.encode([messages[0]["content"].encode()], EncodeOptions())
        return view_ids(_ids(result))

    def start_ids(self, start: str) -> tuple[int, ...]:
        ids = self.encode(self.messages(start))
        return tuple(ids[self.before : len(ids) - self.after])


class ChatFormat(PromptFormat):
    """A conversation, through the model's template and with the generation prompt."""

    def __init__(self, model: Model, user_opening: str = "") -> None:
        """With a `user_opening`, the start is a system message, and the user's opens with it."""
        self._encoder = ChatEncoder(model, RequestLimits(max_render_bytes=_MAX_RENDER_BYTES))
        self._user_opening = user_opening
        one, other = (self.encode(self.messages(word)).tolist() for word in ("a", "I"))
        if one == other:
            raise StartupError("the chat template leaves out the message's text; drop --chat and --turns")
        self.before = _shared_length(one, other)
        self.after = _shared_length(one[::-1], other[::-1])

    def messages(self, start: str, body: str = "") -> Messages:
        if not self._user_opening:
            return super().messages(start, body)
        return [{"role": "system", "content": start}, *super().messages(self._user_opening, body)]

    def encode(self, messages: Messages) -> memoryview:
        [result] = self._encoder.encode([Request(EncodeChat(messages=messages))], _NO_SPECIALS)
        return view_ids(_ids(result))


def chat_format(model: Model, word: str) -> ChatFormat:
    """A template's default system message would fill every first block alike, so it is replaced."""
    if "default" not in model.chat_templates:
        raise StartupError(f"the model '{model.name}' has no chat template; drop --chat and --turns")
    prompt_format = ChatFormat(model)
    if prompt_format.before < BLOCK_SIZE // 2:
        return prompt_format
    try:
        with_system = ChatFormat(model, word)
    except StartupError:
        return prompt_format
    return with_system if with_system.before < min(prompt_format.before, BLOCK_SIZE // 2) else prompt_format


def encode_without_specials(model: Model, texts: Sequence[str]) -> list[bytes]:
    return [_ids(result) for result in model.encode([text.encode() for text in texts], _NO_SPECIALS)]


def _shared_length(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _ids(result: Rendered) -> bytes:
    if not isinstance(result, Encoded):
        raise StartupError(str(result))
    return result.ids
