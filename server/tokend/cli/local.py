"""`--source`: a model in the command's own process, behind the client's methods that the commands use.

Arguments and results go through the client's and the server's own translations, so they mean the same.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokend.errors import RequestError, checked
from tokend.process.host import available_cpus
from tokend.scheduling.limits import Limits
from tokend.scheduling.render import prompts_of
from tokend.text.backends.interface import pack_ids
from tokend.text.loading import load_model
from tokend.text.prompts.apis.requests import PARSERS, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.streaming import Detokenizer
from tokend.text.tasks import Encoded
from tokend.transport.rpc import messages
from tokend_client import Encoding, FingerprintMismatch, TokendError
from tokend_client.errors import from_status
from tokend_client.proto import wire_pb2 as wire
from tokend_client.requests import Api, Json, Requests, utf8
from tokend_client.results import read_encoding

_LIMITS = Limits()
_REQUESTS = Requests(model=None, fingerprint=None)


class LocalTokenizer:
    def __init__(self, source: str, like_transformers: bool) -> None:
        self._model = load_model(source, like_transformers=like_transformers)
        self._threads = math.ceil(available_cpus())

    def encode_each(
        self, texts: Sequence[str], add_special_tokens: bool, **options: Any
    ) -> list[Encoding | TokendError]:
        request = wire.EncodeRequest.FromString(_REQUESTS.encode("", add_special_tokens, None, options))
        how = messages.options_of(request)
        results = self._model.encode(list(map(utf8, texts)), how, self._threads)
        convert = _encoding if how.max_tokens is not None or how.offsets or how.return_tokens else _only_ids
        return [convert(each) if isinstance(each, Encoded) else _client_error(each) for each in results]

    def render(self, body: Json, api: Api, model: str | None, **options: Any) -> Encoding:
        """There is one model, whichever the body names."""
        request = wire.RenderRequest.FromString(_REQUESTS.render(body, api, None, options))
        with _client_errors():
            parsed = PARSERS[api](request.body, _LIMITS)
            if parsed.fingerprint not in ("", self._model.fingerprint):
                raise FingerprintMismatch(
                    f"--source has the fingerprint {self._model.fingerprint}, not the body's; update the pin"
                )
            how = messages.merge_into_body(request, parsed, self._bodies)
            task = Request(parsed, bool(parsed.escape_content), request.return_text)
            [encoded] = prompts_of(self._bodies.encode([task], how, self._threads)[0])
        return _encoding(encoded)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        with _client_errors():
            return checked(self._model.decode([pack_ids(ids)], skip_special_tokens)[0]).decode()

    def decode_each(self, ids: Sequence[int], skip_special_tokens: bool) -> list[str]:
        """The text that each id adds, and then what was held back."""
        with _client_errors():
            sequence = Detokenizer(self._model).open(skip_special_tokens=skip_special_tokens)
            return [*(sequence.step([each]) for each in ids), sequence.finish()]

    @cached_property
    def _bodies(self) -> ChatEncoder:
        return ChatEncoder(self._model)


def _encoding(encoded: Encoded) -> Encoding:
    return read_encoding(messages.encoding_reply(encoded), encoded.text.decode() or None)


def _only_ids(encoded: Encoded) -> Encoding:
    """For a short row, a trip through protobuf costs more than the backend does."""
    return Encoding(_reply_of(encoded.count), packed=memoryview(encoded.ids))


@lru_cache(maxsize=4096)
def _reply_of(count: int) -> wire.EncodeResponse:
    return wire.EncodeResponse(count=count)


def _client_error(error: RequestError) -> TokendError:
    return from_status(error.status.grpc_code, error.detail)


@contextlib.contextmanager
def _client_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise _client_error(error) from None
