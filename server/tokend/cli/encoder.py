"""Encodes texts and chats as the flags of `encode` and `count` ask, on a server or with `--source`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tokend.cli.bodies import Json, api_of, dropped_text
from tokend.cli.connect import connect
from tokend.cli.terminal import printable
from tokend_client import Client, Encoding, InvalidArgument, ModelNotFound, TokendError
from tokend_client.requests import Api

if TYPE_CHECKING:
    from tokend.cli.local import LocalTokenizer

# Looking for dropped text takes a second render, and a data set would say the same on every row.
_MOST_WARNINGS = 5


@contextlib.contextmanager
def open_tokenizer(flags: dict[str, Any]) -> Iterator["Client | LocalTokenizer"]:
    if flags["source"] is None:
        with connect(flags) as client:
            yield client
    else:
        # Not at the top: a command that calls a server starts quickly because it loads no backend.
        from tokend.cli.local import LocalTokenizer

        yield LocalTokenizer(flags["source"], flags["like_transformers"])


class Encoder:
    """An input that fails gives its error in place of its result."""

    def __init__(
        self,
        tokenizer: "Client | LocalTokenizer",
        flags: dict[str, Any],
        options: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._tokenizer, self._flags, self._warn, self._warnings = tokenizer, flags, warn, 0
        self._is_harmony: dict[str, bool] = {}
        self.is_chat: bool = flags["chat"]
        self.api: Api | None = flags["api"]
        self.options = options | {"split_special_tokens": flags["split_special_tokens"]}
        if self.is_chat:
            self.options["escape_content"] = flags["escape_content"] or None
            self.options["fit_tokens"] = flags["fit_tokens"]
            if flags["no_special_tokens"]:
                self.options["add_special_tokens"] = False

    def texts(self, texts: Sequence[str]) -> list[Encoding | TokendError]:
        tokenizer, add_special_tokens = self._tokenizer, not self._flags["no_special_tokens"]
        try:
            if not isinstance(tokenizer, Client):
                return tokenizer.encode_each(texts, add_special_tokens, **self.options)
            if len(texts) <= 1:
                return [tokenizer.encode(text, add_special_tokens, **self.options) for text in texts]
            return [*tokenizer.encode_batch(texts, add_special_tokens, **self.options)]
        except TokendError as error:
            if error.results is None and isinstance(error, InvalidArgument) and len(texts) > 1:
                # The batch is over a limit of the server's, which each of its texts may not be.
                return self.texts(texts[: len(texts) // 2]) + self.texts(texts[len(texts) // 2 :])
            return error.results or [error] * len(texts)

    def chat(self, body: Json, where: str) -> Encoding | TokendError:
        api, model = self.api or "chat", self._flags["model"]
        try:
            if not self.api and (other := api_of(body)) != api:
                raise InvalidArgument(f"the body is for the {other} API, not for chat; give --api {other}")
            if self._flags["no_generation_prompt"]:
                if api != "chat":
                    raise InvalidArgument(f"the {api} API always has one; drop --no-generation-prompt")
                if self._always_starts_a_turn(body.get("model")):
                    raise InvalidArgument("Harmony always ends with one; drop --no-generation-prompt")
                body = body | {"add_generation_prompt": False}
            encoding = self._tokenizer.render(body, api, model, **self.options)
            if self._warnings < _MOST_WARNINGS:
                self._warn_of(dropped_text(self._tokenizer, body | {"fit_tokens": None}, api, model), where)
        except TokendError as error:
            return error
        return encoding

    def is_fault_of_input(self, error: Exception) -> bool:
        """Otherwise the next input would fail too."""
        names_its_model = self.is_chat and not self._flags["model"]
        return isinstance(error, InvalidArgument) or (names_its_model and isinstance(error, ModelNotFound))

    def _always_starts_a_turn(self, named: str | None) -> bool:
        """vLLM ignores add_generation_prompt for gpt-oss, and so does the server."""
        model = self._flags["model"] or named
        if (key := str(model)) not in self._is_harmony:
            probe = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": False}
            text = self._tokenizer.render(probe | {"model": model}, "chat", None, return_text=True).text
            self._is_harmony[key] = (text or "").endswith("<|start|>assistant")
        return self._is_harmony[key]

    def _warn_of(self, dropped: list[str], where: str) -> None:
        if dropped:
            self._warnings += 1
            more = f" and {len(dropped) - 5} more" if dropped[5:] else ""
            self._warn(
                f"Warning: the prompt leaves out {printable(', '.join(dropped[:5]))}{more} of {where}; "
                "check the roles and keys, and whether the model's template reads them."
                + (" Later chats are not checked." if self._warnings == _MOST_WARNINGS else "")
            )
