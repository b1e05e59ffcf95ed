"""A model can start without chats, images or decode streams, but a reload must not take them from callers."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

from msgspec import Raw

from tokend.errors import RequestError, StartupError
from tokend.scheduling.service import Catalog
from tokend.text.prompts.apis.requests import ChatCompletions, EncodeChat


def check_nothing_is_lost(old: Catalog, new: Catalog, exempt: Container[str]) -> None:
    """A model is `exempt` if it has an engine, which answers what it would refuse."""
    for index, model in enumerate(new.models):
        if model is old.models[index] or model.name in exempt:
            continue
        before, after = _refusals(old, index), _refusals(new, index)
        for feature, refusal in after.items():
            if refusal and not before[feature]:
                raise StartupError(
                    f"{feature} work with {model.name} now, and would be refused ({refusal}); "
                    "mend the files, or restart the server if that is intended"
                )


def _refusals(catalog: Catalog, index: int) -> dict[str, str]:
    """Why each feature is refused, or "" if it works. Nothing is encoded: a backend may start a thread."""
    model, encoder = catalog.models[index], catalog.chat_encoders[index]
    refusals = {name: _refusal(partial(encoder.render, chat)) for name, chat in _sample_chats().items()}
    body = ChatCompletions(messages=Raw(b'[{"role": "user", "content": "Hello"}]'))
    return refusals | {
        "request bodies": _refusal(partial(encoder.render, body)),
        "images": model.image_family if isinstance(model.image_family, str) else "",
        "decode streams": _refusal(partial(catalog.detokenizers[index].open, skip_special_tokens=True)),
    }


def _sample_chats() -> dict[str, EncodeChat]:
    def turns(*roles: str) -> list[Any]:
        return [{"role": role, "content": "Hello"} for role in roles]

    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
    function = {"name": "weather", "description": "Gives the weather.", "parameters": parameters}
    return {
        "chats": EncodeChat(messages=turns("user")),
        "chats of several turns": EncodeChat(messages=turns("user", "assistant", "user")),
        "chats with a system message": EncodeChat(messages=turns("system", "user")),
        "chats with tools": EncodeChat(
            messages=turns("user"), tools=[{"type": "function", "function": function}]
        ),
    }


def _refusal(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except RequestError as error:
        return error.detail
    return ""
