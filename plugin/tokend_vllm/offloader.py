"""Sends prompts to tokend while it is known to agree with the local tokenizer, and to answer.

It is a circuit breaker. With a `_Link`, prompts go to tokend. A failure drops the link, and prompts stay
local without a call. A later prompt starts a check in the background, which makes a new link. No request
waits for a check. A link is pinned to the fingerprint that was compared, so other files can never answer.
"""

import math
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

from tokend_client.client import Client
from tokend_client.errors import ModelNotFound, Overloaded, TokendError, Unimplemented
from tokend_client.results import ModelInfo
from tokend_client.vocabulary import fetch_attributes
from tokend_vllm.agreement import Agreement, Arguments, Mismatch, compare
from tokend_vllm.chat_agreement import ChatAgreement, Stock
from tokend_vllm.chats import Chat, Json
from tokend_vllm.log import logger
from tokend_vllm.settings import Settings

# A silent tokend costs a prompt this much, beyond about the time that it would take locally.
_TIMEOUT, _TIMEOUT_PER_CHAR = 0.25, 1e-6
_CHECK_EVERY = 1.0
# The pause doubles up to this while tokend passes its checks, yet fails the next prompt.
_MAX_PAUSE = 30.0
_WARN_EVERY = 60.0
_MAX_VERDICTS = 16
_LOCAL = "Tokenizing locally, not with tokend at %s: %s"


class _Link(NamedTuple):
    client: Client
    texts: Agreement
    chats: ChatAgreement


def _timeout(size: int) -> float:
    return _TIMEOUT + _TIMEOUT_PER_CHAR * size


class Offloader:
    """Any number of threads may call it."""

    def __init__(self, stock: Stock, settings: Settings, model_names: Collection[str] = ()) -> None:
        """Makes the first check. The model is that of the settings, one of `model_names`, or the first."""
        self._stock, self._settings, self._model_names = stock, settings, set(model_names)
        settings.client().close()  # Raises if no server could ever be reached with these settings.
        self._lock = threading.Lock()
        self._link: _Link | None = None
        # Infinite while there is a link, or a check in progress.
        self._check_at = math.inf
        self._pause = _CHECK_EVERY
        self._is_closed = False
        # By fingerprint: the outcome of the comparison, or why it failed.
        self._verdicts: dict[str, tuple[Agreement, ChatAgreement] | str] = {}
        self._warned_at = -math.inf
        # The fingerprint that the log last gave a verdict on.
        self._announced: str | None = None
        self._check()

    def encode(self, text: str, arguments: Arguments) -> Json | None:
        """What `tokenizer(text, **arguments)` gives, or None if the caller must make that call itself."""
        if len(text) < self._settings.min_chars:
            return None
        return self._ask(lambda link: link.texts.encode(link.client, text, arguments, _timeout(len(text))))

    def render(self, chat: Chat, max_ids: int | None) -> Json | None:
        """vLLM's prompt for the chat, or None if the caller must render it."""
        return self._ask(lambda link: link.chats.render(link.client, chat, max_ids, _timeout(len(chat.body))))

    def _ask(self, call: Callable[[_Link], Json | None]) -> Json | None:
        if (link := self._link) is None:
            self._start_check_if_due()
            return None
        try:
            answer = call(link)
        except Overloaded as error:  # A refusal is quick, and the next prompt may well be taken.
            self._warn(error)
            return None
        except Exception as error:  # Whatever it is, the request must not fail for it.
            self._drop(link, error)
            return None
        if answer is not None:
            self._pause = _CHECK_EVERY
        return answer

    def close(self) -> None:
        with self._lock:
            link, self._link, self._check_at, self._is_closed = self._link, None, math.inf, True
        if link is not None:
            link.client.close()

    def _drop(self, link: _Link, error: Exception) -> None:
        with self._lock:
            if self._link is not link:
                return
            self._link, self._check_at = None, monotonic() + self._pause
            self._pause = min(2 * self._pause, _MAX_PAUSE)
        self._announced = None if self._warn(error) else self._announced
        link.client.close()  # This also releases the other prompts that wait on it.

    def _start_check_if_due(self) -> None:
        with self._lock:
            if monotonic() < self._check_at:
                return
            self._check_at = math.inf
        threading.Thread(target=self._check, name="tokend-check", daemon=True).start()

    def _check(self) -> None:
        """It leaves no connection open, since vLLM forks its engine after the first check."""
        link = None
        try:
            model = self._choose_model()
            agreements = self._compare(model)
            link = _Link(self._settings.client(model.name, model.fingerprint), *agreements)
        except Mismatch as difference:  # It lasts as long as the fingerprint, so once is enough.
            if self._announced != model.fingerprint:
                self._announced = model.fingerprint
                logger.warning(_LOCAL, self._settings.address, difference)
        except Exception as error:
            self._announced = None if self._warn(error) else self._announced
        else:
            if self._announced != model.fingerprint:
                self._announced = model.fingerprint
                logger.info(
                    "Prompts of %d characters or more go to tokend at %s (model %s, fingerprint %s)",
                    *(self._settings.min_chars, self._settings.address, model.name, model.fingerprint),
                )
        with self._lock:
            if not self._is_closed:
                self._link, self._check_at = link, math.inf if link else monotonic() + _CHECK_EVERY

    def _choose_model(self) -> ModelInfo:
        with self._settings.client(connections=1) as client:
            models = client.info().models
        wanted = {self._settings.model} if self._settings.model else self._model_names
        named = [model for model in models if not wanted.isdisjoint([model.name, *model.aliases])]
        if self._settings.model and not named:
            names = ", ".join(model.name for model in models)
            raise ModelNotFound(
                f"it does not serve {self._settings.model!r}; set TOKEND_MODEL to one of: {names}"
            )
        return (named or models)[0]

    def _compare(self, model: ModelInfo) -> tuple[Agreement, ChatAgreement]:
        if model.fingerprint not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            try:
                with self._settings.client(model.name, model.fingerprint, connections=1) as client:
                    attributes = fetch_attributes(client)
                    texts = compare(self._stock.tokenizer, client, attributes)
                self._verdicts[model.fingerprint] = texts, ChatAgreement(self._stock, texts, attributes)
            except (Mismatch, Unimplemented) as difference:
                self._verdicts[model.fingerprint] = (
                    f"its model {model.name!r} is not vLLM's tokenizer: {difference}; serve the same files "
                    "and revision, and set TOKEND_MODEL if it has several models"
                )
        if isinstance(verdict := self._verdicts[model.fingerprint], str):
            raise Mismatch(verdict)
        return verdict

    def _warn(self, error: Exception) -> bool:
        """Whether it was logged."""
        with self._lock:
            if monotonic() < self._warned_at + _WARN_EVERY:
                return False
            self._warned_at = monotonic()
        # Another kind of exception might quote the prompt.
        reason = error if isinstance(error, TokendError) else f"{type(error).__name__} in the plugin"
        logger.warning(_LOCAL, self._settings.address, reason)
        return True
